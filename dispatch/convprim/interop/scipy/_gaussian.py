"""A Gaussian filter as one pass along each axis."""

from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from convprim import ArgumentError, UnsupportedError
from convprim.interop.scipy import _arguments as arguments
from convprim.interop.scipy._borders import Border
from convprim.interop.scipy._passes import Filter, Pass

NEGLIGIBLE_SIGMA = 1e-15  # SciPy leaves an axis alone up to here
MAX_RADIUS = 2**30 - 1  # of the longest filter that a stencil takes


def smoothing(
    image: Any, axes: Any, sigma: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any
) -> Filter:
    filtered, cval = arguments.axes(axes, image.ndim), arguments.cval(cval, image.dtype)
    return Filter(_passes(filtered, sigma, order, mode, cval, truncate, radius))


def _passes(
    filtered: tuple[int, ...], sigmas: Any, orders: Any, modes: Any, cval: complex, truncate: Any, radii: Any
) -> list[Pass]:
    settings = {"sigma": sigmas, "order": orders, "mode": modes, "radius": radii}
    columns = [arguments.per_axis(name, value, filtered) for name, value in settings.items()]
    passes = []
    for axis, sigma, order, mode, radius in zip(filtered, *columns, strict=True):
        if arguments.finite("sigma", sigma) > NEGLIGIBLE_SIGMA:
            passes.append(_pass(axis, sigma, order, mode, cval, truncate, radius))
    return passes


def smoothing_along(image: Any, axis: Any, sigma: Any, order: Any, mode: Any, cval: Any, *extent: Any) -> Filter:
    axis, cval = arguments.axis(axis, image.ndim), arguments.cval(cval, image.dtype)
    is_negligible = abs(arguments.finite("sigma", sigma)) <= NEGLIGIBLE_SIGMA
    return Filter([] if is_negligible else [_pass(axis, sigma, order, mode, cval, *extent)])


def _pass(axis: int, sigma: Any, order: Any, mode: Any, cval: complex, truncate: Any, radius: Any) -> Pass:
    order = 0 if isinstance(order, float | np.floating) and not order else arguments.integer("order", order, 0)
    radius = _radius(radius, float(sigma), truncate)
    # SciPy squares a narrow sigma in its own type, which shows in a float64 result.
    own = sigma if type(sigma) in (np.float16, np.float32, np.ndarray) else float(sigma)
    weights = _weights(own * own, order, radius)
    return Pass("line", weights, (axis,), ((radius, radius),), Border(arguments.mode(mode), cval))


def derivatives(
    image: Any, order: int, sigma: Any, mode: Any, cval: Any, axes: Any, truncate: Any, radius: Any
) -> Filter:
    """A chain for the derivative along each of `axes`. As in SciPy, a mode goes with a chain, and not with a pass."""
    filtered, every = arguments.axes(axes, image.ndim), tuple(range(image.ndim))
    # SciPy's gradient smooths the other axes too, and its Laplacian doesn't.
    if order == 2 and len(filtered) < image.ndim:
        given = dict(zip(filtered, arguments.per_axis("sigma", sigma, filtered), strict=True))
        sigma = [given.get(axis, 0) for axis in every]
    cval, modes = arguments.cval(cval, image.dtype), arguments.per_axis("mode", mode, filtered)
    chains = [
        _passes(every, sigma, [order * (axis == own) for axis in every], own_mode, cval, truncate, radius)
        for own, own_mode in zip(filtered, modes, strict=True)
    ]
    return Filter(*chains, is_magnitude=order == 1)


def reach(*, truncate: Any = 4.0, radius: Any = None) -> tuple[Any, Any]:
    """From the keywords that SciPy's derivatives pass on."""
    return truncate, radius


def _radius(radius: Any, sigma: float, truncate: Any) -> int:
    if radius is not None:
        reach: float = arguments.integer("radius", radius, 0)
    elif (reach := arguments.finite("truncate", truncate) * sigma + 0.5) <= -1:
        raise ArgumentError(f"truncate is {truncate} and sigma {sigma}, which gives a negative radius")
    if reach > MAX_RADIUS:
        raise UnsupportedError(f"the filter's radius would pass {MAX_RADIUS}; lower sigma, truncate or radius")
    return int(reach)


def _weights(variance: Any, order: int, radius: int) -> NDArray[np.float64]:
    offsets = np.arange(radius, -radius - 1, -1, dtype=np.float64)  # descending, so that correlating convolves
    with np.errstate(under="ignore"):
        bell = np.exp(np.square(offsets) * (-0.5 / variance))
        bell /= bell.sum()
        # Each derivative is a polynomial p times the bell, and the next one's is p' - x p / variance.
        factor: Any = np.ones(1)
        for _ in range(order):
            factor = polynomial.polyadd(
                polynomial.polyder(factor), polynomial.polymulx(factor) * (-1 / float(variance))
            )
        # By a product of matrices over ascending offsets, which rounds as SciPy's does.
        powers = np.vander(offsets[::-1], len(factor), increasing=True)
        weights: NDArray[np.float64] = bell * powers.dot(factor)[::-1]
    return weights
