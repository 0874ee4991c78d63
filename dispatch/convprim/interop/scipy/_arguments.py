"""Checks the arguments of scipy.ndimage that are not arrays, and puts them in convprim's terms."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from convprim import ArgumentError
from convprim.interop.scipy._borders import Padding
from convprim.interop.scipy._errors import AxisArgumentError, RuntimeArgumentError, TypeArgumentError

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
        raise TypeArgumentError(
            f"{name} must be an integer, but {value!r} cannot be interpreted as an integer"
        ) from None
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
        raise TypeArgumentError(f"cval is {value!r} but input is {image_dtype}; pass a real cval, or a complex input")
    return number


def mode(value: Any) -> str:
    if not isinstance(value, str) or value not in MODES:
        hint = "; only the separable filters take one for each axis" if _is_sequence(value) else ""
        raise RuntimeArgumentError(f"mode must be one of {', '.join(map(repr, MODES))}, not {value!r}{hint}")
    return MODES[value]


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def axis(value: Any, ndim: int) -> int:
    if not -ndim <= (number := integer("axis", value)) < ndim:
        raise AxisArgumentError(f"axis {number} is out of range for a {ndim}D input")
    return number % ndim


def axes(value: Any, ndim: int) -> tuple[int, ...]:
    if value is None:
        return tuple(range(ndim))
    given = tuple(value) if _is_sequence(value) else (value,)
    resolved = tuple(axis(one, ndim) for one in given)
    if len(set(resolved)) < len(resolved):
        raise ArgumentError(f"axes must be unique, but {given} names an axis twice")
    return resolved


def per_axis(name: str, value: Any, filtered: tuple[int, ...]) -> list[Any]:
    values = list(value) if _is_sequence(value) else [value] * len(filtered)
    if len(values) != len(filtered):
        raise RuntimeArgumentError(
            f"{name} has length {len(values)} but the axes are {filtered}; "
            "a sequence argument must have length equal to input rank, or to that of axes"
        )
    return values


def window(shape: tuple[int, ...], origin: Any, filtered: tuple[int, ...], ndim: int) -> Padding:
    """The padding on each filtered axis, ascending. As in SciPy, the order of `filtered` doesn't transpose weights."""
    if len(shape) != len(filtered):
        raise RuntimeArgumentError(
            f"weights has shape {shape} but needs a dimension for each of the axes {filtered}: "
            f"weights.ndim ({len(shape)}) must match len(axes) ({len(filtered)})"
        )
    if 0 in shape:
        raise RuntimeArgumentError(f"weights has shape {shape}, and so is empty")
    # SciPy pairs origins with `axes` in the order given, unless all axes are named.
    owners = sorted(filtered) if len(filtered) == ndim else filtered
    origins = sorted(zip(owners, per_axis("origin", origin, filtered), strict=True))
    return tuple(reach(count, shift, own) for (own, shift), count in zip(origins, shape, strict=True))


def reach(count: int, origin: Any, axis: int) -> tuple[int, int]:
    """How far a filter of `count` taps reaches before and after its output."""
    shift = integer("origin", origin)
    before, after = count // 2 + shift, (count - 1) // 2 - shift
    if before < 0 or after < 0:
        raise ArgumentError(
            f"origin is {shift} on axis {axis}, where a filter of length {count} "
            f"allows {-(count // 2)} to {(count - 1) // 2}"
        )
    return before, after


def _is_sequence(value: Any) -> bool:
    return value is not None and not isinstance(value, (str, int, float)) and np.iterable(value)


def _number(name: str, value: Any) -> float | complex:
    if type(value) is float:
        return value
    # An array may have units, which only its own conversion checks.
    is_array = getattr(value, "shape", None) == () and getattr(value, "dtype", np.dtype(object)).kind in "biufc"
    if not (is_array or isinstance(value, numbers.Number)):
        raise TypeArgumentError(f"{name} must be a number, not {value!r}")
    try:
        return complex(value) if np.iscomplexobj(value) else float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None
    except TypeError as error:
        raise TypeArgumentError(f"{name} must be a number, not {value!r}: {error}") from None
