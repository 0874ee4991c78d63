"""Loads libconvprim_cpu, and tells threadpoolctl about it."""

import ctypes
import functools
from importlib.metadata import version
from pathlib import Path

import threadpoolctl

from convprim_conf.planning import Cpu, isa_family
from convprim_conf.problem import BackendError
from convprim_conf.runtime import abi
from convprim_cpu.runtime.cores import listed_l2_bytes

MAX_THREADS = 4096
USUAL_L2_BYTES = 512 << 10

lib, find = abi.open_library("convprim_cpu.runtime.libconvprim_cpu", Path(__file__).with_name("library.h"))
BEST_ISA: str = abi.ffi.string(lib.cp_cpu_best_isa()).decode()
USABLE_ISAS = isa_family(BEST_ISA)[: isa_family(BEST_ISA).index(BEST_ISA) + 1]
HAS_VNNI = bool(lib.cp_cpu_has_vnni())
HAS_BFLOAT16_DOTS = bool(lib.cp_cpu_has_quick_bfloat16_dots())
IS_XEON = bool(lib.cp_cpu_is_xeon())
L2_BYTES: int = lib.cp_cpu_l2_bytes() or listed_l2_bytes() or USUAL_L2_BYTES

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


@functools.cache
def _obtain_amx() -> bool:
    return BEST_ISA == "avx512" and bool(lib.cp_cpu_obtain_amx())


def facts(max_isa: str | None, threads: int | None = None) -> Cpu:
    """A cap that this processor lacks changes nothing, so one environment can serve both architectures."""
    isa = max_isa if max_isa in USABLE_ISAS else BEST_ISA
    return Cpu(
        isa,
        min(threads or get_threads(), MAX_THREADS),
        L2_BYTES,
        has_vnni=HAS_VNNI and isa in ("avx512", "neon"),
        has_bfloat16_dots=HAS_BFLOAT16_DOTS and isa == "avx512",
        is_xeon=IS_XEON,
        tile_unit="amx" if max_isa == "amx" and _obtain_amx() else None,
    )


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
