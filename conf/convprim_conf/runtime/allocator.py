"""The one allocator that lends scratch, on either backend.

It has no lock, since a signal handler or a finalizer may convolve in the middle of a call. A block in use is in no
pool, so nobody else can be given it.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from convprim_conf.problem import round_up
from convprim_conf.problem.lazy import lazy
from convprim_conf.runtime import abi

MAX_POOLS = MAX_IDLE_BLOCKS = 16


@dataclass(frozen=True)
class Block:
    """Raw memory that lives as long as `pointer` does."""

    pointer: Any
    nbytes: int

    @lazy
    def address(self) -> int:
        return abi.address(self.pointer)


class Pool:
    """The idle blocks of one queue. Its work runs in order, so a block may come back once a call has been issued."""

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self._allocate = allocate
        self.idle: deque[Block] = deque(maxlen=MAX_IDLE_BLOCKS)
        self.give_back: Callable[[Block], None] = self.idle.append

    def take(self, nbytes: int) -> Block:
        try:
            block = self.idle.pop()
            if block.nbytes >= nbytes:
                return block
            del block  # free the old one before asking for the new
        except IndexError:
            pass
        return self._allocate(_with_headroom(nbytes))

    @contextlib.contextmanager
    def borrow(self, nbytes: int) -> Iterator[Any]:
        block = self.take(nbytes)
        try:
            yield block.pointer
        finally:
            self.give_back(block)


class Allocator:
    """Keeps a pool for each of the latest queues: the host, or the streams of a GPU."""

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self._allocate = allocate
        self.pools: dict[Hashable, Pool] = {}

    def pool(self, queue: Hashable) -> Pool:
        return self.pools.get(queue) or self._add_queue(queue)

    def clear(self) -> None:
        """Frees the idle blocks now, and each busy one when its call ends."""
        self.pools = {}

    def _add_queue(self, queue: Hashable) -> Pool:
        for oldest in list(self.pools)[: 1 - MAX_POOLS]:
            self.pools.pop(oldest, None)
        return self.pools.setdefault(queue, Pool(self._allocate))


def _with_headroom(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that slowly growing shapes seldom reallocate."""
    return round_up(nbytes, max(1 << 16, 1 << max(0, int(math.log2(nbytes)) - 3)))
