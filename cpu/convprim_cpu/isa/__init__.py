"""Vectors: one header for each instruction set, and the copies and functions that are built on them."""

from convprim_conf.planning import Cpu
from convprim_cpu.runtime.headers import constant

LINE_BYTES = constant("isa/numbers.h", "kLineBytes")
TRANSPOSED_SIDE = constant("isa/matrix.h", "kTransposedSide")


def isa_constant(cpu: Cpu, name: str) -> int:
    """See generic.h."""
    return constant(f"isa/{cpu.isa}.h", name)
