"""Makes a model's parameters and buffers constants of its graph.

Dynamo does so only under Inductor's global switch, which it reads before any backend sees its options.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from convprim.interop.torch._compiler._nodes import are_equal

_guarded = WeakIdKeyDictionary()  # the tensors whose versions a graph checks


@functools.cache
def _watch_optimizers() -> object:
    return register_optimizer_step_post_hook(torch.compiler.disable(_count_changes))


def _count_changes(optimizer: Any, *_: Any) -> None:
    """A fused optimiser leaves its parameters' versions as they were."""
    stepped = [one for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
    torch.autograd.graph.increment_version([one for one in stepped if one in _guarded])


def move_parameters_in(module: GraphModule, inputs: Sequence[Any]) -> tuple[list[Any], "Versions"]:
    """Gives the inputs that remain, which are all that Dynamo will pass, and the guard against changes."""
    placeholders, kept = module.graph.find_nodes(op="placeholder"), []
    constants = {}  # by source
    first_step = placeholders[-1].next if placeholders else None
    for node, value in zip(placeholders, inputs, strict=True):
        traced = node.meta.get("example_value")
        is_constant = (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            and are_equal(traced.shape, value.shape)
            and (traced.is_inference() or not traced._version)  # the graph doesn't write to it
        )
        if not is_constant:
            kept.append(value)
            continue
        source, name = node._dynamo_source, f"frozen_{node.name}"
        constants[source] = value
        module.register_buffer(name, value)
        module._param_name_to_source[name] = source
        with module.graph.inserting_before(first_step):
            constant = module.graph.get_attr(name)
        node.replace_all_uses_with(constant, propagate_meta=True)
        module.graph.erase_node(node)
    module.recompile()
    return kept, _guard(constants)


class Versions:
    """One guard for all the constants, since a GPU waits for the guards at every step."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._aliases = [tensor.detach() for tensor in tensors]  # which also keep their addresses from being reused
        self._parameters = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
        self._frozen, self._has_run = self._current(), False

    def _current(self) -> list[int]:
        """Module.to changes only a parameter's address, and some releases skip their guard on its type and strides."""
        return [*map(operator.attrgetter("_version"), self._aliases), *map(torch.Tensor.data_ptr, self._parameters)]

    @property
    def are_unchanged(self) -> bool:
        """Dynamo keeps what it reads before the first run, and another thread may have made a change by then."""
        return not self._has_run or self._current() == self._frozen

    def run(self, compiled: Callable[..., Any], *inputs: Any) -> Any:
        self._has_run = True
        return compiled(*inputs)


def _guard(constants: dict[Any, torch.Tensor]) -> Versions:
    install_guard(*(source.make_guard(GuardBuilder.ID_MATCH) for source in constants))
    counted = [tensor for tensor in constants.values() if not tensor.is_inference()]
    for tensor in counted:
        _guarded[tensor] = _watch_optimizers()
    versions = Versions(counted)
    name = InstructionTranslator.current_tx().output.install_global("convprim_versions", versions)
    install_guard(AttrSource(GlobalSource(name), "are_unchanged").make_guard(GuardBuilder.CONSTANT_MATCH))
    return versions
