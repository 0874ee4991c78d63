"""The element types, and the type that each accumulates in."""

import re
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from convprim_conf.problem.errors import ArgumentError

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
TYPE_TABLE = re.findall(r"ROW\((CP_\w+), (\w+), \d+, (\d+), (\w+)\)", Path(__file__).with_suffix(".h").read_text())
SIGNIFICANT_BITS = {np.dtype(name): int(bits) for _, name, bits, _ in TYPE_TABLE if int(bits)}
_WIDE: dict[DType, DType] = {np.dtype(name): np.dtype(wide) for _, name, _, wide in TYPE_TABLE}
SHORT_NAMES = {
    "float64": "f64 fp64 double",
    "float32": "f32 fp32 single",
    "float16": "f16 fp16 half",
    "bfloat16": "bf16",
    "int8": "s8",
    "int32": "s32",
}
_NUMPYS_OWN = {np.dtype(np.longdouble): ("f16", "float16"), np.dtype(np.uint64): ("u8", "uint8")}


def as_dtype(name: str, value: Any) -> DType:
    """The native-order NumPy dtype for a name, a NumPy type or a PyTorch dtype. NumPy's own codes come first."""
    spelling = value
    if isinstance(value, str) or type(value).__module__ == "torch":
        spelling = str(value).strip().removeprefix("torch.")
        if len(spelling) > 3:  # shorter ones are NumPy's codes, where case matters
            spelling = spelling.lower()
    try:
        dtype: DType | None = None if value is None else np.dtype(spelling)
    except (TypeError, ValueError, SyntaxError, OverflowError):
        known = (full for full, short in SHORT_NAMES.items() if str(spelling).lower() in short.split())
        dtype = next(map(np.dtype, known), None)
    if dtype is None:
        raise ArgumentError(f"{name} is {value!r}, which is no dtype; use one of {names(INPUTS)}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def names(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(dtype.name for dtype in dict.fromkeys(dtypes))


def described(dtype: DType) -> str:
    """For a type that was refused, which a short name may have picked by mistake."""
    if dtype not in _NUMPYS_OWN:
        return str(dtype)
    code, meant = _NUMPYS_OWN[dtype]
    return f'{dtype} (NumPy reads "{code}" as that; for {meant} write "{meant}")'


def holding(given: tuple[DType, ...], among: tuple[DType, ...]) -> tuple[DType, ...]:
    """Those to which a cast of the given types drops no imaginary part and no fraction."""
    return tuple(dtype for dtype in among if _domain(dtype) >= max(map(_domain, given)))


def common(narrow: DType, wider: DType) -> DType:
    """The input type for two arrays, of which the second is complex or has fractions where the first does not."""
    if wider.kind == "c":
        return COMPLEX[narrow == FLOAT64 or wider.itemsize > 8]
    return wider if wider in FLOATS else FLOAT64 if wider.itemsize > 8 else FLOAT32


def cast_advice(given: DType, needed: DType) -> str:
    """For an array whose type is not the descriptor's."""
    if holding((given,), (needed,)):
        return "cast it to that"
    lost = "imaginary part" if given.kind == "c" else "fractions"
    return f"a cast would drop its {lost}, so make the descriptor for {common(needed, given)} arrays"


def _domain(dtype: DType) -> int:
    """0 for integers, 1 for real numbers and 2 for complex ones."""
    if dtype.kind == "c":
        return 2
    return int("float" in dtype.name)  # ml_dtypes' floats have no kind of their own


def wide(dtype: DType) -> DType:
    """The type that sums run in."""
    return _WIDE.get(dtype, dtype)
