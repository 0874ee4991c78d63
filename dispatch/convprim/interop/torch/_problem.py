"""Checks a convolution in PyTorch's terms, and gives its output's shape. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch

from convprim.interop.torch._errors import ArgumentError
from convprim.interop.torch._settings import Settings

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)


def check_operands(input: Any, **others: Any) -> None:
    """Of tensors, or what has their `dtype` and `device`."""
    if input.dtype not in DTYPES:
        target = torch.complex64 if _is_complex(input) else torch.float32
        raise ArgumentError(
            f"input is {input.dtype} but must be one of {', '.join(map(str, DTYPES))}; cast it to {target}"
        )
    for name, tensor in others.items():
        if tensor is not None and tensor.dtype != input.dtype:
            advice = f"cast {name} to {input.dtype}" + ("" if _is_complex(input) else ", or use torch.autocast")
            if _is_complex(tensor) and not _is_complex(input):
                is_double = input.dtype == torch.float64 or tensor.dtype == torch.complex128
                advice = f"cast all of them to {torch.complex128 if is_double else torch.complex64}"
            raise ArgumentError(f"input is {input.dtype} but {name} is {tensor.dtype}; {advice}")
        if tensor is not None and tensor.device != input.device:
            raise ArgumentError(f"input is on {input.device} but {name} is on {tensor.device}; move one")


def _is_complex(tensor: Any) -> bool:
    return "complex" in str(tensor.dtype)


def output_shape(
    input: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None, settings: Settings
) -> tuple[int, ...]:
    _check_settings(settings)
    if any(size == 0 for size in (*input[1:], *weight)):
        raise ArgumentError(f"input has shape {tuple(input)} and weight {tuple(weight)}; only the batch may be empty")
    channels = _output_channels(input, weight, settings)
    if bias is not None and (len(bias) != 1 or bias[0] != channels):
        raise ArgumentError(f"bias has shape {tuple(bias)} but the output has {channels} channels")

    sizes = []
    for axis, (before, after) in enumerate(settings.padding_pairs):
        size, stride = input[2 + axis], settings.stride[axis]
        extent = (weight[2 + axis] - 1) * settings.dilation[axis] + 1
        if settings.transposed:
            whole = (size - 1) * stride + extent + settings.output_padding[axis]
            if whole <= before + after:
                raise ArgumentError(f"padding crops {before + after} from spatial axis {axis}, which has only {whole}")
            sizes.append(whole - before - after)
        else:
            padded = size + before + after
            if padded < extent:
                raise ArgumentError(
                    f"the kernel spans {extent} on spatial axis {axis}, but the padded input has only {padded}"
                )
            sizes.append((padded - extent) // stride + 1)
    return (input[0], channels, *sizes)


def _check_settings(settings: Settings) -> None:
    for name, least in (("stride", 1), ("dilation", 1), ("padding", 0), ("output_padding", 0)):
        if (found := min(getattr(settings, name), default=least)) < least:
            raise ArgumentError(f"{name} has {found} but must be {least} or more")
    if settings.groups < 1:
        raise ArgumentError(f"groups is {settings.groups} but must be 1 or more")
    for extra, stride, dilation in zip(settings.output_padding, settings.stride, settings.dilation, strict=False):
        if extra >= max(stride, dilation):
            raise ArgumentError(
                f"output_padding has {extra} but must be below the stride, {stride}, or the dilation, {dilation}"
            )


def _output_channels(input: Sequence[int], weight: Sequence[int], settings: Settings) -> int:
    groups = settings.groups
    if weight[0] % groups != 0:
        raise ArgumentError(f"groups={groups} must divide the first axis of weight {tuple(weight)}")
    needed, produced = (weight[0], weight[1] * groups) if settings.transposed else (weight[1] * groups, weight[0])
    if input[1] != needed:
        raise ArgumentError(f"input has {input[1]} channels but weight {tuple(weight)} with {groups=} needs {needed}")
    return produced
