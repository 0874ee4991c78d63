"""Compiles CUDA C++ to machine code. This needs no GPU."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from convprim_conf.problem import BackendError

INSTALL_ADVICE = "install convprim with its cuda12 or cuda13 extra, whichever your driver supports"
OLDEST = (12, 4)  # older ones lack wgmma of uint8 by int8, and instantiate the false branch of an `if constexpr`


def dotted(number: tuple[int, int]) -> str:
    return f"{number[0]}.{number[1]}"


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. Asking doesn't start CUDA, so a later fork may still use it."""
    number = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _load(driver: tuple[int, int] | None) -> Any:
    # Pathfinder can't be asked for a version: it takes whichever is already loaded, or else the newest.
    if driver:
        name = f"libnvrtc.so.{driver[0]}"
        in_wheels = [path for folder in sys.path for path in Path(folder).absolute().glob(f"nvidia/*/lib/{name}")]
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(in_wheels[0]) if in_wheels else name)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"NVRTC, which compiles the CUDA kernels, was not found; {INSTALL_ADVICE}") from error


@functools.cache
def _library() -> Any:
    driver = driver_version()
    if driver and driver[0] < OLDEST[0]:
        raise BackendError(f"the NVIDIA driver supports CUDA {dotted(driver)}; update it to CUDA {OLDEST[0]} or later")
    nvrtc = _load(driver)
    found = _version_of(nvrtc)
    if found < OLDEST:
        raise BackendError(f"NVRTC {dotted(found)} is older than {dotted(OLDEST)}, which is needed; {INSTALL_ADVICE}")
    if driver and found[0] > driver[0]:
        raise BackendError(
            f"NVRTC {dotted(found)} is too new for the driver, which supports CUDA {dotted(driver)}; "
            f"install convprim with its cuda{driver[0]} extra, or update the driver"
        )
    # NVRTC opens this by its bare name, and the one in the 13.0 wheel doesn't look beside itself.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(Path(nvrtc._name).with_name(f"libnvrtc-builtins.so.{dotted(found)}")))
    return nvrtc


def _version_of(nvrtc: Any) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def version() -> tuple[int, int]:
    return _version_of(_library())


def capabilities() -> list[tuple[int, int]]:
    """Of the cards that this NVRTC knows."""
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(numbers)
    return [divmod(number, 10) for number in numbers]


def compile_cubin(source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code, or for a `compute_` target NUL-terminated PTX, and the compiler's log."""
    nvrtc = _library()
    program = ctypes.c_void_p()
    texts, names = _strings(list(headers.values())), _strings(list(headers))
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names):
        raise BackendError("NVRTC could not create a program")
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise BackendError(f"NVRTC {dotted(version())} failed with {' '.join(options)}:\n{log}")
        return _fetch(program, "CUBIN") or _fetch(program, "PTX"), log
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
