"""The CPU's register tile, as in microkernel.h, and what the work around it costs."""

from typing import Literal, TypeAlias

from convprim_conf.runtime import shared_size
from convprim_cpu.rates import Rates

Form: TypeAlias = Literal["broadcast", "lanewise", "dot", "crossed", "repeated"]

TILE_ROWS = shared_size("tile_rows")
CROSSED_GROUPS = {"generic": (), "avx2": (2, 4), "avx512": (2, 4, 8)}  # channels
TILE_VECTORS = {"generic": 2, "avx2": 2, "avx512": 4}
DOT_VECTORS = {"generic": 3, "avx2": 3, "avx512": 4}
SHORT_RUN = shared_size("short_run")
STAGED_CHANNELS = 64  # that go through the epilogue together
LINE_BYTES = shared_size("line_bytes")
ROW_BYTES, CLASS_BYTES = shared_size("row_bytes"), shared_size("class_bytes")


def step_cycles(form: Form, vectors: int, rates: Rates) -> float:
    """For one row. A core starts two products or loads a cycle, and a sum is ready for the next after four."""
    loads = (vectors if form == "lanewise" else 1) + vectors / TILE_ROWS
    return max(vectors / 2, loads / 2, rates.sum_latency_cycles / TILE_ROWS) * rates.step_slowdown
