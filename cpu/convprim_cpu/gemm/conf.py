"""The plan of a convolution as blocks of matrix products."""

import math
from dataclasses import dataclass, field
from typing import Literal

from convprim_conf.planning.plan import Conf
from convprim_conf.problem import FLOATS, Problem
from convprim_cpu.gemm.balance import Balance

LEAST_COPIED_PLANE = 256  # pixels; smaller samples had better share a block of im2col


def multiplies_planes(problem: Problem) -> bool:
    """Whether each sample is a matrix whose rows are planes. Pixels then fill the lanes, with no transpose."""
    is_plain = problem.src.dtype in FLOATS and not problem.scatters
    geometry, plane = problem.geometry, math.prod(problem.geometry.y_size)
    repays_copy = problem.kernel_pass == "forward" and plane >= LEAST_COPIED_PLANE
    return is_plain and not problem.channels_last and (plane > 1 if geometry.is_pointwise else repays_copy)


@dataclass(frozen=True)
class Blocks:
    """One GEMM is `pixels` x `y_channels` x `columns`; a column is a (tap, x channel) pair."""

    pixels: int
    y_channels: int
    columns: int
    # col2im only: a task owns this many (samples, depths, rows, columns) and channels of x.
    x_box: tuple[int, ...] = (0, 0, 0, 0)
    x_channels: int = 0


@dataclass(frozen=True)
class ConvGemmConf(Conf):
    isa: str
    threads: int
    # Outer threads take whole blocks. Inner threads share one im2col block and split its output channels.
    threading: Literal["outer", "inner"]
    loop_order: Literal["groups_first", "pixels_first"]
    blocks: Blocks
    blocks_span_samples: bool
    looks_ahead: bool = field(repr=False)
    im2col_size: int  # elements in one buffer; 0 where the array serves as the matrix
    balance: Balance | None
    bias_parts: int | None
