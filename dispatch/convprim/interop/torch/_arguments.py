"""Turns torch.nn.functional's arguments into the operator's. torch.compile traces through this file."""

import operator
from typing import Any

import torch
from torch import Tensor

from convprim.interop.torch._autograd import convolve_directly
from convprim.interop.torch._errors import ArgumentError, run
from convprim.interop.torch._formats import wants_channels_last
from convprim.interop.torch._ops import CONVOLUTION
from convprim.interop.torch._settings import Settings, packed
from convprim.interop.torch._shortcut import may_skip_dispatcher

MOST_REMEMBERED = 4096
_INTEGERS = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))

# Settings for `convolve_directly`, and the options themselves, so that no other object can take their identity.
_remembered: dict[tuple[Any, ...], tuple[tuple[Any, ...], tuple[Any, ...]]] = {}


def convolve(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    transposed: bool = False,
    output_padding: Any = 0,
    border: tuple[list[int], str] | None = None,
) -> Tensor:
    """`border` holds the widths and the mode of a torch.nn.functional.pad to apply first."""
    options = stride, padding, dilation, groups, transposed, output_padding
    if is_unwatched := may_skip_dispatcher((input, weight) if bias is None else (input, weight, bias)):
        # A module passes the same objects each time. They go by identity, since 1.0 equals 1 but is no stride.
        key = axes, input.dtype, input.shape, input.stride(), weight.shape, weight.stride(), *map(id, options)
        if known := _remembered.get(key):
            return convolve_directly(_padded(input, border), weight, bias, known[0])
    _check_tensors(axes, input, weight, bias)
    is_batched = input.dim() == axes + 2
    if not is_batched:
        input = input.unsqueeze(0)
    settings = _settings(input, weight, *options)
    input = _padded(input, border)
    if input.dtype in _INTEGERS and weight.dtype == input.dtype:
        output = _by_pytorch(input, weight, bias, Settings.from_flat(settings, axes))
    elif is_unwatched and packed(settings):
        output = convolve_directly(input, weight, bias, settings)
        if is_batched and _is_immutable(options):
            if len(_remembered) >= MOST_REMEMBERED:
                _remembered.clear()
            _remembered[key] = settings, options
    elif torch.compiler.is_compiling():
        output = CONVOLUTION.default(input, weight, bias, *settings)
    else:
        output = run(CONVOLUTION.default, input, weight, bias, *settings)
    return output if is_batched else output.squeeze(0)


def _padded(input: Tensor, border: tuple[list[int], str] | None) -> Tensor:
    return input if border is None else torch.nn.functional.pad(input, border[0], mode=border[1])


def _by_pytorch(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    stride, _, dilation, transposed, output_padding, groups, *_ = settings
    uneven = [side for before, after in settings.padding_pairs[::-1] for side in (0, after - before)]
    input = torch.nn.functional.pad(input, uneven) if any(uneven) else input
    padding = settings.padding[: len(stride)]
    return torch.convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding or [0], groups)


def _settings(
    input: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    transposed: bool,
    output_padding: Any,
) -> tuple[Any, ...]:
    axes = weight.dim() - 2
    stride, dilation = _per_axis("stride", stride, axes), _per_axis("dilation", dilation, axes)
    if isinstance(padding, str) and not transposed:
        padding = _named_padding(padding, weight, stride, dilation)
    else:
        padding = _per_axis("padding", padding, axes) * 2
    output_padding = _per_axis("output_padding", output_padding, axes) if transposed else ()
    try:
        groups = operator.index(groups)
    except TypeError:
        raise ArgumentError(f"groups must be an integer, not {groups!r}") from None
    # An argument, since a compiler may change the strides of one-element axes, and the result's must not follow.
    channels_last = axes > 1 and wants_channels_last(input, weight)
    return Settings(stride, padding, dilation, transposed, output_padding, groups, channels_last).flat()


def _is_immutable(option: Any) -> bool:
    return all(map(_is_immutable, option)) if type(option) is tuple else type(option) in (int, bool, str)


def _check_tensors(axes: int, input: Any, weight: Any, bias: Any) -> None:
    for name, tensor in (("input", input), ("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{name} must be a torch.Tensor, not a {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise ArgumentError(f"{name} must be a dense tensor, not a sparse, nested or MKL-DNN one")
    if input.dim() not in (axes + 1, axes + 2):
        raise ArgumentError(
            f"input has shape {tuple(input.shape)} but a {axes}D convolution takes {axes + 2} axes, "
            f"or {axes + 1} without a batch"
        )
    if weight.dim() != axes + 2:
        raise ArgumentError(f"weight has shape {tuple(weight.shape)} but a {axes}D convolution takes {axes + 2} axes")


def _per_axis(name: str, value: Any, axes: int) -> tuple[int, ...]:
    try:
        values = tuple(map(operator.index, value)) if isinstance(value, (tuple, list)) else (operator.index(value),)
    except TypeError:
        values = ()
    if len(values) == axes:
        return values
    if len(values) == 1:
        return values * axes
    raise ArgumentError(f"{name} must be an integer, or a tuple or list of {axes}, not {value!r}")


def _named_padding(name: str, weight: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]) -> tuple[int, ...]:
    if name == "valid":
        return (0, 0) * len(stride)
    if name != "same":
        raise ArgumentError(f'padding is {name!r} but must be "valid", "same" or numbers')
    if any(step != 1 for step in stride):
        raise ArgumentError(f'padding="same" needs a stride of 1, as in PyTorch, not {stride}')
    totals = [(taps - 1) * spacing for taps, spacing in zip(weight.shape[2:], dilation, strict=True)]
    return (*[total // 2 for total in totals], *[total - total // 2 for total in totals])
