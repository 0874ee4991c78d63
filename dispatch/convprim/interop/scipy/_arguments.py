"""Checks the arguments of scipy.ndimage that are not arrays, and puts them in convprim's terms."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from convprim import ArgumentError
from convprim.interop.scipy._borders import Padding

# SciPy's names, and np.pad's.
MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
    "grid-mirror": "symmetric",
    "grid-wrap": "wrap",
    "grid-constant": "constant",
}


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {number}")
    return number


def finite(name: str, value: Any) -> float:
    number = _number(name, value)
    if isinstance(number, complex) or not math.isfinite(number):
        raise ArgumentError(f"{name} must be a finite real number, not {value!r}")
    return number


def cval(value: Any, image_dtype: np.dtype[Any]) -> complex:
    number = _number("cval", value)
    if isinstance(number, complex) and image_dtype.kind != "c":
        raise ArgumentError(f"cval is {value!r} but input is {image_dtype}; pass a real cval, or a complex input")
    return number


def mode(value: Any) -> str:
    if not isinstance(value, str) or value not in MODES:
        hint = "; only gaussian_filter takes a sequence, of one for each axis" if _is_sequence(value) else ""
        raise ArgumentError(f"mode must be one of {', '.join(map(repr, MODES))}, not {value!r}{hint}")
    return MODES[value]


def axes(value: Any, ndim: int) -> tuple[int, ...]:
    if value is None:
        return tuple(range(ndim))
    given = [integer("each of axes", axis) for axis in (value if _is_sequence(value) else [value])]
    for axis in given:
        if not -ndim <= axis < ndim:
            raise ArgumentError(f"axis {axis} is out of range for a {ndim}D input")
    resolved = tuple(axis % ndim for axis in given)
    if len(set(resolved)) < len(resolved):
        raise ArgumentError(f"axes is {tuple(given)}, which names an axis twice")
    return resolved


def per_axis(name: str, value: Any, filtered: tuple[int, ...]) -> list[Any]:
    values = list(value) if _is_sequence(value) else [value] * len(filtered)
    if len(values) != len(filtered):
        raise ArgumentError(f"{name} has length {len(values)} but the axes are {filtered}; pass one value, or one each")
    return values


def taps(weights_shape: tuple[int, ...], filtered: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """On each axis of the image. As in SciPy, the order of `filtered` doesn't transpose the weights."""
    if len(weights_shape) != len(filtered):
        raise ArgumentError(f"weights has shape {weights_shape} but needs a dimension for each of the axes {filtered}")
    if 0 in weights_shape:
        raise ArgumentError(f"weights has shape {weights_shape}, and so is empty")
    counts = iter(weights_shape)
    return tuple(next(counts) if axis in filtered else 1 for axis in range(ndim))


def padding(origin: Any, filtered: tuple[int, ...], taps: tuple[int, ...], flip: bool) -> Padding:
    """How far the window reaches before and after its output, on every axis of the image."""
    # SciPy pairs origins with `axes` in the order given, unless all axes are named.
    owners = sorted(filtered) if len(filtered) == len(taps) else filtered
    origins = dict(zip(owners, per_axis("origin", origin, filtered), strict=True))
    reaches = []
    for axis, count in enumerate(taps):
        shift = integer("origin", origins.get(axis, 0))
        before, after = count // 2 + shift, (count - 1) // 2 - shift
        if before < 0 or after < 0:
            raise ArgumentError(
                f"origin is {shift} on axis {axis}, where a filter of length {count} "
                f"allows {-(count // 2)} to {(count - 1) // 2}"
            )
        reaches.append((after, before) if flip else (before, after))
    return tuple(reaches)


def _is_sequence(value: Any) -> bool:
    return not isinstance(value, str | int | float) and np.iterable(value)


def _number(name: str, value: Any) -> float | complex:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Complex):
        raise ArgumentError(f"{name} must be a number, not {value!r}")
    try:
        return float(number) if isinstance(number, numbers.Real) else complex(number)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None
