"""Convolution of Dask arrays. Each block of dst is the unpadded convolution of one window of the padded src."""

import copy
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

import convprim
from convprim import ArgumentError, ConvDesc, Spec, UnsupportedError
from convprim.interop.dask._axes import Axis, follow_chunks
from convprim.interop.dask._windows import Windows, require_plain

__all__ = ["conv"]

# This takes a volume of any size without planning for it, so it can validate the whole problem.
_UNPLANNED: dict[str, Any] = {"backend": "cpu", "impl": "cpu:reference", "scratchpad_limit": 2**62}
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
    """`convprim.conv` from a Dask array to a lazy one, chunked as src over the stride but with all channels together.

    Parameters
    ----------
    src, weights, bias, operands, **options
        As in `convprim.conv`. src is a Dask array of any chunking; the other arrays are NumPy's or Dask's.
    out, stream : None
        Anything else raises, as scattering does, since the result is lazy.

    Examples
    --------
    >>> import dask.array as da, convprim.interop.dask
    >>> convprim.interop.dask.conv(da.ones((1, 1, 6), chunks=3), np.ones((1, 1, 3)), padding="same").compute()
    array([[[2., 3., 3., 3., 3., 2.]]])
    """
    if out is not None:
        raise UnsupportedError("out can't be written, since the result is lazy; use its .store() or .to_zarr()")
    if stream is not None:
        raise UnsupportedError("stream belongs to this process, but the blocks may run in others; drop it")
    if options.get("scatter_rows") is not None or "scatter" in options:
        raise UnsupportedError("scattered rows can't be written, since the result is lazy; scatter the computed result")
    if not isinstance(src, da.Array):
        raise ArgumentError(f"src must be a Dask array, not a {type(src).__name__}; use dask.array.from_array")
    if not isinstance(operands, Mapping | None):
        raise ArgumentError(f"operands must be a dict from name to array, not a {type(operands).__name__}")

    if (
        src.dtype.kind in "biu"
        and (wide := _spec("weights", weights).dtype).kind == "f"
        and np.can_cast(src.dtype, wide)
    ):
        src = src.astype(wide)  # a chunk at a time; float64 rounds integers beyond 2**53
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
    arguments: list[Any] = [Windows("src", src, src_axes, zero), _whole("weights", weights)]
    arguments += [None if bias is None else _whole("bias", bias), *(operands | operand_windows).values()]
    chunks = tuple(axis.sizes for axis in dst_axes)
    return _lazy_result(arguments, list(operands), options, chunks, whole.dst.dtype)


def _spec(name: str, array: Any) -> Spec:
    if not isinstance(array, da.Array | np.ndarray):
        raise ArgumentError(f"{name} must be a NumPy or Dask array, not a {type(array).__name__}")
    require_plain(name, da.utils.meta_from_array(array))
    if np.isnan(array.shape).any():
        raise ArgumentError(f"{name} has chunks of unknown size; call its .compute_chunk_sizes() first")
    return Spec(array.shape, array.dtype)


def _choice(options: Mapping[str, Any], name: str, default: str) -> str:
    """A keyword that the descriptor has accepted, in any letter case."""
    return str(options.get(name, default)).strip().lower()


def _tile(
    desc: ConvDesc, src_chunks: Sequence[Sequence[int]], options: Mapping[str, Any]
) -> tuple[list[Axis], list[Axis], list[int]]:
    """The axes of src, the axes of dst, and the shape of an empty batch of windows for one pixel."""
    src_axes = [Axis.split([size]) for size in desc.src.shape]
    dst_axes = [Axis.split([size]) for size in desc.dst.shape]
    src_axes[0] = dst_axes[0] = Axis.split(list(itertools.accumulate(src_chunks[0])))
    least_window = [0, *desc.src.shape[1:]]

    rank = len(desc.padding)
    first_axis = 1 if _choice(options, "layout", "ncx") == "nxc" else 2
    taps = desc.weights.shape[_choice(options, "weights_layout", "oix").index("x") :]
    strides, dilations = (np.broadcast_to(options.get(name, 1), rank) for name in ("stride", "dilation"))
    for index, (before, after) in enumerate(desc.padding):
        axis, stride = first_axis + index, int(strides[index])
        least_window[axis] = extent = (taps[index] - 1) * int(dilations[index]) + 1
        dst_axes[axis] = follow_chunks(src_chunks[axis], stride, desc.dst.shape[axis])
        lead = max(before, 0)
        src_axes[axis] = Axis(
            [range(span[0] * stride - lead, span[-1] * stride - lead + extent) for span in dst_axes[axis].spans],
            range(max(-before, 0), desc.src.shape[axis] + min(after, 0)),
            _choice(options, "padding_mode", "zeros"),
        )
    return src_axes, dst_axes, least_window


def _whole(name: str, array: Any) -> Windows:
    return Windows(name, array, [Axis.split([size]) for size in array.shape])


def _operand_windows(name: str, array: Any, dst_axes: Sequence[Axis], channels: int) -> Windows:
    """The shape tells which kind of operand it is; `_rehearse` checks that the post-op wants that kind."""
    channel_axis = Axis.split([channels])
    kinds: list[Sequence[Axis]] = [dst_axes, [dst_axes[0], channel_axis], [channel_axis], []]
    by_shape = {tuple(len(axis.kept) for axis in axes): axes for axes in kinds}
    if (shape := _spec(name, array).shape) not in by_shape:
        forms = zip(by_shape, ("element", "sample_channel", "channel", "tensor"), strict=True)
        wanted = ", ".join(f'{form} for per="{per}"' for form, per in forms)
        raise ArgumentError(f"{name} has shape {shape} but must have {wanted}")
    return Windows(name, array, by_shape[shape])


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
    token = tokenize([one.array if isinstance(one, Windows) else one for one in arguments], operand_names, options)
    name, block_options = f"conv-{token}", options | _UNPADDED
    graph: dict[Any, Any] = {}
    for block in np.ndindex(*map(len, chunks)):
        windows = [
            one.task(block, graph, f"cut-{position}-{token}") if isinstance(one, Windows) else one
            for position, one in enumerate(arguments)
        ]
        graph[name, *block] = Task((name, *block), _convolve, block_options, operand_names, *windows)
    inputs = [one.array for one in arguments if isinstance(one, Windows)]
    layers = HighLevelGraph.from_collections(name, graph, dependencies=inputs)
    return da.Array(layers, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _convolve(
    options: dict[str, Any], operand_names: list[str], src: Any, weights: Any, bias: Any, *operands: Any
) -> Any:
    return convprim.conv(src, weights, bias, operands=dict(zip(operand_names, operands, strict=True)), **options)
