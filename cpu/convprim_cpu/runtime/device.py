"""The host as a device."""

import time
from collections.abc import Callable

import numpy as np

from convprim_conf.problem import OutOfMemoryError
from convprim_conf.runtime import ALIGNMENT, Block, Device, Pool, View, ffi
from convprim_cpu.runtime import cores
from convprim_cpu.runtime.library import check, find, lib

_COPY = find("cp_cpu_copy")


class Host(Device):
    @property
    def model(self) -> str:
        return cores.processor_model()

    def allocate(self, nbytes: int) -> Block:
        try:
            memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"could not allocate {nbytes} bytes of host memory") from None
        return Block(ffi.from_buffer(memory[-memory.ctypes.data % ALIGNMENT :]), nbytes)

    def pool(self, stream: int) -> Pool:
        return self.allocator.pools.get(None) or self.allocator.pool(None)

    def copy(self, source: View, target: View, stream: int) -> None:
        if source.dtype != target.dtype:  # only their byte order can differ
            return np.copyto(target.as_numpy(), source.as_numpy(), casting="equiv")
        memory = ffi.cast("char*", source.address), ffi.cast("char*", target.address)
        sizes = source.dtype.itemsize, len(source.shape), source.shape, source.strides, target.strides
        check(lib.cp_cpu_run(_COPY, ffi.new("cp_copy_job*", (*memory, *sizes))))

    def synchronize(self, stream: int) -> None:
        """Work on the host is done when its call returns."""

    def timer(self) -> Callable[[Callable[[], object]], float]:
        def seconds(work: Callable[[], object]) -> float:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        return seconds


HOST = Host("cpu")
