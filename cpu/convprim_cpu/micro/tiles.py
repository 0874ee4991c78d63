"""The CPU's register tile, as in microkernel.h, and what the work around it costs."""

from typing import Literal, TypeAlias

from convprim_conf.runtime.abi import shared_size

Form: TypeAlias = Literal["broadcast", "lanewise", "dot", "crossed", "repeated"]

TILE_ROWS = shared_size("tile_rows")
CROSSED_GROUPS = {"generic": (), "avx2": (2, 4), "avx512": (2, 4, 8)}  # channels
TILE_VECTORS = {"generic": 2, "avx2": 2, "avx512": 4}
DOT_VECTORS = {"generic": 3, "avx2": 3, "avx512": 4}
SHORT_RUN = shared_size("short_run")
STAGED_CHANNELS = 64  # that go through the epilogue together
LINE_BYTES = shared_size("line_bytes")
L1_BYTES = 32 << 10
ROW_BYTES, CLASS_BYTES = shared_size("row_bytes"), shared_size("class_bytes")

TILE_CYCLES = 30  # to start one and to store it
COPY_CYCLES_PER_BYTE = 0.06
TRANSPOSE_CYCLES_PER_VALUE = 0.6
STRIDED_CYCLES_PER_VALUE = 1.2
MEMORY_CYCLES_PER_BYTE = 0.12


def step_cycles(form: Form, vectors: int) -> float:
    """For one row. A core starts two products or loads a cycle, and a sum is ready for the next after four."""
    loads = (vectors if form == "lanewise" else 1) + vectors / TILE_ROWS
    return max(vectors / 2, loads / 2, 4.5 / TILE_ROWS) * 1.08
