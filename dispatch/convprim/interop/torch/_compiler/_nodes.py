"""Reads and makes the nodes of a graph, each of which carries a fake tensor."""

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default


def fake(node: Node) -> Any:
    return node.meta.get("val")


def are_equal(first: Any, second: Any) -> bool:
    """Of sizes or strides, whatever their symbols stand for."""
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def evaluate(node: Node) -> None:
    arguments, keywords = map_arg((node.args, node.kwargs), fake)
    with detect_fake_mode((arguments, keywords)), torch.no_grad():
        node.meta["val"] = node.target(*arguments, **keywords)
    for stale in ("tensor_meta", "eager_input_vals"):
        node.meta.pop(stale, None)
    if getattr(node.target, "namespace", None) == "convprim":  # Inductor then passes these very strides
        node.meta["eager_input_vals"] = arguments, keywords


def insert(before: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, keywords)
    # The rest says which pass a node belongs to, whether a checkpoint recomputes it, and where the user wrote it.
    node.meta = {key: value for key, value in before.meta.items() if key not in ("val", "unbacked_bindings")}
    evaluate(node)
    return node


def reordered(before: Node, node: Node, order: tuple[int, ...]) -> Node:
    """With its axes in this order in memory. Inductor has whatever makes `node` write them so."""
    permuted = insert(before, aten.permute.default, node, list(order))
    if fake(permuted).is_contiguous():
        before.graph.erase_node(permuted)
        return node
    dense = insert(before, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return insert(before, aten.permute.default, dense, [order.index(axis) for axis in range(len(order))])


def channels_last(before: Node, node: Node) -> Node:
    return reordered(before, node, (0, *range(2, fake(node).dim()), 1))
