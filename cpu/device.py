"""The host as a device."""

import os
from threading import get_ident

import numpy as np

from convprim.conf.abi import ffi
from convprim.conf.allocator import Block, Lease
from convprim.conf.backend import Device
from convprim.conf.errors import OutOfMemoryError
from convprim.conf.scratchpad import ALIGNMENT
from convprim.conf.view import View


class Host(Device):
    def allocate(self, nbytes: int) -> Block:
        try:
            memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"could not allocate {nbytes} bytes of host memory") from None
        return Block(ffi.from_buffer(memory[-memory.ctypes.data % ALIGNMENT :]), nbytes)

    def lease(self, stream: int, purpose: str = "kernel") -> Lease:
        queue = get_ident(), purpose
        return self.allocator.leases.get(queue) or self.allocator.lease(queue)

    def copy(self, source: View, target: View, stream: int) -> None:
        np.copyto(target.as_numpy(), source.as_numpy(), casting="equiv")

    def synchronize(self, stream: int) -> None:
        """Work on the host is done when its call returns."""


HOST = Host("cpu")
os.register_at_fork(after_in_child=HOST.allocator.reset)
