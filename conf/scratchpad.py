"""The scratchpad: planners book regions in it, and one allocator leases it on either backend."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from convprim.conf.geometry import round_up

ALIGNMENT = 128
WORKING_BYTES = 256 << 20  # the default bound, beyond one copy of each tensor that needs reordering
MAX_IDLE_BLOCKS = 16


class Region(NamedTuple):
    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Scratch:
    """Regions in three tiers, each behind the last, so that a call leases only as far as it needs."""

    regions: tuple[Region, ...]
    packed_bytes: int  # for dense arrays and packed weights
    unpacked_bytes: int  # for dense arrays and unpacked weights
    nbytes: int  # and a call's own per-channel quantisation
    strided_bytes: int  # for any views
    covers_views: bool = field(default=False, kw_only=True)  # nbytes reaches that far

    def covering_views(self) -> "Scratch":
        """A caller's scratchpad then serves any view, as a captured graph needs. The pool still leases by tier."""
        return replace(self, nbytes=self.strided_bytes, covers_views=True)

    def with_quant_table(self, name: str, nbytes: int) -> "Scratch":
        """With one more region behind the second tier."""
        end, added = max(self.nbytes - ALIGNMENT, 0), round_up(nbytes, ALIGNMENT)
        moved = (own._replace(offset=own.offset + added * (own.offset >= end)) for own in self.regions)
        totals = (max(total, ALIGNMENT) + added for total in (self.nbytes, self.strided_bytes))
        return Scratch((*moved, Region(name, end, nbytes)), self.packed_bytes, self.unpacked_bytes, *totals)


def book(
    always: Mapping[str, int], *, unpacked: Mapping[str, int] | None = None, strided: Mapping[str, int] | None = None
) -> Scratch:
    """Lays out the regions that are not empty. The totals leave room to align a buffer at any address."""
    regions = []
    totals = []
    end = 0
    for tier in (always, unpacked or {}, strided or {}):
        for name, nbytes in tier.items():
            if nbytes:
                regions.append(Region(name, end, nbytes))
                end += round_up(nbytes, ALIGNMENT)
        totals.append(end + ALIGNMENT if end else 0)
    packed_bytes, unpacked_bytes, strided_bytes = totals
    return Scratch(tuple(regions), packed_bytes, unpacked_bytes, unpacked_bytes, strided_bytes)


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

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(lease.block.nbytes for lease in self.leases.values())

    def _add_queue(self, queue: Hashable) -> Lease:
        with self._lock:
            idle = [key for key, lease in self.leases.items() if not lease.lock.locked()]
            for key in idle[: max(0, len(idle) + 1 - MAX_IDLE_BLOCKS)]:
                del self.leases[key]
            return self.leases.setdefault(queue, Lease(self._allocate))


def _with_headroom(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that slowly growing shapes seldom reallocate."""
    return round_up(nbytes, max(1 << 16, 1 << max(0, int(math.log2(nbytes)) - 3)))
