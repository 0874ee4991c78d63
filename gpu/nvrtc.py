"""Compiles CUDA C++ to machine code. This needs no GPU."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from convprim.conf.errors import BackendError

INSTALL_ADVICE = "install convprim with its cuda12 or cuda13 extra, whichever your driver supports"


@functools.cache
def _library() -> Any:
    try:
        # It also finds NVRTC's builtins library, without which every compile fails.
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"NVRTC, which compiles the CUDA kernels, was not found; {INSTALL_ADVICE}") from error


@functools.cache
def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_cubin(source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    nvrtc = _library()
    program = ctypes.c_void_p()
    texts, names = _strings(list(headers.values())), _strings(list(headers))
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names):
        raise BackendError("NVRTC could not create a program")
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise BackendError(f"NVRTC {version()[0]}.{version()[1]} failed with {' '.join(options)}:\n{log}")
        return _fetch(program, "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(strings: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(strings))(*(string.encode() for string in strings))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw
