"""Checks a convolution in PyTorch's terms, and gives its output's shape. Sizes may be symbolic."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from convprim.interop.torch._errors import ArgumentError
from convprim.interop.torch.native import lib

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_PER_AXIS = ("stride", "padding_before", "padding_after", "dilation", "output_padding")
# The arguments that end every operator's schema. Lists would cost more, and PyTorch 2.9 passes none to native code.
_FLAT = [f"int {name}{axis}" for name in _PER_AXIS for axis in range(3)]
_FLAT += ["bool transposed", "int groups", "bool channels_last", "bool permits_winograd"]
FLAT_SCHEMA = ", ".join(_FLAT)
# Each argument costs a call a quarter of a microsecond, so the overloads that no stored graph names take bit fields.
PACKED = ("axis0", "axis1", "axis2", "groups_and_flags")
PACKED_SCHEMA = ", ".join(f"int {name}" for name in PACKED)


class Settings(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # before each axis, then after each
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]  # empty unless transposed
    groups: int
    channels_last: bool  # the format of the images that are returned
    permits_winograd: bool = False

    def flat(self) -> tuple[Any, ...]:
        axes = len(self.stride)
        lists = (self.stride, self.padding[:axes], self.padding[axes:], self.dilation, self.output_padding)
        per_axis = [value for values in lists for value in (*values, 0, 0, 0)[:3]]
        return *per_axis, self.transposed, self.groups, self.channels_last, self.permits_winograd

    @staticmethod
    def from_flat(arguments: Sequence[Any], axes: int) -> "Settings":
        """From the end of an operator's arguments."""
        *per_axis, transposed, groups, channels_last, permits_winograd = arguments[-len(_FLAT) :]
        stride, before, after, dilation, extra = (tuple(per_axis[at : at + 3][:axes]) for at in range(0, 15, 3))
        flags = bool(channels_last), bool(permits_winograd)
        return Settings(stride, before + after, dilation, bool(transposed), extra if transposed else (), groups, *flags)

    @staticmethod
    def from_packed(arguments: Sequence[Any], axes: int) -> "Settings":
        *by_axis, last = arguments[-len(PACKED) :]
        shifts = range(0, len(_PER_AXIS) * lib.CPT_FIELD_BITS, lib.CPT_FIELD_BITS)
        per_axis = [(word >> shift) % 2**lib.CPT_FIELD_BITS for shift in shifts for word in by_axis]
        return Settings.from_flat((*per_axis, last & 1, last >> 3, last & 2, last & 4), axes)

    @property
    def padding_pairs(self) -> list[tuple[int, int]]:
        axes = len(self.stride)
        return list(zip(self.padding[:axes], self.padding[axes:], strict=True))


@functools.lru_cache(maxsize=4096)
def packed(flat: tuple[Any, ...]) -> tuple[int, ...] | None:
    """None if a value doesn't fit its field."""
    *per_axis, transposed, groups, channels_last, permits_winograd = flat
    if not (all(0 <= value < 2**lib.CPT_FIELD_BITS for value in per_axis) and 0 <= groups < 2**31):
        return None
    by_axis = (sum(own << at * lib.CPT_FIELD_BITS for at, own in enumerate(per_axis[axis::3])) for axis in range(3))
    return *by_axis, transposed | channels_last << 1 | permits_winograd << 2 | groups << 3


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
