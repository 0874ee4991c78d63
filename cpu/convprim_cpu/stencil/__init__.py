"""Runs stencils over NumPy arrays of any real type and rank."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim_conf.problem.stencil import Terms
from convprim_conf.runtime import abi, ffi
from convprim_cpu.runtime.device import HOST
from convprim_cpu.runtime.library import MAX_THREADS, check, find, lib

abi.declare(Path(__file__).with_name("job.h"))
_JOB, _INTEGERS = ffi.typeof("cp_stencil_job*"), ffi.typeof("int64_t[]")
_BYTES, _new, _from_buffer = ffi.typeof("char[]"), ffi._backend.newp, ffi._backend.from_buffer  # without their wrappers


def kernel_for(sum_type: str, isa: str) -> Any:
    return find(f"cp_stencil_{sum_type}_{isa}")


class HostFilter:
    """A `cp_stencil_filter`, and the memory that it points to."""

    def __init__(self, chains: Sequence[Sequence[Terms]], is_magnitude: bool) -> None:
        self._owned: list[object] = []
        lengths = _new(_INTEGERS, [len(chain) for chain in chains])
        stencils = ffi.new("cp_stencil*[]", [self._stencil(one) for chain in chains for one in chain])
        self._struct = ffi.new("cp_stencil_filter*", (len(chains), lengths, stencils, is_magnitude))
        self._owned += lengths, stencils
        self._needs_spare = any(len(chain) > 1 for chain in chains[1:])

    def _stencil(self, terms: Terms) -> Any:
        before, after = ([reach[side] for reach in terms.reaches] for side in (0, 1))
        integers = {"axes": terms.axes, "before": before, "after": after}
        fields = {name: _new(_INTEGERS, list(values)) for name, values in integers.items()} | {
            "offsets": ffi.from_buffer("int64_t[]", terms.offsets),
            "weights": ffi.from_buffer("double[]", terms.weights),
        }
        struct = abi.new("cp_stencil", terms, axis_count=len(terms.axes), term_count=len(terms.weights), **fields)
        self._owned += fields, struct
        return struct

    def apply(self, kernel: Any, src: NDArray[Any], out: NDArray[Any]) -> None:
        """Takes arrays that are aligned and in native order. See job.h."""
        spare = _from_buffer(_BYTES, np.empty(src.shape, out.dtype), False) if self._needs_spare else ffi.NULL
        fields = self._struct, out.ndim, _new(_INTEGERS, out.shape), _array(src), _array(out), spare
        pool = HOST.pool(0)
        block = pool.take(1)
        try:
            while True:
                job = _new(_JOB, (*fields, block.pointer, block.nbytes))
                check(lib.cp_cpu_run(kernel, job, MAX_THREADS))
                if job.scratch_bytes == block.nbytes:
                    return
                block = pool.take(job.scratch_bytes)
        finally:
            pool.give_back(block)


def _array(array: NDArray[Any]) -> tuple[Any, ...]:
    if array.flags.c_contiguous:
        return _from_buffer(_BYTES, array, False), ord(array.dtype.char), array.itemsize
    return ffi.cast("char*", array.ctypes.data), ord(array.dtype.char), array.itemsize, _new(_INTEGERS, array.strides)
