"""The regions that a planner books in the scratchpad."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from convprim_conf.problem import round_up
from convprim_conf.runtime.abi import shared_size

ALIGNMENT = shared_size("scratch_alignment")
WORKING_BYTES = 256 << 20  # the default bound, beyond one copy of each tensor that needs reordering


class Region(NamedTuple):
    name: str
    offset: int
    nbytes: int
    pitch: int = 0  # from one copy to the next, where there are several


class Copies(NamedTuple):
    """Of a set of regions, such as each thread's. A copy holds them side by side, and then a gap."""

    number: int
    gap: int = 0

    def of(self, nbytes: int) -> "Size":
        return self, nbytes


Size: TypeAlias = int | tuple[Copies, int]


@dataclass(frozen=True)
class Scratch:
    """Regions in tiers, each behind the last, so that a call borrows only as far as it needs."""

    regions: tuple[Region, ...]
    packed_bytes: int  # for dense arrays and packed weights
    unpacked_bytes: int  # for dense arrays and unpacked weights
    quant_bytes: int  # and a call's own per-channel quantisation
    strided_bytes: int  # for any views
    nbytes: int  # that a caller's scratchpad must have

    @property
    def view_bytes(self) -> int:
        """The least for a call with a view, or 0 if views add nothing."""
        return self.strided_bytes if self.strided_bytes > self.quant_bytes else 0

    def covering_views(self) -> "Scratch":
        """A caller's scratchpad then serves any view, as a captured graph needs. The pool still lends by tier."""
        return replace(self, nbytes=self.strided_bytes)

    def with_quant_table(self, name: str, nbytes: int) -> "Scratch":
        """With one more region behind the second tier."""
        end, added = max(self.quant_bytes - ALIGNMENT, 0), round_up(nbytes, ALIGNMENT)
        moved = (own._replace(offset=own.offset + added * (own.offset >= end)) for own in self.regions)
        totals = (max(total, ALIGNMENT) + added for total in (self.quant_bytes, self.strided_bytes, self.nbytes))
        return Scratch((*moved, Region(name, end, nbytes)), self.packed_bytes, self.unpacked_bytes, *totals)


def working_room(limit: int | None) -> int:
    """What a planner may share out among a few regions, before they are aligned."""
    return (WORKING_BYTES if limit is None else limit) - 4 * ALIGNMENT


def book(
    always: Mapping[str, Size], *, unpacked: Mapping[str, Size] | None = None, strided: Mapping[str, Size] | None = None
) -> Scratch:
    """Lays out the regions that are not empty. The totals leave room to align a buffer at any address."""
    regions = []
    totals = []
    start = end = 0
    for tier in (always, unpacked or {}, strided or {}):
        sets: dict[Copies, dict[str, int]] = {}
        for name, size in tier.items():
            copies, nbytes = size if isinstance(size, tuple) else (Copies(1), size)
            if nbytes:
                sets.setdefault(copies, {})[name] = nbytes
        for copies, sizes in sets.items():
            pitch = sum(round_up(nbytes, ALIGNMENT) for nbytes in sizes.values()) + copies.gap
            offset, start = start, start + copies.number * pitch
            end = start - copies.gap  # which only a later region needs
            for name, nbytes in sizes.items():
                regions.append(Region(name, offset, nbytes, pitch * (copies.number > 1)))
                offset += round_up(nbytes, ALIGNMENT)
        totals.append(end + ALIGNMENT if end else 0)
    packed_bytes, unpacked_bytes, strided_bytes = totals
    return Scratch(tuple(regions), packed_bytes, unpacked_bytes, unpacked_bytes, strided_bytes, unpacked_bytes)
