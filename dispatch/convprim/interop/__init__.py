"""Adapters for other libraries' interfaces. Each loads, with its library, on first use."""

import importlib
from types import ModuleType

from convprim.interop.scipy._patching import patch_scipy

__all__ = ["patch_scipy"]
_ADAPTERS = ("dask", "ndimage", "signal", "torch")


def __getattr__(name: str) -> ModuleType:
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
