"""vmap's rules. The mapped axis joins the batch if the weights are shared, and otherwise the groups."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convprim.interop.torch._ops import BACKWARD_DATA, BACKWARD_WEIGHTS, CONVOLUTION, MOST_AXES, library
from convprim.interop.torch._settings import Settings

BATCH, CHANNELS = 0, 1


class _Mapping:
    def __init__(self, count: int, settings: Sequence[Any], weight: Tensor, weight_axis: int | None) -> None:
        # An empty axis is summed away for one call, which gives the shapes.
        self._kept, self.count = count, max(count, 1)
        self._settings = Settings.from_flat(settings, weight.dim() - 2 - (weight_axis is not None))

    def settings(self, into: int) -> tuple[Any, ...]:
        return self._settings._replace(groups=self._settings.groups * (self.count if into == CHANNELS else 1)).flat()

    def fold(self, tensor: Tensor, axis: int | None, into: int) -> Tensor:
        if axis is None:
            tensor, axis = tensor.expand(self.count, *tensor.shape), 0
        elif not self._kept:
            tensor = tensor.sum(axis, keepdim=True)
        return tensor.movedim(axis, into).flatten(into, into + 1)

    def unfold(self, tensor: Tensor, out_of: int) -> Tensor:
        split = tensor.unflatten(out_of, (self.count, tensor.shape[out_of] // self.count)).movedim(out_of, 0)
        return split if self._kept else split[:0]


def _forward(info: Any, axes: Sequence[Any], input: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    mapping = _Mapping(info.batch_size, settings, weight, axes[1])
    into = BATCH if axes[1] is None and axes[2] is None else CHANNELS
    if into == CHANNELS:
        weight, bias = mapping.fold(weight, axes[1], 0), None if bias is None else mapping.fold(bias, axes[2], 0)
    output = CONVOLUTION.default(mapping.fold(input, axes[0], into), weight, bias, *mapping.settings(into))
    return mapping.unfold(output, into), 0


def _backward_data(info: Any, axes: Sequence[Any], grad_output: Tensor, weight: Tensor, *rest: Any) -> Any:
    mapping, sizes = _Mapping(info.batch_size, rest, weight, axes[1]), list(rest[:MOST_AXES])
    into = BATCH if axes[1] is None else CHANNELS
    if into == CHANNELS:
        weight = mapping.fold(weight, axes[1], 0)
    sizes[into] *= mapping.count
    grad_input = BACKWARD_DATA.default(
        mapping.fold(grad_output, axes[0], into), weight, *sizes, *mapping.settings(into)
    )
    return mapping.unfold(grad_input, into), 0


def _backward_weights(
    info: Any, axes: Sequence[Any], grad_output: Tensor, input: Tensor, weight: Tensor, has_bias: bool, *settings: Any
) -> Any:
    mapping = _Mapping(info.batch_size, settings, weight, axes[2])
    images = mapping.fold(grad_output, axes[0], CHANNELS), mapping.fold(input, axes[1], CHANNELS)
    gradients = BACKWARD_WEIGHTS.default(
        *images, mapping.fold(weight, axes[2], 0), has_bias, *mapping.settings(CHANNELS)
    )
    return tuple(mapping.unfold(gradient, 0) for gradient in gradients), (0, 0)


def register_rules() -> None:
    rules: dict[Any, Callable[..., Any]] = {
        CONVOLUTION: _forward,
        BACKWARD_DATA: _backward_data,
        BACKWARD_WEIGHTS: _backward_weights,
    }
    for overloads, rule in rules.items():
        torch.library.register_vmap(overloads.default, rule, lib=library)
