"""Reads the memory of any array that speaks DLPack."""

import ctypes
from typing import Any

from convprim_conf.problem import ArgumentError, dense_strides
from convprim_conf.problem.dtypes import as_dtype
from convprim_conf.runtime import View, address, ffi

# The start of each struct in dlpack.h. The older capsule holds a struct that begins with its tensor.
ffi.cdef("""
typedef struct {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;
typedef struct { uint32_t major, minor; void *context, *deleter; uint64_t flags; dl_tensor tensor; } dl_versioned;
""")

KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
HOST_DEVICES, CUDA_DEVICES = (1, 3), (2, 13)  # plain and pinned; plain and managed
READ_ONLY, COPIED = 1, 2
LEGACY_STREAM = 1
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)

_is_capsule, _open_capsule = (
    ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for name, result in (("PyCapsule_IsValid", ctypes.c_int), ("PyCapsule_GetPointer", ctypes.c_void_p))
)


def device_of(name: str, array: Any) -> str:
    try:
        kind, ordinal = array.__dlpack_device__()
    except _REFUSALS as error:
        raise ArgumentError(f"{name} has no DLPack device: {error}") from None
    if kind not in HOST_DEVICES + CUDA_DEVICES:
        raise ArgumentError(f"{name} is on DLPack device type {int(kind)}; move it to the CPU or a CUDA GPU")
    return "cpu" if kind in HOST_DEVICES else f"cuda:{ordinal}"


def view(name: str, array: Any, stream: int) -> View:
    """The producer makes `stream` wait for the data. The capsule is never consumed, so it frees the export itself."""
    device = device_of(name, array)
    keywords = {} if device == "cpu" else {"stream": stream or LEGACY_STREAM}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **keywords)
        except TypeError:
            capsule = array.__dlpack__(**keywords)
    except _REFUSALS as error:
        raise ArgumentError(f"{name} could not be exported through DLPack: {error}") from None

    if _is_capsule(capsule, b"dltensor"):
        # It can't say whether the array may be changed, so assume not, as NumPy does.
        tensor, writable = ffi.cast("dl_tensor*", _open_capsule(capsule, b"dltensor")), False
    elif _is_capsule(capsule, b"dltensor_versioned"):
        managed = ffi.cast("dl_versioned*", _open_capsule(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise ArgumentError(f"{name} speaks DLPack {managed.major}, and convprim only versions 0 and 1")
        tensor, writable = managed.tensor, not managed.flags & (READ_ONLY | COPIED)
    else:
        raise ArgumentError(f"{name}.__dlpack__() gave no DLPack capsule")

    if tensor.code not in KINDS or tensor.lanes != 1:
        raise ArgumentError(
            f"{name} has DLPack type code {tensor.code} with {tensor.lanes} lane(s); cast it to float32"
        )
    dtype = as_dtype(f"the type of {name}", f"{KINDS[tensor.code]}{tensor.bits}")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    steps = tensor.strides[0 : tensor.ndim] if tensor.strides else dense_strides(shape)
    strides = tuple(step * dtype.itemsize for step in steps)
    return View(address(tensor.data) + tensor.byte_offset, shape, strides, dtype, device, writable, capsule)
