"""The backend of `torch.compile(model, backend="convprim")`: Inductor, with our primitives as its convolutions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.graph import GraphLowering
from torch.fx import Graph, GraphModule

from convprim.interop.torch._compiler import _channels_last, _freezing, _fusion, _replacement
from convprim.interop.torch._errors import ArgumentError
from convprim.interop.torch._switch import permits_winograd

_SOURCES = tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py"))))


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The mode, and all options but "algorithm", are Inductor's."""
    patches = {
        key.replace("-", "_"): value for key, value in (list_mode_options(mode) if mode else options or {}).items()
    }
    if patches.get("joint_custom_pre_pass", config.joint_custom_pre_pass):
        raise ArgumentError("this backend needs Inductor's joint_custom_pre_pass; use joint_custom_post_pass")
    patches["joint_custom_pre_pass"] = _TakeConvolutions(permits_winograd(patches.pop("algorithm", "direct")))
    if unknown := patches.keys() - config.get_config_copy().keys():
        raise ArgumentError(f'{min(unknown)!r} is no option: they are "freezing", "algorithm" and those of Inductor')
    if patches.get("freezing") and not torch.is_grad_enabled():
        inputs, versions = _freezing.move_parameters_in(module, inputs)
        return functools.partial(versions.run, compile_fx(module, inputs, _fuse_and_compile, patches))
    compiled: Callable[..., Any] = compile_fx(module, inputs, _fuse_and_compile, patches)
    return compiled


class _TakeConvolutions(CustomGraphPass):  # type: ignore[misc]
    """Runs while the forward and backward passes are one graph, and before Inductor hands convolutions to oneDNN."""

    def __init__(self, permits_winograd: bool) -> None:
        self._permits_winograd = permits_winograd

    def __call__(self, graph: Graph) -> None:
        _replacement.replace_convolutions(graph, self._permits_winograd)
        _channels_last.keep_channels_last(graph)
        _fusion.note_roundings(graph)

    def uuid(self) -> bytes:
        key: bytes = get_hash_for_files(_SOURCES, str(self._permits_winograd))
        return key


def _fuse_and_compile(module: GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    """Runs when Inductor has folded the constants."""
    _fusion.fuse(module)
    if not (keywords.get("is_inference") and _channels_last.feeding_convolutions(module.graph)):
        return compile_fx_inner(module, inputs, **keywords)
    # Inductor lays out its own temporaries channels last only before a convolution that it knows.
    finder = mock.patch.object(GraphLowering, "find_nodes_prefer_channels_last", _nodes_to_lay_out)
    with finder, config.patch(force_layout_optimization=True):
        return compile_fx_inner(module, inputs, **keywords)


def _nodes_to_lay_out(lowering: Any) -> object:
    return _channels_last.feeding_convolutions(lowering.module.graph)
