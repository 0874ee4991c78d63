"""Turns the arguments of the filters that have no Gaussian into passes."""

from typing import Any, Literal

import numpy as np

from convprim.interop.scipy import _arguments as arguments
from convprim.interop.scipy import _arrays as arrays
from convprim.interop.scipy._borders import Border
from convprim.interop.scipy._errors import RuntimeArgumentError
from convprim.interop.scipy._passes import Filter, Pass


def correlation(
    image: Any,
    kind: Literal["window", "line"],
    flip: int,
    weights: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    method: Any,
) -> Filter:
    weights = arrays.as_weights(weights, image)
    filtered = (arguments.axis(axes, image.ndim),) if kind == "line" else arguments.axes(axes, image.ndim)
    border, padding = _border(mode, cval, image), arguments.window(weights.shape, origin, filtered, image.ndim)
    is_complex = weights.dtype.kind == "c"
    if flip:
        padding = tuple((after, before) for before, after in padding)
    elif is_complex:
        weights = weights.conj()
    permits_fft = arguments.choice("method", method, ("direct", "fft", "auto")) != "direct"
    step = Pass(kind, weights, tuple(sorted(filtered)), padding, border, bool(flip), permits_fft)
    return Filter([step], is_complex=is_complex)


def mean_along(image: Any, axis: Any, size: Any, mode: Any, cval: Any, origin: Any) -> Filter:
    if (count := arguments.integer("size", size)) < 1:
        raise RuntimeArgumentError(f"size must be at least 1, not {count}")
    return Filter([_mean(arguments.axis(axis, image.ndim), count, origin, _border(mode, cval, image))])


def means(image: Any, axes: Any, size: Any, mode: Any, cval: Any, origin: Any) -> Filter:
    filtered = arguments.axes(axes, image.ndim)
    sizes, origins = arguments.per_axis("size", size, filtered), arguments.per_axis("origin", origin, filtered)
    settings = zip(filtered, sizes, origins, _borders(mode, cval, image, filtered), strict=True)
    # SciPy takes a float for a size, and truncates it.
    return Filter([_mean(axis, int(n), *others) for axis, n, *others in settings if arguments.finite("size", n) > 1])


def edges(image: Any, centre: int, axis: Any, mode: Any, cval: Any) -> Filter:
    """The slope along `axis`, smoothed along the others by (1, `centre`, 1)."""
    axis, borders = arguments.axis(axis, image.ndim), _borders(mode, cval, image, tuple(range(image.ndim)))
    smoothing = [_three_taps((1, centre, 1), other, border) for other, border in enumerate(borders) if other != axis]
    return Filter([_three_taps((-1, 0, 1), axis, borders[axis]), *smoothing])


def laplacian(image: Any, axes: Any, mode: Any, cval: Any) -> Filter:
    filtered = arguments.axes(axes, image.ndim)
    borders = zip(filtered, _borders(mode, cval, image, filtered), strict=True)
    return Filter(*([_three_taps((1, -2, 1), axis, border)] for axis, border in borders))


def _border(mode: Any, cval: Any, image: Any) -> Border:
    return Border(arguments.mode(mode), arguments.cval(cval, image.dtype))


def _borders(modes: Any, cval: Any, image: Any, filtered: tuple[int, ...]) -> list[Border]:
    return [_border(mode, cval, image) for mode in arguments.per_axis("mode", modes, filtered)]


def _mean(axis: int, size: int, origin: Any, border: Border) -> Pass:
    return Pass("mean", None, (axis,), (arguments.reach(size, origin, axis),), border)


def _three_taps(weights: tuple[int, int, int], axis: int, border: Border) -> Pass:
    return Pass("line", np.array(weights, float), (axis,), ((1, 1),), border)
