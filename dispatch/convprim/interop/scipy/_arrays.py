"""Checks the arrays that scipy.ndimage's functions take. It never imports CuPy."""

import contextlib
import numbers
import sys
from typing import Any

import numpy as np

from convprim import ArgumentError
from convprim.interop.scipy._errors import RuntimeArgumentError, TypeArgumentError, warn

_TYPE_LETTERS = "?bBhHiIlLqQefdFD"
_NO_SWITCH = contextlib.nullcontext()
_TYPES = "bool, an integer type, float16 to float64, complex64 or complex128"


def library_of(array: Any) -> Any:
    if type(array) is np.ndarray:
        return np
    cupy = sys.modules.get("cupy")
    return cupy if isinstance(array, getattr(cupy, "ndarray", ())) else np


def is_plain(array: Any) -> bool:
    return (type(array) is np.ndarray or library_of(array) is not np) and array.dtype.char in _TYPE_LETTERS


def is_lazy(array: Any) -> bool:
    """Whether it is a Dask array of NumPy chunks, whose sizes are known."""
    is_dask = type(array) is not np.ndarray and isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))
    return is_dask and isinstance(array._meta, np.ndarray) and not np.isnan(array.size)


def on_device_of(array: Any) -> Any:
    """CuPy allocates and computes on the current device, wherever its operands are."""
    xp = library_of(array)
    return _NO_SWITCH if xp is np or array.data.device_id == xp.cuda.runtime.getDevice() else array.device


def copy_order(image: Any) -> str:
    """On the host, `conv` reorders an image sooner than NumPy does."""
    return "K" if library_of(image) is np else "C"


def on_host(value: Any) -> Any:
    return value if library_of(value) is np else value.get()


def as_image(value: Any, output: Any) -> Any:
    """A Dask array stays lazy, unless there is an array to write."""
    image = value if is_lazy(value) and names_type(output) else as_array("input", value)
    if image.dtype.char not in _TYPE_LETTERS:
        # An array of objects may hold complex numbers.
        target = {"c": "complex128", "O": "the one that holds its values"}.get(image.dtype.kind, "float32 or float64")
        raise RuntimeArgumentError(f"input is {image.dtype} but must be {_TYPES}; cast it to {target}")
    return image


def as_weights(value: Any, image: Any) -> Any:
    """Those on the host are copied, since a filter is remembered, or waits in a Dask graph."""
    weights = as_array("weights", value)
    if library_of(weights) is np:
        weights = weights.copy()
    else:
        _check_device("weights", weights, image)
        weights = weights if weights.dtype.char in _TYPE_LETTERS else weights.astype(float)
    if weights.dtype.kind == "O" and all(isinstance(one, numbers.Number) for one in weights.flat):
        return weights.astype(complex if any(map(np.iscomplexobj, weights.flat)) else float)
    if weights.dtype.kind not in "biufc" and not np.can_cast(weights.dtype, np.clongdouble):
        raise TypeArgumentError(f"weights must hold numbers, not {weights.dtype}")
    return weights


def names_type(output: Any) -> bool:
    return output is None or isinstance(output, (type, np.dtype, str))


def result_type(output: Any, image: Any, is_complex: bool) -> np.dtype[Any]:
    if output is None:
        dtype: np.dtype[Any] = image.dtype if image.dtype.isnative else image.dtype.newbyteorder("=")
        return np.promote_types(dtype, np.complex64) if is_complex else dtype
    try:
        dtype = np.dtype(output)
    except (TypeError, ValueError):
        raise TypeArgumentError(f"output is {output!r}, which names no dtype") from None
    if is_complex and dtype.kind in "biuf" and not isinstance(output, str):  # SciPy promotes types, but not their names
        dtype = np.promote_types(dtype, np.complex64)
        warn(f"promoting specified output dtype to complex: the result is complex, so output is promoted to {dtype}")
    _check_output_type(dtype, is_complex)
    return dtype


def as_output(output: Any, image: Any, is_complex: bool) -> Any:
    """The array for the result. `output` is that array, or its type, or None."""
    xp = library_of(image)
    if names_type(output):
        return xp.empty(image.shape, result_type(output, image, is_complex))
    array = as_array("output", output)
    # A list or a lazy array gives a new array each time, and the result would never reach it.
    if array is not output and array.size and not np.may_share_memory(array, np.asarray(output)):
        raise RuntimeArgumentError(f"output must be an array, a dtype or None, not this {type(output).__name__}")
    _check_device("output", array, image)
    _check_output_type(array.dtype, is_complex)
    if array.shape != image.shape:
        raise RuntimeArgumentError(f"output has shape {array.shape} but input has {image.shape}")
    if xp is np and not array.flags.writeable:
        raise ArgumentError("output is read-only; pass a writable array")
    if (
        0 in array.strides
        and array.size
        and any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
    ):
        raise ArgumentError(f"output overlaps itself (strides {array.strides}); pass a copy")
    return array


def as_array(name: str, value: Any) -> Any:
    if type(value) is np.ndarray or library_of(value) is not np:
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        warn(f"{name} has masked elements, but the mask is ignored, as in SciPy; pass its .filled(value)")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is no CuPy array, and NumPy can't make an array of it: {error}") from None


def _check_output_type(dtype: np.dtype[Any], is_complex: bool) -> None:
    if dtype.char not in _TYPE_LETTERS:
        raise RuntimeArgumentError(f"output is {dtype} but must be {_TYPES}")
    if is_complex != (dtype.kind == "c"):
        kind = "complex" if is_complex else "real"
        raise RuntimeArgumentError(f"output is {dtype} but the result is {kind}; pass a {kind} output")


def _check_device(name: str, array: Any, image: Any) -> None:
    own, wanted = device_of(array), device_of(image)
    if own != wanted:
        raise ArgumentError(f"{name} is on {own} but input is on {wanted}; move one of them")


def device_of(array: Any) -> str:
    return "cpu" if library_of(array) is np else f"cuda:{array.data.device_id}"
