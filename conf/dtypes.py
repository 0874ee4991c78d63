"""The element types, and the type that each accumulates in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from convprim.conf.errors import ArgumentError

DType: TypeAlias = np.dtype[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT32: DType = np.dtype(np.int32)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (FLOAT32, FLOAT64, *HALVES)
COMPLEX: tuple[DType, ...] = (np.dtype(np.complex64), np.dtype(np.complex128))
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
BYTES = (INT8, UINT8)
INPUTS = (*FLOATS, *COMPLEX, *BYTES)
SIGNIFICANT_BITS = {FLOAT64: 53, FLOAT32: 24, FLOAT16: 11, BFLOAT16: 8, COMPLEX[0]: 24, COMPLEX[1]: 53}


def as_dtype(name: str, value: Any) -> DType:
    """The native-order NumPy dtype for a name, a NumPy type or a PyTorch dtype."""
    spelling = value
    if isinstance(value, str) or type(value).__module__ == "torch":
        spelling = str(value).strip().removeprefix("torch.")
        if len(spelling) > 3:  # shorter ones are NumPy's codes, where case matters
            spelling = spelling.lower()
    try:
        dtype: DType | None = None if value is None else np.dtype(spelling)
    except (TypeError, ValueError, SyntaxError, OverflowError):
        dtype = None
    if dtype is None:
        raise ArgumentError(f"{name} is {value!r}, which is no dtype; use one of {names(INPUTS)}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def names(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(dtype.name for dtype in dict.fromkeys(dtypes))


def wide(dtype: DType) -> DType:
    """The type that sums run in."""
    return FLOAT32 if dtype in HALVES else INT32 if dtype in BYTES else dtype
