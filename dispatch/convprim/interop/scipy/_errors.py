"""ArgumentErrors that are also what SciPy raises for the same mistake."""

import sys
import warnings

import numpy as np

from convprim import ArgumentError


class RuntimeArgumentError(ArgumentError, RuntimeError):
    pass


class TypeArgumentError(ArgumentError, TypeError):
    pass


class AxisArgumentError(ArgumentError, np.exceptions.AxisError):
    pass


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """At the first frame outside the adapters."""
    level = 1
    while sys._getframe(level - 1).f_globals.get("__name__", "").startswith("convprim.interop."):
        level += 1
    warnings.warn(message, category, stacklevel=level)
