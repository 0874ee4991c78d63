"""Convolution of Dask arrays. Each block of dst is the unpadded convolution of one window of the padded src."""

import bisect
import copy
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

import convprim
from convprim import ArgumentError, ConvDesc, Spec, UnsupportedError

__all__ = ["conv"]

# This takes a volume of any size without planning for it, so it can validate the whole problem.
_UNPLANNED: dict[str, Any] = {"backend": "cpu", "impl": "cpu:reference"}
_UNPADDED: dict[str, Any] = {"padding": 0, "padding_mode": "zeros"}


def conv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    operands: Mapping[str, Any] | None = None,
    out: None = None,
    stream: None = None,
    **options: Any,
) -> Any:
    """`convprim.conv` from a Dask array of any chunking to a lazy one. `options` are the keywords of ConvDesc.

    Weights, bias and operands are NumPy or Dask arrays. dst is chunked as src is, divided by the stride, but with all
    channels in one chunk.
    """
    if out is not None:
        raise UnsupportedError("out can't be written, since the result is lazy; use its .store() or .to_zarr()")
    if stream is not None:
        raise UnsupportedError("stream belongs to this process, but the blocks may run in others; drop it")
    if not isinstance(src, da.Array):
        raise ArgumentError(f"src must be a Dask array, not a {type(src).__name__}; use dask.array.from_array")
    if not isinstance(operands, Mapping | None):
        raise ArgumentError(f"operands must be a dict from name to array, not a {type(operands).__name__}")

    specs = _spec("src", src), _spec("weights", weights), None if bias is None else _spec("bias", bias)
    whole = ConvDesc(*specs, **options | _UNPLANNED)
    options = copy.deepcopy(options)  # the caller may change a list before the graph runs
    src_axes, dst_axes, least_window = _tile(whole, src.chunks, options)
    for shape in itertools.product(*(sorted(set(axis.sizes)) for axis in src_axes)):
        ConvDesc(Spec(shape, src.dtype), *specs[1:], **options | _UNPADDED)  # raises if no implementation takes it

    operands = dict(operands or {})
    channels = weights.shape[-1 if _choice(options, "weights_layout", "oix") == "xio" else 0]
    operand_windows = {
        name: _operand_windows(f"operands[{name!r}]", value, dst_axes, channels)
        for name, value in operands.items()
        if not isinstance(value, numbers.Real | np.generic)
    }
    _rehearse(whole.replace(src=Spec(least_window, src.dtype), **_UNPADDED), operands)

    zero = options["quant"].src_zero_point if options.get("quant") else 0
    arguments: list[Any] = [_Windows("src", src, src_axes, zero), _whole("weights", weights)]
    arguments += [None if bias is None else _whole("bias", bias), *(operands | operand_windows).values()]
    chunks = tuple(axis.sizes for axis in dst_axes)
    return _lazy_result(arguments, list(operands), options, chunks, whole.dst.dtype)


def _spec(name: str, array: Any) -> Spec:
    if not isinstance(array, da.Array | np.ndarray):
        raise ArgumentError(f"{name} must be a NumPy or Dask array, not a {type(array).__name__}")
    _require_plain(name, da.utils.meta_from_array(array))
    if np.isnan(array.shape).any():
        raise ArgumentError(f"{name} has chunks of unknown size; call its .compute_chunk_sizes() first")
    return Spec(array.shape, array.dtype)


def _require_plain(name: str, chunk: Any) -> None:
    if isinstance(chunk, np.ma.MaskedArray):
        raise ArgumentError(f"{name} is masked, and the mask would be ignored; use dask.array.ma.filled")
    if not isinstance(chunk, np.ndarray | np.generic):
        raise UnsupportedError(
            f"{name} has chunks of {type(chunk).__module__}.{type(chunk).__name__}, but only NumPy's are taken; "
            'convert them with .map_blocks, and pass backend="cuda" to convolve on a GPU'
        )


def _choice(options: Mapping[str, Any], name: str, default: str) -> str:
    """A keyword that the descriptor has accepted, in any letter case."""
    return str(options.get(name, default)).strip().lower()


class _Axis(NamedTuple):
    """What each block reads of one axis. Positions count from the first of `kept`; those beyond it are padding."""

    spans: list[range]
    kept: range
    padding_mode: str = "zeros"

    @classmethod
    def split(cls, ends: Sequence[int]) -> "_Axis":
        """Into adjoining spans, none of them empty unless the axis is."""
        spans = [range(start, stop) for start, stop in itertools.pairwise(sorted({0, *ends}))]
        return cls(spans or [range(0)], range(max(ends)))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))


def _tile(
    desc: ConvDesc, src_chunks: Sequence[Sequence[int]], options: Mapping[str, Any]
) -> tuple[list[_Axis], list[_Axis], list[int]]:
    """The axes of src, the axes of dst, and the shape of an empty batch of windows for one pixel."""
    src_axes = [_Axis.split([size]) for size in desc.src.shape]
    dst_axes = [_Axis.split([size]) for size in desc.dst.shape]
    src_axes[0] = dst_axes[0] = _Axis.split(list(itertools.accumulate(src_chunks[0])))
    least_window = [0, *desc.src.shape[1:]]

    rank = len(desc.padding)
    first_axis = 1 if _choice(options, "layout", "ncx") == "nxc" else 2
    taps = desc.weights.shape[_choice(options, "weights_layout", "oix").index("x") :]
    strides, dilations = (np.broadcast_to(options.get(name, 1), rank) for name in ("stride", "dilation"))
    for index, (before, after) in enumerate(desc.padding):
        axis, stride = first_axis + index, int(strides[index])
        least_window[axis] = extent = (taps[index] - 1) * int(dilations[index]) + 1
        dst_axes[axis] = _follow_chunks(src_chunks[axis], stride, desc.dst.shape[axis])
        lead = max(before, 0)
        src_axes[axis] = _Axis(
            [range(span[0] * stride - lead, span[-1] * stride - lead + extent) for span in dst_axes[axis].spans],
            range(max(-before, 0), desc.src.shape[axis] + min(after, 0)),
            _choice(options, "padding_mode", "zeros"),
        )
    return src_axes, dst_axes, least_window


def _follow_chunks(src_chunks: Sequence[int], stride: int, dst_size: int) -> _Axis:
    ends = [-(-end // stride) for end in itertools.accumulate(filter(None, src_chunks))][:-1]
    if ends:  # what padding adds to dst goes into further chunks, so that the last one doesn't outgrow the others
        ends += range(ends[-1], dst_size, -(-max(src_chunks) // stride))
    return _Axis.split([*(end for end in ends if end < dst_size), dst_size])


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


class _Move(NamedTuple):
    """A stretch of a chunk, and its place in a window. A single value may fill a longer place."""

    start: int
    stop: int
    is_reversed: bool
    place: slice


def _moves(axis: _Axis, span: range, chunk_starts: Sequence[int]) -> Iterator[tuple[int, _Move]]:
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
        yield chunk, _Move(min(first, last), max(first, last) + 1, step < 0, slice(offset, offset + count))
        position += count


class _Share(NamedTuple):
    """Along one axis, the part of a chunk that a window needs. The moves count from its start."""

    chunk: int
    start: int
    stop: int
    moves: list[_Move]


def _shares(axis: _Axis, span: range, chunk_starts: Sequence[int]) -> list[_Share]:
    by_chunk: dict[int, list[_Move]] = {}
    for chunk, move in _moves(axis, span, chunk_starts):
        by_chunk.setdefault(chunk, []).append(move)
    shares = []
    for chunk, moves in by_chunk.items():
        start, stop = min(move.start for move in moves), max(move.stop for move in moves)
        moves = [move._replace(start=move.start - start, stop=move.stop - start) for move in moves]
        shares.append(_Share(chunk, start, stop, moves))
    return shares


class _Windows:
    """Makes the tasks that gather, for each block of dst, what it reads of one array."""

    def __init__(self, name: str, array: Any, axes: Sequence[_Axis], zero: int = 0) -> None:
        self.array = array if isinstance(array, da.Array) else da.from_array(array, tuple(axis.sizes for axis in axes))
        self._name, self._zero = name, zero
        self._sizes = [axis.sizes for axis in axes]
        starts = [[0, *itertools.accumulate(chunks)] for chunks in self.array.chunks]
        self._shares = [
            [_shares(axis, span, chunk_starts) for span in axis.spans]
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


def _whole(name: str, array: Any) -> _Windows:
    return _Windows(name, array, [_Axis.split([size]) for size in array.shape])


def _operand_windows(name: str, array: Any, dst_axes: Sequence[_Axis], channels: int) -> _Windows:
    """The shape tells which kind of operand it is; `_rehearse` checks that the post-op wants that kind."""
    channel_axis = _Axis.split([channels])
    kinds: list[Sequence[_Axis]] = [dst_axes, [dst_axes[0], channel_axis], [channel_axis], []]
    by_shape = {tuple(len(axis.kept) for axis in axes): axes for axes in kinds}
    if (shape := _spec(name, array).shape) not in by_shape:
        forms = zip(by_shape, ("element", "sample_channel", "channel", "tensor"), strict=True)
        wanted = ", ".join(f'{form} for per="{per}"' for form, per in forms)
        raise ArgumentError(f"{name} has shape {shape} but must have {wanted}")
    return _Windows(name, array, by_shape[shape])


def _rehearse(desc: ConvDesc, operands: Mapping[str, Any]) -> None:
    """Executes an empty batch, which has convprim check the operands against the post-ops."""

    def stand_in(array: Any) -> Any:
        if not isinstance(array, Spec | da.Array | np.ndarray):
            return array
        return np.zeros(array.shape, array.dtype)

    def empty_batch(operand: Any) -> Any:
        if np.ndim(operand) < 2:
            return stand_in(operand)
        return np.zeros((0, operand.shape[1]) if operand.ndim == 2 else desc.dst.shape, operand.dtype)

    arrays = map(stand_in, (desc.src, desc.weights, desc.bias))
    try:
        convprim.Primitive(desc).execute(*arrays, operands={name: empty_batch(one) for name, one in operands.items()})
    except ArgumentError as error:
        error.add_note("The operands were checked on an empty batch of one pixel, so any shapes above are of that.")
        raise


def _lazy_result(
    arguments: list[Any], operand_names: list[str], options: dict[str, Any], chunks: Any, dtype: Any
) -> Any:
    token = tokenize([one.array if isinstance(one, _Windows) else one for one in arguments], operand_names, options)
    name, block_options = f"conv-{token}", options | _UNPADDED
    graph: dict[Any, Any] = {}
    for block in np.ndindex(*map(len, chunks)):
        windows = [
            one.task(block, graph, f"cut-{position}-{token}") if isinstance(one, _Windows) else one
            for position, one in enumerate(arguments)
        ]
        graph[name, *block] = Task((name, *block), _convolve, block_options, operand_names, *windows)
    inputs = [one.array for one in arguments if isinstance(one, _Windows)]
    layers = HighLevelGraph.from_collections(name, graph, dependencies=inputs)
    return da.Array(layers, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _cut(name: str, chunk: Any, shape: tuple[int, ...], dtype: Any, region: tuple[slice, ...]) -> NDArray[Any]:
    # Dask takes on trust what map_blocks declares, and a copy would cast or broadcast the chunk without a word.
    _require_plain(name, chunk)
    if chunk.shape != shape or not np.can_cast(chunk.dtype, dtype, "equiv"):
        raise ArgumentError(
            f"{name} declares a chunk of {shape} {dtype} but computes one of {chunk.shape} {chunk.dtype}; "
            "correct the chunks or dtype that it was made with"
        )
    piece = np.asarray(chunk[region])
    return piece if piece.shape == shape else piece.copy()  # a view would keep the whole chunk in memory


def _assemble(
    shape: tuple[int, ...], dtype: Any, zero: int, moves: list[list[list[_Move]]], *pieces: NDArray[Any]
) -> NDArray[Any]:
    window = np.full(shape, zero, dtype)
    for piece, moves_by_axis in zip(pieces, moves, strict=True):
        for box in itertools.product(*moves_by_axis):
            values = np.asarray(piece[tuple(slice(move.start, move.stop) for move in box)])
            reversed_axes = tuple(axis for axis, move in enumerate(box) if move.is_reversed)
            window[tuple(move.place for move in box)] = np.flip(values, reversed_axes)
    return window


def _convolve(
    options: dict[str, Any], operand_names: list[str], src: Any, weights: Any, bias: Any, *operands: Any
) -> Any:
    return convprim.conv(src, weights, bias, operands=dict(zip(operand_names, operands, strict=True)), **options)
