"""Runs stencils over NumPy arrays of any real type and rank."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from convprim_conf.runtime import abi, ffi
from convprim_cpu.runtime.device import HOST
from convprim_cpu.runtime.library import check, find, lib

abi.declare(Path(__file__).with_name("job.h"))
_JOB, _INTEGERS = ffi.typeof("cp_stencil_job*"), ffi.typeof("int64_t[]")
_BYTES, _new, _from_buffer = ffi.typeof("char[]"), ffi._backend.newp, ffi._backend.from_buffer  # without their wrappers


def kernel_for(sum_type: str, isa: str) -> Any:
    return find(f"cp_stencil_{sum_type}_{isa}")


def apply(kernel: Any, filter_: Any, src: NDArray[Any], out: NDArray[Any], spare: NDArray[Any] | None) -> None:
    """Takes a `cp_stencil_filter`, and arrays that are aligned and in native order. See job.h."""
    room = ffi.NULL if spare is None else _from_buffer(_BYTES, spare, False)
    fields = filter_, out.ndim, _new(_INTEGERS, out.shape), _array(src), _array(out), room
    pool = HOST.pool(0)
    block = pool.take(1)
    try:
        while True:
            job = _new(_JOB, (*fields, block.pointer, block.nbytes))
            check(lib.cp_cpu_run(kernel, job))
            if job.scratch_bytes == block.nbytes:
                return
            block = pool.take(job.scratch_bytes)
    finally:
        pool.give_back(block)


def _array(array: NDArray[Any]) -> tuple[Any, ...]:
    if array.flags.c_contiguous:
        return _from_buffer(_BYTES, array, False), ord(array.dtype.char), array.itemsize
    return ffi.cast("char*", array.ctypes.data), ord(array.dtype.char), array.itemsize, _new(_INTEGERS, array.strides)
