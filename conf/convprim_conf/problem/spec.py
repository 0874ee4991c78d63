"""Shape, type and device of an array, without the data."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convprim_conf.problem import arguments
from convprim_conf.problem.dtypes import DType, as_dtype
from convprim_conf.problem.errors import ArgumentError


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """Stands in for an array in a descriptor, so that a convolution can be planned before its data exists.

    Parameters
    ----------
    shape, dtype, device
        Those of the array. `device` is "cpu", "cuda" (the current GPU) or the like of "cuda:1".

    Examples
    --------
    >>> convprim.Spec((8, 3, 32, 32), "bf16")
    Spec((8, 3, 32, 32), 'bfloat16', device='cpu')
    """

    __module__ = "convprim"

    shape: tuple[int, ...]
    dtype: DType
    device: str

    def __init__(self, shape: Sequence[int] | int, dtype: Any, *, device: Any = "cpu", **unknown: Any) -> None:
        arguments.reject_unknown(unknown, ["device"], "Spec")
        sizes = arguments.integers("a size in shape", shape, 0)
        name = re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?", str(device).strip().lower())
        if name is None:
            raise ArgumentError(f'device is {device!r} but must be "cpu", "cuda" or the like of "cuda:1"')
        object.__setattr__(self, "shape", sizes if isinstance(sizes, tuple) else (sizes,))
        object.__setattr__(self, "dtype", as_dtype("dtype", dtype))
        object.__setattr__(self, "device", name[0])

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {str(self.dtype)!r}, device={self.device!r})"

    def __getstate__(self) -> tuple[tuple[int, ...], str, str]:
        return self.shape, self.dtype.name, self.device

    def __setstate__(self, state: tuple[tuple[int, ...], str, str]) -> None:
        shape, dtype, device = state
        Spec.__init__(self, shape, dtype, device=device)


def nbytes(spec: Spec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def dense_strides(shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    """The strides of a C-contiguous array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))
