"""Finds activations in a graph, where Inductor has taken them apart, by taking apart a sample of each likewise."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from convprim.interop.torch._compiler._nodes import CAST, aten, fake
from convprim.interop.torch._post_ops import ACTIVATIONS

_STAND_INS = (0.3141, 2.7182)  # for an activation's constants
_SAMPLES: list[tuple[str, Callable[[Any], Any]]] = [
    *(
        (name, getattr(F, name))
        for name in ("relu", "sigmoid", "tanh", "silu", "gelu", "mish", "hardswish", "hardsigmoid")
    ),
    ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ("clip", lambda x: F.hardtanh(x, *_STAND_INS)),
    ("leaky_relu", lambda x: F.leaky_relu(x, _STAND_INS[0])),
    ("elu", lambda x: F.elu(x, _STAND_INS[0])),
]


class Match(NamedTuple):
    source: Node
    nodes: set[Node]  # from behind the source to the end
    activation: int
    constants: tuple[float, float]


def is_harmless(cast: Node, dtype: torch.dtype) -> bool:
    """Whether it casts to this type, or to the one that post-ops on it run in."""
    return cast.args[1] == dtype or (cast.args[1] == torch.float32 and dtype in (torch.float16, torch.bfloat16))


def before_casts(node: Any, passed: set[Node]) -> Any:
    """Goes back through harmless casts, and adds them to `passed`."""
    casts = []
    while isinstance(node, Node) and node.target is CAST:
        casts.append(node)
        node = node.args[0]
    if not all(is_harmless(cast, fake(node).dtype) for cast in casts):
        return casts[0]
    passed.update(casts)
    return node


def ending_at(end: Node) -> Match | None:
    for name, sample_end in _sample_ends():
        bound: dict[Any, Any] = {}
        nodes: set[Node] = set()
        if end.target is sample_end.target and _matches(sample_end, end, bound, nodes):
            first, second = (float(bound.get(stand_in, 0)) for stand_in in _STAND_INS)
            if name != "clip" or first <= second:
                return Match(bound["input"], nodes, list(ACTIVATIONS).index(name), (first, second))
    return None


@functools.cache
def _sample_ends() -> list[tuple[str, Node]]:
    with _disable_current_modes(), torch._guards.tracing(None):
        return [(name, _last_node(function)) for name, function in _SAMPLES]


def _last_node(function: Callable[[Any], Any]) -> Node:
    traced = make_fx(lambda x: function(x), select_decomp_table())(torch.empty(2, dtype=torch.float32, device="cpu"))
    return traced.graph.output_node().args[0]


def _matches(wanted: Any, found: Any, bound: dict[Any, Any], nodes: set[Node]) -> bool:
    if not isinstance(wanted, Node):
        if wanted in _STAND_INS:
            return isinstance(found, int | float) and abs(found) < 1e30 and bound.setdefault(wanted, found) == found
        return not isinstance(found, Node) and wanted == found
    found = before_casts(found, nodes)
    if not isinstance(found, Node):
        return False
    if wanted.op == "placeholder":
        return bound.setdefault("input", found) is found
    if wanted.target is aten.mul.Tensor and found.target is not wanted.target:  # Inductor may drop a factor of 1
        return _matches(wanted.args[1], 1, bound, nodes) and _matches(wanted.args[0], found, bound, nodes)
    nodes.add(found)
    is_alike = (found.target, len(found.args), found.kwargs) == (wanted.target, len(wanted.args), wanted.kwargs)
    return is_alike and all(_matches(*pair, bound, nodes) for pair in zip(wanted.args, found.args, strict=True))
