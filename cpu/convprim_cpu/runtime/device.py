"""The host as a device."""

import numpy as np

from convprim_conf.problem import OutOfMemoryError
from convprim_conf.runtime import ALIGNMENT, Block, Device, Pool, View, ffi


class Host(Device):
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


HOST = Host("cpu")
