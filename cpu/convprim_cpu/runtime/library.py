"""Loads libconvprim_cpu, and tells threadpoolctl about it."""

import ctypes
from importlib.metadata import version
from pathlib import Path

import threadpoolctl

from convprim_conf.problem import BackendError
from convprim_conf.runtime import abi

MAX_THREADS = 4096

lib, find = abi.open_library("convprim_cpu.runtime.libconvprim_cpu", Path(__file__).with_name("library.h"))

# cffi would release the GIL, and not look for an exception.
_raise_interrupt = ctypes.PYFUNCTYPE(None)(abi.address(lib.cp_cpu_raise_interrupt))
bind_numpy = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(abi.address(lib.cp_cpu_bind_numpy))


def check(status: int) -> None:
    if status != abi.OK:
        _raise_interrupt()
        raise BackendError("a signal handler forked during this convolution, and the child can't finish it")


def get_threads() -> int:
    count: int = lib.cp_cpu_get_threads()
    return count


def set_threads(count: int) -> None:
    lib.cp_cpu_set_threads(min(count, MAX_THREADS))


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = "convprim"
    internal_api = "convprim"
    filename_prefixes = ("libconvprim_cpu",)

    def get_num_threads(self) -> int:
        return get_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_threads(num_threads)

    def get_version(self) -> str:
        return version("convprim")


threadpoolctl.register(_Controller)
