"""Finds cuFFT, and keeps its latest plans, which take far longer to make than to run."""

import ctypes
import functools
from typing import Any

from convprim_conf.runtime import ffi
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.runtime.library import lib, written

# The cufftType of each direction, by the type of the sums.
FORWARD = {"float32": 0x2A, "float64": 0x6A, "complex64": 0x29, "complex128": 0x69}
INVERSE = FORWARD | {"float32": 0x2C, "float64": 0x6C}
MOST_KEPT_PLANS = 48


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cufft").abs_path)
    except (ImportError, OSError, RuntimeError):
        return None


@functools.lru_cache(maxsize=MOST_KEPT_PLANS)
def transforms(device: CudaDevice, type_: int, lengths: tuple[int, ...], batch: int, work_bytes: int) -> Any:
    """In place. See transforms.h."""
    handle = ffi.cast("void*", getattr(library(), "_handle", 0))
    arguments = device.context, handle, type_, len(lengths), lengths, batch, work_bytes
    return ffi.gc(written("void*", lib.cp_cuda_plan_transforms, *arguments), lib.cp_cuda_destroy_transforms)
