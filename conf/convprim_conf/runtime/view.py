"""An array's memory, whichever library owns it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convprim_conf.problem import DType, Spec, dense_strides


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType  # may be byte-swapped
    device: str
    writable: bool
    owner: object  # keeps the memory alive

    @classmethod
    def dense(cls, address: int, spec: Spec, device: str, owner: object = None) -> "View":
        return cls(address, spec.shape, dense_strides(spec.shape, spec.dtype.itemsize), spec.dtype, device, True, owner)

    @classmethod
    def of_numpy(cls, array: NDArray[Any]) -> "View":
        address, read_only = array.__array_interface__["data"]
        return cls(address, array.shape, array.strides, array.dtype, "cpu", not read_only, array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape, self.dtype.itemsize)
        pairs = zip(self.shape, self.strides, wanted, strict=True)
        return 0 in self.shape or all(size == 1 or stride == step for size, stride, step in pairs)

    @property
    def is_addressable(self) -> bool:
        """Whether a kernel can reach every element through a typed pointer."""
        steps = (stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
        return self.dtype.isnative and not any(step % self.dtype.itemsize for step in (self.address, *steps))

    def as_numpy(self) -> NDArray[Any]:
        """The same memory as a NumPy array. For device memory, it is good only for comparing addresses."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.asarray(_ArrayInterface(self)).view(self.dtype)


class _ArrayInterface:
    def __init__(self, view: View) -> None:
        self.owner = view.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, not view.writable),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.dtype.itemsize}",
        }
