"""The CONVPRIM_ variables."""

import functools
import os
import re
import sys
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from convprim_conf.planning import ISAS
from convprim_conf.problem import ArgumentError, arguments

BACKENDS = ("auto", "cpu", "cuda", "fastest")
DEFAULT_CACHE_CAPACITY = 1024
_SUFFIXES = ("BACKEND", "IMPL", "MAX_CPU_ISA", "SCRATCHPAD_LIMIT", "VERBOSE", "CACHE_DIR", "CACHE_CAPACITY", "TUNE")
_NAMES = tuple(f"CONVPRIM_{suffix}" for suffix in _SUFFIXES)
_ENCODED_NAMES = tuple(map(os.fsencode, _NAMES))
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("", 1024), ("b", 1000))
}


@dataclass(frozen=True)
class Settings:
    backend: str | None
    impl: str | None
    max_cpu_isa: str | None
    scratchpad_limit: int | None
    verbose: int
    cache_dir: str | None
    cache_capacity: int
    tunes: bool | None  # None only follows what was measured earlier

    @property
    def cache_folder(self) -> Path | None:
        return _cache_folder(self.cache_dir, os.environ.get("XDG_CACHE_HOME"), os.environ.get("HOME"))


def cache_folder() -> Path | None:
    """Where compiled kernels and timings are kept, or None if the user has no home. It may be deleted at any time.

    Examples
    --------
    >>> convprim.cache_folder().is_absolute()
    True
    """
    return read().cache_folder


@functools.lru_cache(maxsize=8)
def _cache_folder(chosen: str | None, caches: str | None, _home: str | None) -> Path | None:
    try:
        return Path(chosen or Path(caches or "~/.cache", "convprim")).expanduser()
    except RuntimeError:
        return None


def fingerprint() -> tuple[object, ...]:
    """Changes with the variables. os.environ.get raises inside for each one that is unset, which takes microseconds."""
    encoded = getattr(os.environ, "_data", None)
    if encoded is None:
        return tuple(map(os.environ.get, _NAMES))
    return () if encoded.keys().isdisjoint(_ENCODED_NAMES) else tuple(map(encoded.get, _ENCODED_NAMES))


def read() -> Settings:
    return _parse(tuple(map(os.environ.get, _NAMES)))


@functools.lru_cache(maxsize=8)
def _parse(values: tuple[str | None, ...]) -> Settings:
    backend, impl, isa, limit, verbose, cache_dir, capacity, tune = ((value or "").strip() or None for value in values)
    kept = _count("CONVPRIM_CACHE_CAPACITY", capacity, 0)
    return Settings(
        backend=backend and arguments.choice("CONVPRIM_BACKEND", backend, BACKENDS),
        impl=impl,
        max_cpu_isa=isa and arguments.choice("CONVPRIM_MAX_CPU_ISA", isa, (*ISAS, "amx")),
        scratchpad_limit=byte_count("CONVPRIM_SCRATCHPAD_LIMIT", limit),
        verbose=int(arguments.choice("CONVPRIM_VERBOSE", verbose or "0", ("0", "1", "2"))),
        cache_dir=cache_dir,
        cache_capacity=DEFAULT_CACHE_CAPACITY if kept is None else kept,
        tunes=None if tune is None else arguments.choice("CONVPRIM_TUNE", tune, ("0", "1")) == "1",
    )


def count(name: str, minimum: int) -> int | None:
    return _count(name, os.environ.get(name, "").strip() or None, minimum)


def _count(name: str, text: str | None, minimum: int) -> int | None:
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < minimum:
        raise ArgumentError(f"{name} is {text!r} but must be a whole number, {minimum} or more")
    return int(text)


def byte_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(value, str):
        return min(arguments.integer(name, value, 0), sys.maxsize)
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)", value.strip().lower())
    if match is None or match[2] not in _UNITS:
        raise ArgumentError(f"{name} is {value!r} but must be bytes, or a number with KiB, MiB or GiB, like 64MiB")
    return int(Fraction(match[1]) * _UNITS[match[2]])
