"""Which parts of which chunks make up each window, along one axis."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    """What each block reads of one axis. Positions count from the first of `kept`; those beyond it are padding."""

    spans: list[range]
    kept: range
    padding_mode: str = "zeros"

    @classmethod
    def split(cls, ends: Sequence[int]) -> "Axis":
        """Into adjoining spans, none of them empty unless the axis is."""
        spans = [range(start, stop) for start, stop in itertools.pairwise(sorted({0, *ends}))]
        return cls(spans or [range(0)], range(max(ends)))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))


def follow_chunks(src_chunks: Sequence[int], stride: int, dst_size: int) -> Axis:
    ends = [-(-end // stride) for end in itertools.accumulate(filter(None, src_chunks))][:-1]
    if ends:  # what padding adds to dst goes into further chunks, so that the last one doesn't outgrow the others
        ends += range(ends[-1], dst_size, -(-max(src_chunks) // stride))
    return Axis.split([*(end for end in ends if end < dst_size), dst_size])


def _run_at(position: int, size: int, padding_mode: str) -> tuple[int, int, int | None]:
    """The index that a position reads, the step to the next index, and how many go on so, or None for all."""
    if 0 <= position < size:
        return position, 1, size - position
    if padding_mode == "edge" or size == 1:
        return (0, 0, -position) if position < 0 else (size - 1, 0, None)
    period = {"wrap": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[padding_mode]
    phase = position % period
    if phase < size:
        return phase, 1, size - phase
    return period - phase - (padding_mode == "symmetric"), -1, period - phase


class Move(NamedTuple):
    """A stretch of a chunk, and its place in a window. A single value may fill a longer place."""

    start: int
    stop: int
    is_reversed: bool
    place: slice


def _moves(axis: Axis, span: range, chunk_starts: Sequence[int]) -> Iterator[tuple[int, Move]]:
    """Everything in the span that isn't zero padding, each stretch with the number of its chunk."""
    position, stop = span.start, span.stop
    if axis.padding_mode == "zeros":
        position, stop = max(position, 0), min(stop, len(axis.kept))
    while position < stop:
        index, step, count = _run_at(position, len(axis.kept), axis.padding_mode)
        chunk = bisect.bisect_right(chunk_starts, axis.kept[index]) - 1  # passes over empty chunks
        first = axis.kept[index] - chunk_starts[chunk]
        count = min(count or stop - position, stop - position)
        if step:
            count = min(count, first + 1 if step < 0 else chunk_starts[chunk + 1] - axis.kept[index])
        last, offset = first + step * (count - 1), position - span.start
        yield chunk, Move(min(first, last), max(first, last) + 1, step < 0, slice(offset, offset + count))
        position += count


class Share(NamedTuple):
    """Along one axis, the part of a chunk that a window needs. The moves count from its start."""

    chunk: int
    start: int
    stop: int
    moves: list[Move]


def shares_of(axis: Axis, span: range, chunk_starts: Sequence[int]) -> list[Share]:
    by_chunk: dict[int, list[Move]] = {}
    for chunk, move in _moves(axis, span, chunk_starts):
        by_chunk.setdefault(chunk, []).append(move)
    shares = []
    for chunk, moves in by_chunk.items():
        start, stop = min(move.start for move in moves), max(move.stop for move in moves)
        moves = [move._replace(start=move.start - start, stop=move.stop - start) for move in moves]
        shares.append(Share(chunk, start, stop, moves))
    return shares
