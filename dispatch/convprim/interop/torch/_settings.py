"""A convolution's settings, and the two forms in which the operators take them: flat, and packed into bit fields."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from convprim.interop.torch.native import lib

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
