"""The plan of a convolution as blocks of matrix products."""

from dataclasses import dataclass, field
from typing import Literal

from convprim_conf.planning.plan import Conf
from convprim_cpu.gemm.balance import Balance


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
