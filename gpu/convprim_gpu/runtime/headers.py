"""Hands cffi a header of kernel parameters, which the host compiler and NVRTC read too."""

import functools
import re
import threading
from typing import Any

from convprim_conf.problem import ceil_div
from convprim_conf.runtime import abi, file_text

_declaring = threading.Lock()


def declare(header: str) -> None:
    """Hands cffi the structs of a header and of those that it includes. Parsing is slow, so it waits for first use."""
    with _declaring:
        _declare(header)


@functools.cache
def _declare(header: str) -> None:
    text = file_text(f"convprim_gpu/{header}").partition("// Python reads no further.")[0]
    for included in re.findall(r'#include "convprim_gpu/(.+)"', text):
        _declare(included)
    text = re.sub(r"(?m)^(#|namespace|\}  // namespace).*|//.*", "", text)
    text = re.sub(r"using (\w+) = (.*);", r"typedef \2 \1;", text)
    text = re.sub(r"constexpr int (.*);", r"enum { \1 };", text)
    text = re.sub(r"enum class (\w+) \{(.*)\};", _enum, text)
    text = re.sub(r"(?s)struct (\w+) \{(.*?)\};", _struct, text)
    abi.ffi.cdef(text, override=True)  # a Ctrl-C may have cut an earlier try short


def _enum(found: re.Match[str]) -> str:
    name, members = found[1], re.findall(r"\w+", found[2])
    abi.CONVERTERS[name] = members.index
    return f"typedef enum {{ {', '.join(f'{name}_{member}' for member in members)} }} {name};"


def _struct(found: re.Match[str]) -> str:
    name, body = found.groups()
    abi.LEFT_OUT[name] = re.findall(r"(\w+)[,;[]", "".join(re.findall("PER_CALL.*", body)))
    return f"typedef struct {{ {body.replace('PER_CALL', '')} }} {name};"


@functools.lru_cache(maxsize=4096)
def _divisor(value: int) -> Any:
    """As `divisor` in launch.h, which serves what only a call knows."""
    shift = max(value - 1, 0).bit_length()
    return abi.new("Divisor", None, multiplier=(1 << 63 + shift) // max(value, 1) + 1, divisor=value, shift=shift)[0]


@functools.lru_cache(maxsize=4096)
def _small_divisor(value: int) -> Any:
    return abi.new("SmallDivisor", None, multiplier=ceil_div(1 << 31, value), divisor=value)[0]


abi.CONVERTERS.update(Divisor=_divisor, SmallDivisor=_small_divisor)
