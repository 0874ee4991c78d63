"""The Dask tasks that gather what each block of dst reads."""

import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from convprim import ArgumentError, UnsupportedError
from convprim.interop.dask._axes import Axis, Move, shares_of


class Windows:
    """Makes the tasks that gather, for each block of dst, what it reads of one array."""

    def __init__(self, name: str, array: Any, axes: Sequence[Axis], zero: int = 0) -> None:
        self.array = array if isinstance(array, da.Array) else da.from_array(array, tuple(axis.sizes for axis in axes))
        self._name, self._zero = name, zero
        self._sizes = [axis.sizes for axis in axes]
        starts = [[0, *itertools.accumulate(chunks)] for chunks in self.array.chunks]
        self._shares = [
            [shares_of(axis, span, chunk_starts) for span in axis.spans]
            for axis, chunk_starts in zip(axes, starts, strict=True)
        ]

    def task(self, block: Sequence[int], graph: dict[Any, Any], prefix: str) -> Any:
        """Each piece is cut by a task of its own, added to `graph`, so that only halos pass between workers."""
        # An axis of one span serves every block, and a (N, C) operand lacks the later axes.
        spans = [index if len(sizes) > 1 else 0 for index, sizes in zip(block, self._sizes, strict=False)]
        moves, pieces = [], []
        for shares in itertools.product(*(axis[span] for axis, span in zip(self._shares, spans, strict=True))):
            chunk = (self.array.name, *(share.chunk for share in shares))
            shape = tuple(sizes[share.chunk] for sizes, share in zip(self.array.chunks, shares, strict=True))
            key = (prefix, *chunk[1:], *(end for share in shares for end in (share.start, share.stop)))
            region = tuple(slice(share.start, share.stop) for share in shares)
            graph[key] = Task(key, _cut, self._name, TaskRef(chunk), shape, self.array.dtype, region)
            moves.append([share.moves for share in shares])
            pieces.append(TaskRef(key))
        shape = tuple(sizes[span] for sizes, span in zip(self._sizes, spans, strict=True))
        return Task(None, _assemble, shape, self.array.dtype, self._zero, moves, *pieces)


def require_plain(name: str, chunk: Any) -> None:
    if isinstance(chunk, np.ma.MaskedArray):
        raise ArgumentError(f"{name} is masked, and the mask would be ignored; use dask.array.ma.filled")
    if not isinstance(chunk, np.ndarray | np.generic):
        raise UnsupportedError(
            f"{name} has chunks of {type(chunk).__module__}.{type(chunk).__name__}, but only NumPy's are taken; "
            'convert them with .map_blocks, and pass backend="cuda" to convolve on a GPU'
        )


def _cut(name: str, chunk: Any, shape: tuple[int, ...], dtype: Any, region: tuple[slice, ...]) -> NDArray[Any]:
    # Dask takes on trust what map_blocks declares, and a copy would cast or broadcast the chunk without a word.
    require_plain(name, chunk)
    if chunk.shape != shape or not np.can_cast(chunk.dtype, dtype, "equiv"):
        raise ArgumentError(
            f"{name} declares a chunk of {shape} {dtype} but computes one of {chunk.shape} {chunk.dtype}; "
            "correct the chunks or dtype that it was made with"
        )
    piece = np.asarray(chunk[region])
    return piece if piece.shape == shape else piece.copy()  # a view would keep the whole chunk in memory


def _assemble(
    shape: tuple[int, ...], dtype: Any, zero: int, moves: list[list[list[Move]]], *pieces: NDArray[Any]
) -> NDArray[Any]:
    window = np.full(shape, zero, dtype)
    for piece, moves_by_axis in zip(pieces, moves, strict=True):
        for box in itertools.product(*moves_by_axis):
            values = np.asarray(piece[tuple(slice(move.start, move.stop) for move in box)])
            reversed_axes = tuple(axis for axis, move in enumerate(box) if move.is_reversed)
            window[tuple(move.place for move in box)] = np.flip(values, reversed_axes)
    return window
