"""A Gaussian filter as one pass along each axis."""

from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from convprim import ArgumentError, UnsupportedError
from convprim.interop import _ndimage_arguments as arguments
from convprim.interop import _ndimage_filter as filtering
from convprim.interop._ndimage_arrays import library_of
from convprim.interop._ndimage_borders import Border, extended
from convprim.interop._ndimage_casts import store

NEGLIGIBLE_SIGMA = 1e-15  # SciPy leaves an axis alone up to here
MAX_RADIUS = 2**30 - 1  # of the longest filter that a descriptor takes
CACHED_VALUES = 2**15  # a block of float64 that stays in L2, with its temporaries


class Pass(NamedTuple):
    axis: int
    weights: NDArray[np.float64]  # to correlate with
    is_odd: bool  # the weights change sign about their centre
    border: Border

    def window(self, ndim: int) -> filtering.Window:
        taps = tuple(len(self.weights) if axis == self.axis else 1 for axis in range(ndim))
        return filtering.Window(self.weights.reshape(taps), tuple((count // 2,) * 2 for count in taps), flip=False)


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
            store(_sums_to_truncate(image, step), result)
        image = result


def _sums_to_truncate(image: Any, step: Pass) -> Any:
    """Sums that truncate to SciPy's integers.

    Where the image is flat, a sum is an integer but for rounding, so the order of its additions decides between n and
    n - 1. That difference would grow with each pass. So lines that hold such a sum are added again in SciPy's order.
    """
    xp = library_of(image)
    sums = xp.empty(image.shape, np.float64)
    filtering.apply(image, step.window(image.ndim), step.border, sums)
    with np.errstate(all="ignore"):
        cval = abs(step.border.value) if step.border.mode == "constant" else 0
        largest = max(-float(image.min()), float(image.max()), cval)
        rounding = 2 * len(step.weights) * np.finfo(np.float64).eps * np.abs(step.weights).sum() * largest
        is_near = _is_near_a_step(sums, rounding)
        # The extra axis makes a 1D image a set of one line.
        lines, line_sums, near = (xp.moveaxis(array[None], step.axis + 1, -1) for array in (image, sums, is_near))
        doubtful = xp.nonzero(near.any(axis=-1))
        for block in _blocks(len(doubtful[0]), lines.shape[-1], xp):
            chosen = tuple(index[block] for index in doubtful)
            line_sums[chosen] = _sum_in_pairs(lines[chosen], step)
    return sums


def _blocks(count: int, values_each: int, xp: Any) -> list[slice]:
    """Pieces that stay in the CPU's cache. A GPU takes everything at once."""
    size = max(1, CACHED_VALUES // values_each if xp is np else count)
    return [slice(start, start + size) for start in range(0, count, size)]


def _is_near_a_step(sums: Any, rounding: float) -> Any:
    """Truncation steps at every integer but zero. If `rounding` is NaN, all sums are near."""
    xp, flat = library_of(sums), sums.ravel()
    is_far = xp.empty(sums.size, bool)
    for block in _blocks(sums.size, 1, xp):
        sizes = xp.abs(flat[block])
        is_far[block] = xp.abs(xp.maximum(xp.rint(sizes), 1) - sizes) > rounding
    return ~is_far.reshape(sums.shape)


def _sum_in_pairs(lines: Any, step: Pass) -> Any:
    """The centre first, then the taps in mirrored pairs from the outside in."""
    xp, radius, length = library_of(lines), len(step.weights) // 2, lines.shape[1]
    padded = extended(lines, ((0, 0), (radius, radius)), step.border, np.float64)
    combine, weights = xp.subtract if step.is_odd else xp.add, step.weights.tolist()
    total = padded[:, radius : radius + length] * weights[radius]
    pair = xp.empty_like(total)
    for tap in range(radius):
        opposite = 2 * radius - tap
        combine(padded[:, tap : tap + length], padded[:, opposite : opposite + length], out=pair)
        pair *= weights[tap]
        total += pair
    return total
