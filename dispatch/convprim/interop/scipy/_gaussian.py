"""A Gaussian filter as one pass along each axis."""

from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from convprim import ArgumentError, UnsupportedError
from convprim.interop.scipy import _arguments as arguments
from convprim.interop.scipy import _filter as filtering
from convprim.interop.scipy._arrays import library_of
from convprim.interop.scipy._borders import Border
from convprim.interop.scipy._casts import store
from convprim.interop.scipy._filter import Pass
from convprim.interop.scipy._truncation import sums_to_truncate

NEGLIGIBLE_SIGMA = 1e-15  # SciPy leaves an axis alone up to here
MAX_RADIUS = 2**30 - 1  # of the longest filter that a descriptor takes


def plan(
    filtered: tuple[int, ...], sigmas: Any, orders: Any, modes: Any, cval: complex, truncate: Any, radii: Any
) -> list[Pass]:
    settings = {"sigma": sigmas, "order": orders, "mode": modes, "radius": radii}
    columns = [arguments.per_axis(name, value, filtered) for name, value in settings.items()]
    passes = []
    for axis, given_sigma, given_order, mode, given_radius in zip(filtered, *columns, strict=True):
        sigma, order = arguments.finite("sigma", given_sigma), arguments.integer("order", given_order, 0)
        border = Border(arguments.mode(mode), cval)
        if sigma > NEGLIGIBLE_SIGMA:
            radius = _radius(given_radius, sigma, truncate)
            # SciPy squares a float32 sigma in float32, which shows in a float64 result.
            variance = given_sigma * given_sigma if isinstance(given_sigma, np.float32) else sigma * sigma
            passes.append(Pass(axis, _weights(variance, order, radius), order % 2 == 1, border))
    return passes


def _radius(radius: Any, sigma: float, truncate: Any) -> int:
    if radius is not None:
        reach: float = arguments.integer("radius", radius, 0)
    elif (reach := arguments.finite("truncate", truncate) * sigma + 0.5) <= -1:
        raise ArgumentError(f"truncate is {truncate}, which gives a negative radius")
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
        weights: NDArray[np.float64] = bell * polynomial.polyval(offsets, factor)
    return weights


def apply(image: Any, passes: list[Pass], output: Any) -> None:
    """Only the last pass writes `output`."""
    if not passes:
        output[...] = image
    xp = library_of(image)
    between = np.uint8 if output.dtype.kind == "b" else output.dtype  # SciPy keeps a bool's whole byte
    for step in passes:
        result = output if step is passes[-1] else xp.empty(image.shape, between)
        if output.dtype.kind in "fc":
            filtering.apply(image, step.window(image.ndim), step.border, result)
        else:
            store(sums_to_truncate(image, step), result)
        image = result
