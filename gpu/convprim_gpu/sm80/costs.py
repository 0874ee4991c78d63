"""What a block of `cuda:sm80` is expected to cost."""

import math
from typing import NamedTuple

from convprim_conf.planning import Gpu
from convprim_gpu.common.limits import CACHE_LINE_BYTES
from convprim_gpu.rates import Rates, rates_of


class BoxWork(NamedTuple):
    """All that a block does for one box."""

    mmas: float
    shared_accesses: float
    instructions: float
    l2_bytes: float
    barriers: int
    awaited_loads: int
    warps: int


def busy_cycles(mmas: float, shared_accesses: float, rates: Rates) -> tuple[float, float]:
    """Of the tensor cores, and of shared memory, where an access takes 128 bytes."""
    return mmas * rates.mma_cycles, shared_accesses * (128 / rates.shared_bytes_per_cycle)


def box_cycles(work: BoxWork, resident: int, rates: Rates) -> float:
    others = work.instructions * rates.instruction_cycles, work.l2_bytes * rates.sm80_l2_byte_cycles
    # What holds up a block that has a multiprocessor to itself.
    alone = work.barriers * rates.sm80_barrier_cycles + work.awaited_loads * rates.sm80_load_cycles
    alone += work.instructions / work.warps * rates.sm80_own_instruction_cycles
    return math.hypot(*busy_cycles(work.mmas, work.shared_accesses, rates), *others, alone / resident)


def seconds(gpu: Gpu, cycles: float, nbytes: int, run_bytes: float) -> float:
    """Of a kernel that moves `nbytes`, in runs of `run_bytes`, while it computes."""
    rates = rates_of(gpu)
    slowdown = rates.sm80_memory_slowdown + rates.sm80_short_run_bytes * max(0, 1 / run_bytes - 1 / CACHE_LINE_BYTES)
    moving = nbytes / gpu.bytes_per_second * slowdown
    return rates.sm80_start_seconds + math.cbrt(moving**3 + (cycles / gpu.clock_hz) ** 3)
