"""The one allocator that leases scratch, on either backend."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from convprim.conf.geometry import round_up

MAX_IDLE_BLOCKS = 16


class Block(NamedTuple):
    """Raw memory that lives as long as `pointer` does."""

    pointer: Any
    nbytes: int


class Lease:
    """One queue's block. Use it as `with lease.lock: pointer = lease.reserve(nbytes)`.

    Only the lock's own `with` is sure to release it on a KeyboardInterrupt.
    """

    __slots__ = ("_allocate", "block", "lock")

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self._allocate = allocate
        self.block = Block(None, 0)
        self.lock = threading.Lock()

    def reserve(self, nbytes: int) -> Any:
        if self.block.nbytes < nbytes:
            self.block = Block(None, 0)  # free the old block before asking for the new
            self.block = self._allocate(_with_headroom(nbytes))
        return self.block.pointer


class Allocator:
    """Keeps one block for each queue: a calling thread on the CPU, a stream on the GPU.

    Work on one queue runs in order, so its block may be reused as soon as a call has been issued.
    """

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self._allocate = allocate
        self.reset()

    def reset(self) -> None:
        """Forgets every block and lock, as a forked child must."""
        self.leases: dict[Hashable, Lease] = {}
        self._lock = threading.Lock()

    def lease(self, queue: Hashable) -> Lease:
        return self.leases.get(queue) or self._add_queue(queue)

    def clear(self) -> None:
        """Frees the idle blocks now, and each busy one when its call ends."""
        with self._lock:
            self.leases = {}

    def _add_queue(self, queue: Hashable) -> Lease:
        with self._lock:
            idle = [key for key, lease in self.leases.items() if not lease.lock.locked()]
            for key in idle[: max(0, len(idle) + 1 - MAX_IDLE_BLOCKS)]:
                del self.leases[key]
            return self.leases.setdefault(queue, Lease(self._allocate))


def _with_headroom(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that slowly growing shapes seldom reallocate."""
    return round_up(nbytes, max(1 << 16, 1 << max(0, int(math.log2(nbytes)) - 3)))
