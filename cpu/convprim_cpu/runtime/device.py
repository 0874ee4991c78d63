"""The host as a device."""

import functools
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from convprim_conf.problem import OutOfMemoryError
from convprim_conf.runtime import ALIGNMENT, Block, Device, Pool, View, ffi


class Host(Device):
    @functools.cached_property
    def model(self) -> str:
        """With its family and number, since a virtual machine may give all generations one name."""
        cpuinfo = Path("/proc/cpuinfo")
        facts = dict(re.findall(r"^(.*?)\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE))
        numbers = "/".join(facts[name] for name in ("cpu family", "model", "CPU part") if name in facts)
        return f"{facts.get('model name', platform.machine())} ({numbers})"

    def allocate(self, nbytes: int) -> Block:
        try:
            memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"could not allocate {nbytes} bytes of host memory") from None
        return Block(ffi.from_buffer(memory[-memory.ctypes.data % ALIGNMENT :]), nbytes)

    def pool(self, stream: int, for_views: bool = False) -> Pool:
        return self.allocator.pools.get(None) or self.allocator.pool(None)

    def copy(self, source: View, target: View, stream: int) -> None:
        np.copyto(target.as_numpy(), source.as_numpy(), casting="equiv")

    def synchronize(self, stream: int) -> None:
        """Work on the host is done when its call returns."""

    def timer(self) -> Callable[[Callable[[], object]], float]:
        def seconds(work: Callable[[], object]) -> float:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        return seconds


HOST = Host("cpu")
