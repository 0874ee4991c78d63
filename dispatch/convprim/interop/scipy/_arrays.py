"""Checks the arrays that scipy.ndimage's functions take. It never imports CuPy."""

import contextlib
import sys
import warnings
from typing import Any

import numpy as np

from convprim import ArgumentError, UnsupportedError

MAX_DIMENSIONS = 3
_FLOAT_CODES = "fdFD"
_NO_SWITCH = contextlib.nullcontext()
_TYPES = "bool, an integer type, float32, float64, complex64 or complex128"


def library_of(array: Any) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if isinstance(array, getattr(cupy, "ndarray", ())) else np


def on_device_of(array: Any) -> Any:
    """CuPy allocates and computes on the current device, wherever its operands are."""
    xp = library_of(array)
    return _NO_SWITCH if xp is np or array.data.device_id == xp.cuda.runtime.getDevice() else array.device


def as_image(value: Any) -> Any:
    image = _as_array("input", value)
    if not _is_image_type(image.dtype):
        # An array of objects may hold complex numbers.
        target = {"c": "complex128", "O": "the one that holds its values"}.get(image.dtype.kind, "float32 or float64")
        raise ArgumentError(f"input is {image.dtype} but must be {_TYPES}; cast it to {target}")
    if not 1 <= image.ndim <= MAX_DIMENSIONS:
        raise UnsupportedError(f"input has shape {image.shape} but must have 1 to {MAX_DIMENSIONS} dimensions")
    return image


def as_weights(value: Any, image: Any) -> Any:
    weights = _as_array("weights", value)
    if library_of(weights) is not np:
        _check_device("weights", weights, image)
    if not np.can_cast(weights.dtype, np.clongdouble):
        raise ArgumentError(f"weights must hold numbers, not {weights.dtype}")
    return weights


def as_output(output: Any, image: Any, *, is_complex: bool) -> Any:
    """The array for the result. `output` is that array, or its type, or None."""
    xp = library_of(image)
    if output is None:
        dtype = np.promote_types(image.dtype, np.complex64) if is_complex else image.dtype.newbyteorder("=")
        return xp.empty(image.shape, dtype)
    if isinstance(output, type | np.dtype | str):
        return xp.empty(image.shape, _requested_type(output, is_complex))
    if not isinstance(output, library_of(output).ndarray):
        raise ArgumentError(f"output must be an array, a dtype or None, not a {type(output).__name__}")
    array = _as_array("output", output)
    _check_device("output", array, image)
    _check_output_type(array.dtype, is_complex)
    if array.shape != image.shape:
        raise ArgumentError(f"output has shape {array.shape} but input has {image.shape}")
    if xp is np and not array.flags.writeable:
        raise ArgumentError("output is read-only; pass a writable array")
    if array.size and any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)):
        raise ArgumentError(f"output overlaps itself (strides {array.strides}); pass a copy")
    return array


def _as_array(name: str, value: Any) -> Any:
    if type(value) is np.ndarray or library_of(value) is not np:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(f"{name} is a masked array, and the mask would be ignored; pass its .filled(value)")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is no CuPy array, and NumPy can't make an array of it: {error}") from None


def _requested_type(output: Any, is_complex: bool) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(output)
    except (TypeError, ValueError):
        raise ArgumentError(f"output is {output!r}, which names no dtype") from None
    if is_complex and dtype.kind in "biuf" and not isinstance(output, str):  # SciPy promotes types, but not their names
        dtype = np.promote_types(dtype, np.complex64)
        warnings.warn(f"the result is complex, so output is promoted to {dtype}", stacklevel=_callers_level())
    _check_output_type(dtype, is_complex)
    return dtype


def _is_image_type(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype.char in _FLOAT_CODES


def _check_output_type(dtype: np.dtype[Any], is_complex: bool) -> None:
    if not _is_image_type(dtype):
        raise ArgumentError(f"output is {dtype} but must be {_TYPES}")
    if is_complex != (dtype.kind == "c"):
        kind = "complex" if is_complex else "real"
        raise ArgumentError(f"output is {dtype} but the result is {kind}; pass a {kind} output")


def _check_device(name: str, array: Any, image: Any) -> None:
    own, wanted = _device_of(array), _device_of(image)
    if own != wanted:
        raise ArgumentError(f"{name} is on {own} but input is on {wanted}; move one of them")


def _device_of(array: Any) -> str:
    return "cpu" if isinstance(array, np.ndarray) else f"cuda:{array.data.device_id}"


def _callers_level() -> int:
    """The stacklevel of the first frame outside the adapters, for a warning from the function that asks."""
    level = 1
    while sys._getframe(level).f_globals.get("__name__", "").startswith("convprim.interop."):
        level += 1
    return level
