"""How a depthwise layer meets the L1 cache, which decides between its kernels."""

import math

from convprim_conf.planning import Cpu
from convprim_conf.problem import Problem
from convprim_cpu.isa import L1_WAY_BYTES, L1_WAYS, LINE_BYTES, isa_constant


def is_in_place(problem: Problem) -> bool:
    return problem.channels_last and problem.src.dtype == problem.wide and problem.geometry.padding_mode == "zeros"


def depthwise_pixel_bytes(problem: Problem) -> int:
    return problem.geometry.groups * problem.wide.itemsize


def has_narrow_tiles(cpu: Cpu) -> bool:
    """Whether a tile takes no more than one cache line of each pixel."""
    return isa_constant(cpu, "kTileVectors") * isa_constant(cpu, "kVectorBytes") <= LINE_BYTES


def lines_reached(step_bytes: int) -> int:
    """Of L1, by pixels that are so far apart."""
    return L1_WAYS * L1_WAY_BYTES // math.gcd(step_bytes, L1_WAY_BYTES)
