"""Which backends and implementations the arguments and the variables permit."""

import functools
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from convprim._environment import BACKENDS, Settings
from convprim._registry import IMPLEMENTATIONS
from convprim_conf.planning import Implementation
from convprim_conf.problem import ArgumentError, arguments

# Those of one entry of `impl` are equally welcome; the entries are in order of preference.
Preferences = list[list[Implementation]]


@dataclass(frozen=True)
class Request:
    backend: str
    preferences: Preferences

    @property
    def permits_copies(self) -> bool:
        return self.backend != "auto"


def parse_backend(value: object) -> str | None:
    return None if value is None else arguments.choice("backend", value, BACKENDS)


def parse_impl(value: Any) -> str | None:
    if arguments.is_sequence(value) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    if value is not None and not isinstance(value, str):
        raise ArgumentError(f'impl must be a string like "cpu:direct,cpu:gemm", not {value!r}')
    return (value and value.strip().lower()) or None


@functools.lru_cache(maxsize=32)
def _preferences(name: str, impl: str) -> Preferences:
    preferences = []
    for pattern in filter(None, (entry.strip() for entry in impl.lower().split(","))):
        found = {
            one.name: one
            for one in IMPLEMENTATIONS
            if (pattern == one.name if one.only_by_name else fnmatchcase(one.name, pattern))
        }
        preferences.append([one for one in found.values() if one.yields_to not in found])
    if not preferences or not all(preferences):
        known = ", ".join(one.name for one in IMPLEMENTATIONS)
        raise ArgumentError(f"{name} is {impl!r}, but each entry must be, or be a pattern for, one of {known}")
    return preferences


def resolve(backend: str | None, impl: str | None, settings: Settings, src_device: str) -> Request:
    """Settles the arguments against the variables."""
    from_variable = _preferences("CONVPRIM_IMPL", settings.impl) if settings.impl else None
    preferences = _preferences("impl", impl) if impl else from_variable
    chosen = backend or settings.backend
    if preferences is None:
        return Request(chosen or "auto", _preferences("impl", "*"))

    listed = {one.backend for entry in preferences for one in entry}
    if chosen is not None and not listed & set(backends_for(chosen, src_device)):
        if backend and not impl:
            return Request(backend, _preferences("impl", "*"))
        if impl and not backend:
            chosen = None
        else:
            names = ("backend", "impl") if impl else ("CONVPRIM_BACKEND", "CONVPRIM_IMPL")
            where = f" (the arrays are on {src_device})" if chosen == "auto" else ""
            raise ArgumentError(
                f"{names[0]}={chosen!r}{where} conflicts with {names[1]}={impl or settings.impl!r}; drop one of them"
            )
    return Request(chosen or (listed.pop() if len(listed) == 1 else "auto"), preferences)


def backends_for(backend: str, src_device: str) -> tuple[str, ...]:
    return {"auto": (src_device.partition(":")[0],), "fastest": ("cpu", "cuda")}.get(backend, (backend,))
