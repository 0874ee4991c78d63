"""Stores floating-point sums in an array of any type, as SciPy does."""

from typing import Any

import numpy as np

from convprim.interop.scipy._arrays import library_of


def store(sums: Any, output: Any) -> None:
    """Integers are truncated towards zero and wrap around. A bool is a uint8 that is not zero."""
    kind, size = output.dtype.kind, output.dtype.itemsize
    # A float beyond an integer type saturates on GPUs and some CPUs. A wider integer wraps everywhere.
    with np.errstate(invalid="ignore", over="ignore", under="ignore"):
        if kind == "f" or (kind == "i" and size >= 4):
            output[...] = sums
        elif kind == "b":
            output[...] = sums.astype(np.int32).astype(np.uint8)
        elif size < 8:
            output[...] = sums.astype(np.int32 if size < 4 else np.int64)
        else:
            negative = sums.astype(np.int64).astype(np.uint64)
            output[...] = library_of(sums).where(sums < 0, negative, sums.astype(np.uint64))
