"""scipy.ndimage, with our linear filters for NumPy, CuPy and Dask arrays. Only its other functions need SciPy.

The signatures are SciPy's, and so are the numbers. docs/from-scipy.md lists the differences.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from convprim.interop._docstrings import documented
from convprim.interop.scipy import _arguments as arguments
from convprim.interop.scipy import _arrays as arrays
from convprim.interop.scipy import _filter as filtering
from convprim.interop.scipy import _gaussian as gaussian
from convprim.interop.scipy import _lazy as lazy
from convprim.interop.scipy import _plans as plans
from convprim.interop.scipy._pass_through import passing_through
from convprim.interop.scipy._passes import Filter, remembered

OWN = (
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
)
__getattr__ = passing_through("ndimage", OWN)

_MEANINGS = {
    "input": "A NumPy, CuPy or Dask array.",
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
    "size": "The length of the window: an int, or one for each filtered axis.",
    "precision": 'Sums run in float64, as SciPy\'s do. "single" permits quicker float32 sums for a float32 result.',
    "method": '"auto" and "fft" permit an FFT for a large filter. It spreads NaNs and rounding errors.',
    "kwargs": "`truncate` and `radius`, as in `gaussian_filter`.",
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
    precision: str = "double",
    method: str = "direct",
) -> Any:
    """Cross-correlates over `axes`, by default all. Complex weights are conjugated."""
    return _run(input, output, precision, plans.correlation, "window", 0, weights, mode, cval, origin, axes, method)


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
    precision: str = "double",
    method: str = "direct",
) -> Any:
    """Convolves over `axes`, by default all."""
    return _run(input, output, precision, plans.correlation, "window", 1, weights, mode, cval, origin, axes, method)


@_example("ndimage.correlate1d([1, 2, 4, 8], [-1, 0, 1])", "array([1, 3, 6, 4])")
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    precision: str = "double",
    method: str = "direct",
) -> Any:
    """Cross-correlates along one axis. Complex weights are conjugated."""
    return _run(input, output, precision, plans.correlation, "line", 0, weights, mode, cval, origin, axis, method)


@_example("ndimage.convolve1d([1, 2, 4, 8], [1, 0, -1])", "array([1, 3, 6, 4])")
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    precision: str = "double",
    method: str = "direct",
) -> Any:
    """Convolves along one axis."""
    return _run(input, output, precision, plans.correlation, "line", 1, weights, mode, cval, origin, axis, method)


@_example("ndimage.gaussian_filter1d([0.0, 1, 2, 3, 4], 0.5, order=1).round(1)", "array([0.4, 0.9, 0.9, 0.9, 0.4])")
def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    precision: str = "double",
) -> Any:
    """Convolves one axis with a Gaussian."""
    return _run(input, output, precision, gaussian.smoothing_along, axis, sigma, order, mode, cval, truncate, radius)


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
    precision: str = "double",
) -> Any:
    """Convolves each axis in turn with a Gaussian, rounding to the output's type each time. `mode` may go by axis."""
    return _run(input, output, precision, gaussian.smoothing, axes, sigma, order, mode, cval, truncate, radius)


@_example("ndimage.gaussian_laplace([0.0, 0, 1, 0, 0], 1).round(1)", "array([ 0.2,  0. , -0.4,  0. ,  0.2])")
def gaussian_laplace(
    input: Any,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    precision: str = "double",
    **kwargs: Any,
) -> Any:
    """Adds the second Gaussian derivatives along `axes`."""
    return _run(input, output, precision, gaussian.derivatives, 2, sigma, mode, cval, axes, *gaussian.reach(**kwargs))


@_example("ndimage.gaussian_gradient_magnitude([0.0, 0, 1, 0, 0], 1).round(1)", "array([0.1, 0.2, 0. , 0.2, 0.1])")
def gaussian_gradient_magnitude(
    input: Any,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    precision: str = "double",
    **kwargs: Any,
) -> Any:
    """The length of the vector of first Gaussian derivatives along `axes`."""
    return _run(input, output, precision, gaussian.derivatives, 1, sigma, mode, cval, axes, *gaussian.reach(**kwargs))


@_example("ndimage.uniform_filter1d([3, 0, 6, 9], 3)", "array([2, 3, 5, 8])")
def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The mean of a window along one axis."""
    return _run(input, output, "double", plans.mean_along, axis, size, mode, cval, origin)


@_example("ndimage.uniform_filter([[9, 0], [0, 0]]).tolist()", "[[4, 2], [2, 1]]")
def uniform_filter(
    input: Any,
    size: int | Sequence[int] = 3,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Takes the mean along each axis in turn, rounding to the output's type each time. `mode` may go by axis."""
    return _run(input, output, "double", plans.means, axes, size, mode, cval, origin)


@_example("ndimage.sobel([[0, 0], [0, 3]]).tolist()", "[[3, 3], [9, 9]]")
def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    precision: str = "double",
) -> Any:
    """Correlates `axis` with (-1, 0, 1), and then each other axis with (1, 2, 1)."""
    return _run(input, output, precision, plans.edges, 2, axis, mode, cval)


@_example("ndimage.prewitt([[0, 0], [0, 3]]).tolist()", "[[3, 3], [6, 6]]")
def prewitt(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    precision: str = "double",
) -> Any:
    """Correlates `axis` with (-1, 0, 1), and then each other axis with (1, 1, 1)."""
    return _run(input, output, precision, plans.edges, 1, axis, mode, cval)


@_example("ndimage.laplace([0, 0, 1, 0])", "array([ 0,  1, -2,  1])")
def laplace(
    input: Any,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    precision: str = "double",
) -> Any:
    """Adds the correlations of each of `axes` with (1, -2, 1)."""
    return _run(input, output, precision, plans.laplacian, axes, mode, cval)


def _run(input: Any, output: Any, precision: Any, planner: Callable[..., Filter], *settings: Any) -> Any:
    if output is None and arrays.is_plain(input) and type(precision) is str and precision == "double":
        # The commonest call. On a small image, the other steps would take longer than the sums.
        plan = remembered(planner, input, settings)
        if stencils := filtering.stencils_for(input, plan, input.dtype, precision):
            return stencils(input)
    image, precision = arrays.as_image(input, output), arguments.choice("precision", precision, ("double", "single"))
    with arrays.on_device_of(image):
        plan = remembered(planner, image, settings)
        is_complex = plan.is_complex or image.dtype.kind == "c"
        if arrays.is_lazy(image):
            return lazy.filtered(image, plan, arrays.result_type(output, image, is_complex), precision)
        result = arrays.as_output(output, image, is_complex)
        if image.size:
            filtering.apply(image, plan, result, precision)
    return result
