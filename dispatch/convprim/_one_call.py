"""The one-call forms, and the bounded cache of primitives behind them."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convprim import _environment
from convprim._arrays import device_ordinal, library_of, signature_of, spec_of
from convprim._descriptor import ConvDesc, ConvTransposeDesc, Descriptor
from convprim._primitive import Primitive
from convprim._streams import stream_handle
from convprim_conf.problem import ArgumentError, BackendError, Pass, Spec, arguments
from convprim_conf.problem.options import WEIGHTS_LAYOUTS, Purpose
from convprim_conf.problem.post_ops import PostOp
from convprim_conf.problem.problem import kernel_axes, kernel_shape
from convprim_cpu.runtime import library
from convprim_cpu.runtime.device import HOST
from convprim_gpu.runtime import device as gpus

_ARRAY_NAMES = ("src", "weights", "bias")
# Looked up once, since a tiny call would notice.
_get_threads, _fingerprint = library.lib.cp_cpu_get_threads, _environment.fingerprint


@dataclass(slots=True)
class _Kept:
    key: object
    primitive: Primitive
    last_used: int


# It has no lock: each step is one operation of the dict, and a race at worst makes a primitive twice.
_cache: dict[object, _Kept] = {}
_clock = itertools.count()
# A CUDA graph reads its primitive's per-channel values and cuFFT plans, and nothing says when a graph dies.
_captured: set[Primitive] = set()


def conv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    operands: Mapping[str, Any] | None = None,
    out: Any = None,
    scatter: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """Convolves in 1D, 2D or 3D, and returns an array of src's kind. It keeps the primitive for later calls.

    Parameters
    ----------
    src, weights, bias : NumPy, CuPy, PyTorch or DLPack array
        Of one type, and by default (batch, inputs, *size), (outputs, inputs / groups, *taps) and (outputs,) or None.
    operands, out, scatter, stream
        The post-ops' arrays, the array to write, the rows to scatter to and the CUDA stream; see `Primitive.execute`.
    **options
        The keywords of `ConvDesc`. The usual ones are stride=1, padding=0 (or "same"), dilation=1, groups=1,
        layout="NCX" ("NXC" for channels last) and flip=False, which is cross-correlation, as in deep learning.

    Examples
    --------
    >>> convprim.conv(np.array([[[1.0, 2, 4, 8]]]), np.array([[[-1.0, 0, 1]]]), padding="same")
    array([[[ 2.,  3.,  6., -4.]]])
    """
    primitive = _primitive(ConvDesc, "forward", (src, weights, bias), options, src, stream)
    return primitive.execute(src, weights, bias, operands=operands, out=out, scatter=scatter, stream=stream)


def conv_transpose(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    operands: Mapping[str, Any] | None = None,
    out: Any = None,
    scatter: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """A transposed convolution in one call.

    Parameters
    ----------
    src, weights, bias, operands, out, scatter, stream, **options
        As in `conv`, but the weights are (inputs, outputs / groups, *taps), and the options are `ConvTransposeDesc`'s.

    Examples
    --------
    >>> convprim.conv_transpose(np.array([[[1.0, 2, 3]]]), np.ones((1, 1, 2)), stride=2)
    array([[[1., 1., 2., 2., 3., 3.]]])
    """
    primitive = _primitive(ConvTransposeDesc, "forward", (src, weights, bias), options, src, stream)
    return primitive.execute(src, weights, bias, operands=operands, out=out, scatter=scatter, stream=stream)


def conv_backward_data(
    grad_dst: Any, *, weights: Any, src_shape: Sequence[int], out: Any = None, stream: Any = None, **options: Any
) -> Any:
    """The gradient of `conv` with respect to src.

    Parameters
    ----------
    grad_dst, src_shape
        The gradient with respect to `conv`'s result, and the shape of its src.
    weights, out, stream, **options
        As in `conv`.

    Examples
    --------
    >>> convprim.conv_backward_data(np.ones((1, 1, 3)), weights=np.ones((1, 1, 2)), src_shape=(1, 1, 4))
    array([[[1., 2., 2., 1.]]])
    """
    filters = spec_of("weights", weights)
    shape = arguments.integers("src_shape", src_shape, 0)
    src = Spec(shape, filters.dtype, device=spec_of("grad_dst", grad_dst).device)
    primitive = _primitive(ConvDesc, "backward_data", (src, filters, None), options, grad_dst, stream)
    return primitive.execute(grad_dst, weights=weights, out=out, stream=stream)


def conv_backward_weights(
    grad_dst: Any,
    *,
    src: Any,
    weights_shape: Sequence[int],
    bias: bool = False,
    out: Any = None,
    stream: Any = None,
    **options: Any,
) -> tuple[Any, Any]:
    """The gradients of `conv` with respect to its weights and bias, as (grad_weights, grad_bias or None).

    Parameters
    ----------
    grad_dst, weights_shape, bias
        The gradient with respect to `conv`'s result, the shape of its weights, and whether to compute grad_bias.
    src, out, stream, **options
        As in `conv`, but `out` is a pair like the result.

    Examples
    --------
    >>> convprim.conv_backward_weights(np.ones((1, 1, 3)), src=np.ones((1, 1, 4)), weights_shape=(1, 1, 2), bias=True)
    (array([[[3., 3.]]]), array([3.]))
    """
    image = spec_of("src", src)
    filters = Spec(arguments.integers("weights_shape", weights_shape, 0), image.dtype, device=image.device)
    offsets = None
    if arguments.boolean("bias", bias) and 3 <= len(filters.shape) <= 5:  # the descriptor refuses other ranks
        layout = arguments.choice("weights_layout", options.get("weights_layout", "OIX"), WEIGHTS_LAYOUTS)
        channels, *_ = kernel_shape(filters.shape, kernel_axes(layout, len(filters.shape) - 2))
        offsets = Spec(channels, image.dtype, device=image.device)
    primitive = _primitive(ConvDesc, "backward_weights", (image, filters, offsets), options, src, stream)
    gradients: tuple[Any, Any] = primitive.execute(grad_dst, src=src, out=out, stream=stream)
    return gradients


def clear_cache() -> None:
    """Drops the primitives that `conv` and its kin keep, and frees idle scratch memory on every device.

    Examples
    --------
    >>> convprim.clear_cache()
    """
    _cache.clear()
    HOST.allocator.clear()
    for gpu in list(gpus.OPEN_DEVICES.values()):
        gpu.allocator.clear()
        gpu.in_flight.release_finished()


def _primitive(
    kind: type[Descriptor], pass_: Pass, arrays: tuple[Any, Any, Any], options: dict[str, Any], lead: Any, stream: Any
) -> Primitive:
    src, weights, bias = arrays
    gpu, threads = gpus.current_name() if gpus.OPEN_DEVICES else None, _get_threads()
    if type(src) is type(weights) is np.ndarray and bias is None:  # the commonest, without three more calls
        key: Any = kind, pass_, threads, gpu, _fingerprint(), src.shape, src.dtype, weights.shape, weights.dtype
    else:
        key = kind, pass_, threads, gpu, _fingerprint(), *map(signature_of, _ARRAY_NAMES, arrays)
    for name, value in options.items():
        key += name, value if type(value) is int else _frozen(value)
    try:
        kept = _cache.get(key)
    except TypeError:  # an option that can't be hashed goes uncached
        key = kept = None
    if kept:
        primitive, kept.last_used = kept.primitive, next(_clock)
        if gpu and ("quant" in options or "algorithm" in options) and _is_capturing(primitive.desc, lead, stream):
            _captured.add(primitive)
        return primitive

    if "scratchpad" in options:
        raise ArgumentError("the one-call forms use pooled scratch; to pass scratchpad=, execute a Primitive")
    of_execute = ("operands", "out", "scatter", "stream") if pass_ == "forward" else ("out", "stream")
    arguments.reject_unknown(options, (*kind._defaults, *of_execute), "this function")
    desc = kind._create(Purpose(pass_), dict(zip(_ARRAY_NAMES, arrays, strict=True)) | options)
    if _is_capturing(desc, lead, stream):
        raise BackendError("a new primitive can't be compiled while a CUDA graph is captured; create it beforehand")
    primitive = Primitive(desc)
    if key is not None:
        _cache[key] = _Kept(key, primitive, next(_clock))
        excess = len(_cache) - _environment.read().cache_capacity
        for oldest in heapq.nsmallest(excess, list(_cache.values()), key=lambda one: one.last_used):
            _cache.pop(oldest.key, None)
    return primitive


def _frozen(value: Any) -> object:
    """With the types, since 1, 1.0 and True are equal but not equally valid."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if kind is tuple or isinstance(value, (tuple, list)):
        return tuple(map(_frozen, value))
    if kind is PostOp:
        return value, str(value.constants)  # -0.0 equals 0.0
    # An array of any library may change, and a tensor would be told by its identity.
    is_array = hasattr(kind, "tolist") and not isinstance(value, np.generic)
    return kind, _frozen(value.tolist()) if is_array else value


def _is_capturing(desc: Descriptor, lead: Any, stream: Any) -> bool:
    device = desc._choice.winner.device
    if device.name == "cpu":
        return False
    ordinal = device_ordinal(device.name)
    handle = library_of("src", lead).current_stream(ordinal) if stream is None else stream_handle(stream)
    return device.is_capturing(handle)
