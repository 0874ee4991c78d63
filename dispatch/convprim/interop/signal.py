"""scipy.signal, with our convolutions and resampling. docs/from-scipy.md says how the results compare.

SciPy itself takes the calls that are small, unusual or wrong, so errors are its own.
"""

import functools
import importlib
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.signal

from convprim.interop._docstrings import documented
from convprim.interop.scipy import _polyphase as polyphase
from convprim.interop.scipy import _products as products
from convprim.interop.scipy._arrays import device_of, library_of, on_device_of, on_host
from convprim.interop.scipy._errors import warn
from convprim.interop.scipy._pass_through import passing_through

OWN = ("convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve", "resample_poly", "upfirdn")
__getattr__ = passing_through("signal", OWN)

_BOUNDARIES = {"fill": "zeros", "wrap": "wrap", "symm": "symmetric"}
_BACKGROUNDS: dict[str, Any] = {"mean": np.mean, "median": np.median, "minimum": np.min, "maximum": np.max}
_MEANINGS = {
    "in1": "The first array.",
    "in2": "The second, with as many dimensions.",
    "mode": 'What is kept of the result: "full", "same" or "valid". In `upfirdn`, how x continues past its ends.',
    "method": '"direct" forbids an FFT and "fft" permits one. "auto" permits one where SciPy would use one.',
    "axes": "The axes to convolve; by default all. The others broadcast.",
    "boundary": 'How in1 continues past its edges: "fill", "wrap" or "symm".',
    "fillvalue": 'The value past the edges, for boundary="fill".',
    "h": "The filter, with one dimension.",
    "x": "The signal.",
    "up": "The factor by which x is upsampled, before the filter.",
    "down": "The factor by which it is downsampled, after the filter.",
    "axis": "The axis of time.",
    "cval": "The value past the ends, where that is constant.",
    "window": "The filter, or the window from which `scipy.signal.firwin` designs it.",
    "padtype": 'How x continues past its ends: as in `upfirdn`, or by its "mean", "median", "minimum" or "maximum".',
}


def _or_scipy(call: str, result: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Where the function gives None, its namesake runs: CuPy's for CuPy arrays, and else SciPy's."""

    def wrap(ours: Callable[..., Any]) -> Callable[..., Any]:
        theirs = getattr(scipy.signal, ours.__name__)
        cupys = functools.cache(lambda: getattr(importlib.import_module("cupyx.scipy.signal"), ours.__name__))

        @functools.wraps(documented(_MEANINGS, "from convprim.interop import signal", call, result)(ours))
        def either(*arguments: Any, **keywords: Any) -> Any:
            if len(arguments) > 1 and products.is_tiny(arguments[0], arguments[1]):
                return theirs(*arguments, **keywords)
            on_gpu = [one for one in (*arguments, *keywords.values()) if library_of(one) is not np]
            if not on_gpu:
                found = ours(*arguments, **keywords)
                return theirs(*arguments, **keywords) if found is None else found
            # Ours may compile, or read a value back, which a graph can't capture.
            with on_device_of(on_gpu[0]):
                is_capturing = library_of(on_gpu[0]).cuda.get_current_stream().is_capturing()
                if not is_capturing and (found := ours(*arguments, **keywords)) is not None:
                    return found
                try:
                    return cupys()(*arguments, **keywords)
                except (NotImplementedError, ValueError):
                    if is_capturing:
                        raise
                # CuPy lacks some of SciPy's options.
                fetched = {name: on_host(value) for name, value in keywords.items()}
                return library_of(on_gpu[0]).asarray(theirs(*map(on_host, arguments), **fetched))

        return either

    return wrap


@_or_scipy("signal.convolve([1, 2, 3], [1, 10])", "array([ 1, 12, 23, 30])")
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Convolves two arrays."""
    return (pair := products.operands(in1, in2)) and _convolve(*pair, mode, method)


@_or_scipy("signal.correlate([1, 2, 3], [1, 10])", "array([10, 21, 32,  3])")
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Cross-correlates two arrays. `in2` is conjugated."""
    if not (pair := products.operands(in1, in2)) or (method == "direct" and pair[0].dtype != pair[1].dtype):
        return None  # SciPy's direct sums take their type from one of the two
    return _convolve(pair[0], _reversed(pair[1]), mode, method)


@_or_scipy("signal.fftconvolve([1, 2, 3], [1, 10]).round()", "array([ 1., 12., 23., 30.])")
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: int | Sequence[int] | None = None) -> Any:
    """Convolves two arrays in floating point, by whichever method is quickest."""
    return (pair := products.operands(in1, in2)) and _convolve_floats(*pair, mode, axes)


@_or_scipy("signal.oaconvolve([1, 2, 3], [1, 10]).round()", "array([ 1., 12., 23., 30.])")
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: int | Sequence[int] | None = None) -> Any:
    """As `fftconvolve`."""
    return (pair := products.operands(in1, in2)) and _convolve_floats(*pair, mode, axes)


@_or_scipy("signal.convolve2d([[1, 2]], [[1], [10]]).tolist()", "[[1, 2], [10, 20]]")
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: complex = 0) -> Any:
    """Convolves two images."""
    return (pair := products.operands(in1, in2)) and _convolve_images(*pair, mode, boundary, fillvalue, False)


@_or_scipy("signal.correlate2d([[1, 2]], [[1], [10]]).tolist()", "[[10, 20], [1, 2]]")
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: complex = 0) -> Any:
    """Cross-correlates two images. `in2` is conjugated."""
    return (pair := products.operands(in1, in2)) and _convolve_images(*pair, mode, boundary, fillvalue, True)


@_or_scipy("signal.upfirdn([1, 1], [1, 2, 3], up=2)", "array([1., 1., 2., 2., 3., 3.])")
def upfirdn(h: Any, x: Any, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: float = 0) -> Any:
    """Puts `up` - 1 zeros after each sample, convolves with `h`, and keeps every `down`th result."""
    h, x = products.as_array(h), products.as_array(x)
    has_quick_peer = library_of(x) is not np and mode == "constant"  # CuPy's is one launch, and takes only this mode
    if has_quick_peer or not _can_resample(h, x, up, down, axis, mode, cval):
        return None
    count = ((x.shape[axis] - 1) * int(up) + len(h) - 1) // int(down) + 1
    resample = polyphase.resampler(len(h), x.shape, int(up), int(down), axis, 0, count, mode)
    return resample and resample(h, x)


@_or_scipy("signal.resample_poly([1.0, 2, 3], 2, 1, window=[0.25, 0.5, 0.25])", "array([1. , 1.5, 2. , 2.5, 3. , 1.5])")
def resample_poly(
    x: Any,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: float | None = None,
) -> Any:
    """Changes a signal's rate by `up` / `down`, through a low-pass filter that delays nothing."""
    x, background = products.as_array(x), _BACKGROUNDS.get(padtype) if isinstance(padtype, str) else None
    mode, is_given = (
        "constant" if background else padtype,
        isinstance(window, list | np.ndarray | library_of(x).ndarray),
    )
    h = products.as_array(window if is_given else [1.0])
    if not _can_resample(h, x, up, down, axis, mode, cval or 0) or (cval is not None and padtype != "constant"):
        return None
    up, down = (int(factor) // math.gcd(up, down) for factor in (up, down))
    length = len(h) if is_given else 20 * max(up, down) + 1
    resample = polyphase.resampler(
        length, x.shape, up, down, axis, (length - 1) // 2, -(-x.shape[axis] * up // down), mode
    )
    if up == down or not resample or not (is_given or isinstance(window, tuple | str)):
        return None
    if not is_given:
        is_plain = all(isinstance(part, str | float | int) for part in window)
        h = (_designed if is_plain else _designed.__wrapped__)(length, max(up, down), window)
        is_cupys_call = library_of(x) is not np and padtype == "constant" and cval is None  # it designs in float64
        h = h.astype(np.finfo(x.dtype).dtype) if x.dtype.kind in "fc" and not is_cupys_call else h
    level = background and background(x, axis=axis, keepdims=True)
    result = resample(h * up, x - level if background else x)
    if background and result is not None:
        result += level
    return result


@functools.lru_cache(maxsize=8)
def _designed(length: int, rate: int, window: Any) -> Any:
    return scipy.signal.firwin(length, 1 / rate, window=window)


@functools.lru_cache(maxsize=64)
def _scipys_method(shape1: tuple[int, ...], shape2: tuple[int, ...], mode: str) -> Any:
    return scipy.signal.choose_conv_method(np.broadcast_to(0.0, shape1), np.broadcast_to(0.0, shape2), mode)


def _reversed(array: Any) -> Any:
    flipped = array[(slice(None, None, -1),) * array.ndim]
    return flipped.conj() if array.dtype.kind == "c" else flipped


def _convolve(a: Any, b: Any, mode: Any, method: Any) -> Any:
    kept = products.window(a, b, mode, tuple(range(a.ndim)))
    if not kept or method not in ("auto", "fft", "direct"):
        return None
    dtype = np.result_type(a.dtype, b.dtype)
    # By default CuPy sums only lines of integers directly, and refuses more dimensions.
    is_direct_in_cupy = method == "direct" or (method == "auto" and a.ndim == 1 and dtype.kind in "iu")
    if products.is_small(a, b, kept, not is_direct_in_cupy) and (
        library_of(a) is np or a.ndim == 1 or method != "auto"
    ):
        return None
    if method == "auto" and products.has_many_taps(a, b):
        method = _scipys_method(a.shape, b.shape, mode)
    result = products.convolved(a, b, kept, dtype, permits_fft=method == "fft")
    if method == "fft" and isinstance(result, np.ndarray) and not np.isfinite(result).all():
        warn("Use of fft convolution may spread a NaN or Inf; method='direct' keeps it local", RuntimeWarning)
    return result


def _convolve_floats(a: Any, b: Any, mode: Any, axes: Any) -> Any:
    try:
        named = np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axes is None else axes, a.ndim)
    except (TypeError, ValueError):
        return None
    # As in SciPy, an axis where either has one element only broadcasts.
    summed = tuple(axis for axis in named if min(a.shape[axis], b.shape[axis]) > 1)
    kept = products.window(a, b, mode, summed)
    if not summed or not kept or products.is_small(a, b, kept, True):
        return None
    dtype = np.result_type(np.float32, *(one.dtype if one.dtype.kind in "fc" else np.float64 for one in (a, b)))
    return products.convolved(a, b, kept, dtype, permits_fft=True)


def _convolve_images(a: Any, b: Any, mode: Any, boundary: Any, fill: Any, correlates: bool) -> Any:
    if library_of(a) is not np and a.size * b.size < products.LEAST_GPU_PRODUCTS:
        return None
    kept, padding_mode = products.window(a, b, mode, (0, 1)), _BOUNDARIES.get(str(boundary))
    dtype = np.result_type(a.dtype, b.dtype)
    if a.ndim != 2 or not kept or not padding_mode or products.is_small(a, b, kept) or dtype == np.float16:
        return None
    if correlates and mode == "valid" and b.size > a.size and dtype.kind == "c":
        return None  # where SciPy gives the conjugate
    if correlates:
        b = _reversed(b)
        kept = (
            [range(k // 2, k // 2 + len(span)) for k, span in zip(b.shape, kept, strict=True)]
            if mode == "same"
            else kept
        )
    if mode == "valid":
        padding_mode = "zeros"
    elif not isinstance(fill, numbers.Real) or (fill and dtype.kind not in "fc"):
        return None
    elif fill and boundary == "fill":
        a = library_of(a).pad(a.astype(dtype), [(k - 1, k - 1) for k in b.shape], constant_values=float(fill))
        kept = [range(span.start + k - 1, span.stop + k - 1) for k, span in zip(b.shape, kept, strict=True)]
    return products.convolved(a, b, kept, dtype, permits_fft=False, padding_mode=padding_mode)


def _can_resample(h: Any, x: Any, up: Any, down: Any, axis: Any, mode: Any, cval: Any) -> bool:
    if not all(isinstance(number, numbers.Integral) for number in (up, down, axis)) or min(up, down) < 1:
        return False
    has_mode = isinstance(mode, str) and mode in polyphase.PADDING_MODES and isinstance(cval, numbers.Real) and not cval
    return (
        has_mode
        and h.ndim == 1
        and -x.ndim <= axis < x.ndim
        and products.holds_numbers(h)
        and products.holds_numbers(x)
        and device_of(h) in ("cpu", device_of(x))
    )
