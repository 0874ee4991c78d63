"""Puts SciPy's functions in the places that ours leave empty."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any


def passing_through(module: str, own: Iterable[str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, which finds every other name in its namesake of SciPy."""

    def find(name: str) -> Any:
        missing = f"module 'convprim.interop.{module}' has no attribute {name!r}"
        if name.startswith("_") and name != "__all__":
            raise AttributeError(missing)
        try:
            theirs = importlib.import_module(f"scipy.{module}")
        except ImportError as error:
            if name == "__all__":
                return list(own)
            raise AttributeError(f"{missing} of its own, and SciPy can't be imported: {error}") from None
        return getattr(theirs, name)

    return find
