"""Plans bias_gradient.cpp."""

import math

from convprim_conf.problem import Problem, ceil_div
from convprim_conf.runtime import sizes_in

SUM_BYTES = sizes_in("convprim_cpu/tasks/long_sums.h")["kBiasSumBytes"]
LEAST_CHANNELS = 16  # of one task: a cache line


def plan_bias_gradient(problem: Problem, threads: int) -> tuple[int | None, int]:
    """How many partial sums each channel has, if there is a bias, and their bytes."""
    if not problem.has_bias_gradient:
        return None, 0
    # One thread adds the parts up. To keep that below a quarter of a task, few pixels are divided by channel too.
    pixels = max(1, math.prod(problem.dst.shape) // problem.dst_channels)
    slices = min(ceil_div(8 * threads**2, pixels), problem.dst_channels // LEAST_CHANNELS, threads // 2)
    parts = threads // max(slices, 1)
    return parts, parts * problem.dst_channels * SUM_BYTES
