"""What a block of `cuda:sm80` is expected to cost. The rates are fitted to an H100."""

import math
from typing import NamedTuple

from convprim_conf.planning.machine import Gpu
from convprim_gpu.common.limits import CACHE_LINE_BYTES

START_SECONDS = 5e-6  # to launch, and to fill a block's tables
MMA_CYCLES = 1.6
SHARED_CYCLES = 1  # for 128 bytes
INSTRUCTION_CYCLES = 0.32
L2_BYTE_CYCLES = 0.007
# What holds up a block that has a multiprocessor to itself.
BARRIER_CYCLES = 500
LOAD_CYCLES = 930
OWN_INSTRUCTION_CYCLES = 6
SHORT_RUN_BYTES = 32  # memory moves less than a cache line as if it were this much longer
MEMORY_SLOWDOWN = 1.22


class BoxWork(NamedTuple):
    """All that a block does for one box."""

    mmas: float
    shared_accesses: float
    instructions: float
    l2_bytes: float
    barriers: int
    awaited_loads: int
    warps: int


def box_cycles(work: BoxWork, resident: int) -> float:
    multiplying = work.mmas * MMA_CYCLES
    units = (
        multiplying,
        work.shared_accesses * SHARED_CYCLES,
        work.instructions * INSTRUCTION_CYCLES,
        work.l2_bytes * L2_BYTE_CYCLES,
    )
    alone = (
        work.barriers * BARRIER_CYCLES
        + work.awaited_loads * LOAD_CYCLES
        + work.instructions / work.warps * OWN_INSTRUCTION_CYCLES
    )
    return math.hypot(*units, alone / resident)


def seconds(gpu: Gpu, cycles: float, nbytes: int, run_bytes: float) -> float:
    """Of a kernel that moves `nbytes`, in runs of `run_bytes`, while it computes."""
    moving = (
        nbytes
        / gpu.bytes_per_second
        * (MEMORY_SLOWDOWN + SHORT_RUN_BYTES * max(0, 1 / run_bytes - 1 / CACHE_LINE_BYTES))
    )
    return START_SECONDS + math.cbrt(moving**3 + (cycles / gpu.clock_hz) ** 3)
