"""Puts our functions in the place of SciPy's."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from convprim.interop.scipy._arrays import is_lazy

_MODULES = ("ndimage", "signal")
_SPARED = ("convprim.", *(f"scipy.{name}._" for name in _MODULES))  # so each side's functions stay wholly its own
_holders: list[object] = []  # one for each call that has not been undone


def patch_scipy() -> contextlib.AbstractContextManager[object]:
    """Replaces SciPy's linear filters with ours, for the whole process or until the end of a `with` block.

    The names are replaced in every module that has imported them. A function that was stored anywhere else, such as in
    a `functools.partial` or a local variable, stays what it was.

    Examples
    --------
    >>> import convprim.interop, scipy.ndimage
    >>> with convprim.interop.patch_scipy():
    ...     scipy.ndimage.sobel(np.array([0, 1, 3], np.float16))  # which SciPy refuses
    array([1., 3., 2.], dtype=float16)
    """
    _holders.append(undo := contextlib.ExitStack())
    _rebind(substitutes())
    undo.callback(_release, undo)
    return undo


def _release(holder: object) -> None:
    _holders.remove(holder)
    if not _holders:
        _rebind((ours, theirs) for theirs, ours in substitutes())


@functools.cache
def substitutes() -> list[tuple[object, object]]:
    """Each of SciPy's functions, and what stands in for it."""
    modules = [[importlib.import_module(f"{top}.{name}") for top in ("scipy", "convprim.interop")] for name in _MODULES]
    return [(getattr(theirs, name), _eager(getattr(ours, name))) for theirs, ours in modules for name in ours.OWN]


def _eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """SciPy's callers expect a NumPy array, even from a Dask array."""

    @functools.wraps(function)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        if arguments and is_lazy(arguments[0]):
            arguments = (np.asarray(arguments[0]), *arguments[1:])
        elif is_lazy(keywords.get("input")):
            keywords["input"] = np.asarray(keywords["input"])
        return function(*arguments, **keywords)

    stand_in.__module__ = function.__module__.replace("convprim.interop", "scipy")  # where pickle will find it
    return stand_in


def _rebind(pairs: Iterable[tuple[object, object]]) -> None:
    by_identity = {id(old): new for old, new in pairs}
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not module_name.startswith(_SPARED):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            names.update(
                {name: by_identity[id(value)] for name, value in list(names.items()) if id(value) in by_identity}
            )
