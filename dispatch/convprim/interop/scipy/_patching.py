"""Puts our functions in the place of SciPy's, and SciPy's in the places that ours leave empty."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

_MODULES = ("ndimage", "signal")
_SPARED = ("convprim.", *(f"scipy.{name}._" for name in _MODULES))  # so each side's functions stay wholly its own
_replaced: list[tuple[object, object]] = []  # SciPy's and ours


def patch_scipy() -> contextlib.AbstractContextManager[object]:
    """Replaces SciPy's linear filters with ours, for the whole process or until the end of a `with` block.

    The names are replaced in every module that has imported them. A function that was stored anywhere else, such as in
    a `functools.partial` or a local variable, stays what it was.

    Examples
    --------
    >>> import convprim.interop, scipy.ndimage
    >>> with convprim.interop.patch_scipy():
    ...     scipy.ndimage.sobel.__module__
    'convprim.interop.ndimage'
    """
    undo = contextlib.ExitStack()
    if not _replaced:
        modules = [
            [importlib.import_module(f"{top}.{name}") for top in ("scipy", "convprim.interop")] for name in _MODULES
        ]
        _replaced.extend((getattr(theirs, name), getattr(ours, name)) for theirs, ours in modules for name in ours.OWN)
        undo.callback(_replaced.clear)
        undo.callback(_rebind, [pair[::-1] for pair in _replaced], _names_of_ours())
    _rebind(_replaced, set())
    return undo


def _places() -> Iterable[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not name.startswith(_SPARED):
            yield name, object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module


def _names_of_ours() -> set[tuple[str, str]]:
    """The names that the program itself has bound to our functions."""
    ours = {id(function) for _, function in _replaced}
    return {(module, name) for module, names in _places() for name, value in list(names.items()) if id(value) in ours}


def _rebind(pairs: Iterable[tuple[object, object]], kept: set[tuple[str, str]]) -> None:
    substitutes = {id(old): new for old, new in pairs}
    for module, names in _places():
        for name, value in list(names.items()):
            if id(value) in substitutes and (module, name) not in kept:
                names[name] = substitutes[id(value)]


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
