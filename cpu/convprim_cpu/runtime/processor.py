"""What this processor has, for the planners."""

import functools

from convprim_conf.planning import Cpu, isa_family
from convprim_conf.runtime import abi
from convprim_cpu.runtime.cores import listed_l2_bytes
from convprim_cpu.runtime.library import MAX_THREADS, get_threads, lib

USUAL_L2_BYTES = 512 << 10

BEST_ISA: str = abi.ffi.string(lib.cp_cpu_best_isa()).decode()
USABLE_ISAS = isa_family(BEST_ISA)[: isa_family(BEST_ISA).index(BEST_ISA) + 1]
HAS_VNNI = bool(lib.cp_cpu_has_vnni())
HAS_BFLOAT16_DOTS = bool(lib.cp_cpu_has_quick_bfloat16_dots())
IS_XEON = bool(lib.cp_cpu_is_xeon())
L2_BYTES: int = lib.cp_cpu_l2_bytes() or listed_l2_bytes() or USUAL_L2_BYTES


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
