"""Vectors: one header for each instruction set, and the copies and functions that are built on them."""

from convprim_conf.planning import Cpu
from convprim_conf.runtime import sizes_in

LINE_BYTES = sizes_in("convprim_cpu/isa/numbers.h")["kLineBytes"]
TRANSPOSED_SIDE = sizes_in("convprim_cpu/isa/transpose.h")["kTransposedSide"]
L1_WAYS, L1_WAY_BYTES = 8, 4096  # x86's, which a larger way only makes cautious


def isa_constant(cpu: Cpu, name: str) -> int:
    """See generic.h."""
    return sizes_in(f"convprim_cpu/isa/{cpu.isa}.h")[name]


def spread(pitch_bytes: int) -> int:
    """A pitch for a buffer's pixels at which they reach half of L1's sets, or more."""
    return pitch_bytes + LINE_BYTES * (pitch_bytes % (4 * LINE_BYTES) == 0)
