"""Gives our operators channels-last images, and lets that format run on through the operators between them."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from convprim.interop.torch._compiler._nodes import CAST, are_equal, aten, channels_last, evaluate, fake, reordered
from convprim.interop.torch._ops import BACKWARD_DATA, BACKWARD_WEIGHTS, CONVOLUTION
from convprim.interop.torch._settings import Settings, packed

# How many images each of our operators starts with.
_IMAGES = {CONVOLUTION.default: 1, BACKWARD_DATA.default: 1, BACKWARD_WEIGHTS.default: 2}
# Beside the pointwise ones, the operators whose values are known not to depend on strides.
_INDIFFERENT = frozenset(
    """
    alias permute view _unsafe_view reshape expand squeeze unsqueeze slice select split split_with_sizes sym_size
    clone cat constant_pad_nd slice_scatter select_scatter flip _unsafe_index _unsafe_index_put mm addmm bmm
    sum mean var_mean amax amin avg_pool2d avg_pool3d avg_pool2d_backward _adaptive_avg_pool2d
    max_pool2d_with_indices max_pool2d_with_indices_backward _low_memory_max_pool_with_offsets
    _low_memory_max_pool_offsets_to_indices
    """.split()  # noqa: SIM905
)


def keep_channels_last(graph: Graph) -> None:
    """Whatever might notice, such as as_strided, a foreign operator or the user, still gets the old strides."""
    noticed = _nodes_with_noticed_strides(graph)
    changed: set[Node] = set()
    for node in list(graph.nodes):
        old = fake(node)
        if node.target in _IMAGES:
            _take_channels_last(node)
        elif changed.isdisjoint(node.all_input_nodes) or _notices(node, noticed) or node.target is aten.sym_size.int:
            continue
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        evaluate(node)
        if isinstance(old, torch.Tensor) and are_equal(old.stride(), fake(node).stride()):
            continue
        changed.add(node)
        if node in noticed and isinstance(old, torch.Tensor):
            users = [user for user in node.users if _notices(user, noticed)]
            node.append(mark := graph.node_copy(node))  # the new nodes go before it, and take after it
            restored = reordered(mark, node, old.dim_order())
            graph.erase_node(mark)
            for user in users:
                user.replace_input_with(node, restored)


def feeding_convolutions(graph: Graph) -> set[Node]:
    """The nodes whose elements go, each to its place, into the image of a fused convolution."""
    found = {node.args[0] for node in graph.find_nodes(op="call_function", target=CONVOLUTION.fused)}
    for node in reversed(graph.nodes):
        if node in found and (_is_pointwise(node.target) or node.target is aten.cat.default):
            found.update(node.all_input_nodes)
    return found


def _take_channels_last(node: Node) -> None:
    count, axes = _IMAGES[node.target], fake(node.args[0]).dim() - 2
    settings = Settings.from_flat(node.args, axes)._replace(channels_last=True).flat()
    images = [channels_last(node, image) for image in node.args[:count]]
    others = node.args[count : -len(settings)]
    if fields := packed(settings):
        node.target, settings = node.target.overloadpacket.plain, fields
    node.args = (*images, *others, *settings)


def _nodes_with_noticed_strides(graph: Graph) -> set[Node]:
    noticed: set[Node] = set()
    for node in reversed(graph.nodes):
        if _notices(node, noticed):
            noticed.update(node.all_input_nodes)
    return noticed


def _notices(node: Node, noticed: set[Node]) -> bool:
    """Whether it needs the old strides of its inputs. A view does if its own are needed."""
    target: Any = node.target
    if target is operator.getitem:
        return node in noticed and getattr(node.args[0].target, "is_view", False)
    if not isinstance(target, torch._ops.OpOverload) or "unbacked_bindings" in node.meta or target is aten.view.dtype:
        return True
    is_listed = target.namespace in ("aten", "prims") and target.overloadpacket.__name__ in _INDIFFERENT
    return not (_is_pointwise(target) or is_listed or target in _IMAGES) or (target.is_view and node in noticed)


def _is_pointwise(target: Any) -> bool:
    return target is CAST or (torch.Tag.pointwise in getattr(target, "tags", ()) and not target._schema.is_mutable)
