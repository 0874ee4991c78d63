"""The linear filters of scipy.ndimage, for NumPy and CuPy arrays of 1 to 3 dimensions. SciPy is not needed.

The signatures are SciPy's. docs/from-scipy.md lists where the results differ, as they do around a NaN.
"""

import functools
from collections.abc import Sequence
from typing import Any

from convprim.interop._docstrings import documented
from convprim.interop.scipy import _arguments as arguments
from convprim.interop.scipy import _arrays as arrays
from convprim.interop.scipy import _filter as filtering
from convprim.interop.scipy import _gaussian as gaussian
from convprim.interop.scipy._borders import Border, Padding

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter"]

_PLAIN_TYPES = {str, float, int, type(None)}
_MEANINGS = {
    "input": "A NumPy or CuPy array of 1 to 3 dimensions.",
    "weights": "The filter: an array with one dimension for each filtered axis.",
    "axis": "The axis to filter.",
    "axes": "The axes to filter; by default all.",
    "output": "The array to write, or the type of a new one; by default input's, or complex if the weights are.",
    "mode": 'How input continues past its edges: "reflect", "mirror", "nearest", "wrap" or "constant".',
    "cval": 'The value past the edges, for mode="constant".',
    "origin": "How far the filter is shifted from the centre: an int, or one for each filtered axis.",
    "sigma": "The standard deviation: a number, or one for each filtered axis.",
    "order": "Which derivative of the Gaussian, where 0 is itself: an int, or one for each filtered axis.",
    "truncate": "How many sigmas the filter reaches each way.",
    "radius": "How many elements it reaches each way, in place of `truncate`: an int, or one for each filtered axis.",
}
_example = functools.partial(documented, _MEANINGS, "from convprim.interop import ndimage")


@_example("ndimage.correlate([[1, 2], [4, 8]], [[1, 10]]).tolist()", "[[11, 21], [44, 84]]")
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Cross-correlates over `axes`, by default all. Complex weights are conjugated."""
    return _filter(input, weights, output, mode, cval, origin, axes, flip=False)


@_example("ndimage.convolve([[1, 2], [4, 8]], [[1, 10]]).tolist()", "[[12, 22], [48, 88]]")
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Convolves over `axes`, by default all."""
    return _filter(input, weights, output, mode, cval, origin, axes, flip=True)


@_example("ndimage.correlate1d([1, 2, 4, 8], [-1, 0, 1])", "array([1, 3, 6, 4])")
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """Cross-correlates along one axis. Complex weights are conjugated."""
    return _filter(input, weights, output, mode, cval, origin, arguments.integer("axis", axis), flip=False)


@_example("ndimage.convolve1d([1, 2, 4, 8], [1, 0, -1])", "array([1, 3, 6, 4])")
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """Convolves along one axis."""
    return _filter(input, weights, output, mode, cval, origin, arguments.integer("axis", axis), flip=True)


@_example("ndimage.gaussian_filter([0.0, 0, 1, 0, 0], sigma=1).round(2)", "array([0.06, 0.24, 0.4 , 0.24, 0.06])")
def gaussian_filter(
    input: Any,
    sigma: float | Sequence[float],
    order: int | Sequence[int] = 0,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Convolves each axis in turn with a Gaussian, rounding to the output's type each time. `mode` may go by axis."""
    image = arrays.as_image(input)
    filtered = arguments.axes(axes, image.ndim)
    passes = gaussian.plan(filtered, sigma, order, mode, arguments.cval(cval, image.dtype), truncate, radius)
    with arrays.on_device_of(image):
        result = arrays.as_output(output, image, is_complex=image.dtype.kind == "c")
        if image.size:
            gaussian.apply(image, passes, result)
    return result


def _filter(input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, *, flip: bool) -> Any:
    image = arrays.as_image(input)
    weights = arrays.as_weights(weights, image)
    is_plain = _PLAIN_TYPES.issuperset((type(mode), type(cval), type(origin), type(axes)))
    taps, padding, border = (_remembered_window if is_plain else _window)(
        image.ndim, image.dtype, weights.shape, mode, cval, origin, axes, flip
    )
    with arrays.on_device_of(image):
        if weights.shape != taps:
            weights = weights.reshape(taps)
        result = arrays.as_output(output, image, is_complex="c" in (image.dtype.kind, weights.dtype.kind))
        if weights.dtype.kind == "c" and not flip:
            weights = weights.conj()
        if image.size:
            filtering.apply(image, filtering.Window(weights, padding, flip), border, result)
    return result


def _window(
    ndim: int, dtype: Any, weights_shape: tuple[int, ...], mode: Any, cval: Any, origin: Any, axes: Any, flip: bool
) -> tuple[tuple[int, ...], Padding, Border]:
    filtered = arguments.axes(axes, ndim)
    border = Border(arguments.mode(mode), arguments.cval(cval, dtype))
    taps = arguments.taps(weights_shape, filtered, ndim)
    return taps, arguments.padding(origin, filtered, taps, flip), border


# On a GPU, these checks would take longer than filtering a small volume.
_remembered_window = functools.lru_cache(maxsize=64, typed=True)(_window)
