"""The host as a device."""

import copy
import time
from collections.abc import Callable

import numpy as np

from convprim_conf.planning import Cpu
from convprim_conf.problem import OutOfMemoryError
from convprim_conf.runtime import ALIGNMENT, Block, Device, Pool, View, ffi
from convprim_cpu.runtime import cores
from convprim_cpu.runtime.library import MAX_THREADS, check, find, lib


class Host(Device):
    _isa, _threads = "generic", MAX_THREADS

    def within(self, cpu: Cpu) -> "Host":
        """The same memory, with copies that keep to a descriptor's instruction set and threads."""
        own = copy.copy(self)
        own._isa, own._threads = cpu.isa, cpu.threads
        return own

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
        if not (source.is_addressable and target.is_addressable):
            return np.copyto(target.as_numpy(), source.as_numpy(), casting="equiv")
        itemsize, views = source.dtype.itemsize, (source, target)
        memory = (ffi.cast("char*", view.address) for view in views)
        strides = ([stride // itemsize for stride in view.strides] for view in views)
        job = ffi.new("cp_copy_job*", (*memory, itemsize, len(source.shape), source.shape, *strides))
        check(lib.cp_cpu_run(find(f"cp_copy_view_{self._isa}"), job, self._threads))

    def synchronize(self, stream: int) -> None:
        """Work on the host is done when its call returns."""

    def timer(self) -> Callable[[Callable[[], object]], float]:
        def seconds(work: Callable[[], object]) -> float:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        return seconds


HOST = Host("cpu")
