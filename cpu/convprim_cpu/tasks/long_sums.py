"""The float64 sums of backward-weights and of the bias gradient; see long_sums.h."""

import math

from convprim_conf.problem import Problem, ceil_div
from convprim_conf.problem.dtypes import SIGNIFICANT_BITS
from convprim_conf.runtime import sizes_in

CARRIED_PIXELS = sizes_in("convprim_cpu/tasks/long_sums.h")["kCarriedPixels"]
BIAS_SUM_BYTES = sizes_in("convprim_cpu/tasks/long_sums.h")["kBiasSumBytes"]
LEAST_BIAS_CHANNELS = 16  # of one task: a cache line


def totals_bytes(problem: Problem, pixels: int, sum_bytes: int, carried_pixels: int = CARRIED_PIXELS) -> int:
    """For a buffer of `sum_bytes` that sums so many pixels."""
    return 2 * sum_bytes if pixels > 2 * carried_pixels and SIGNIFICANT_BITS[problem.wide] <= 24 else 0


def plan_bias_gradient(problem: Problem, threads: int) -> tuple[int | None, int]:
    """How many partial sums each channel has, if there is a bias, and their bytes."""
    if not problem.has_bias_gradient:
        return None, 0
    # One thread adds the parts up. To keep that below a quarter of a task, few pixels are divided by channel too.
    pixels = max(1, math.prod(problem.dst.shape) // problem.dst_channels)
    slices = min(ceil_div(8 * threads**2, pixels), problem.dst_channels // LEAST_BIAS_CHANNELS, threads // 2)
    parts = threads // max(slices, 1)
    return parts, parts * problem.dst_channels * BIAS_SUM_BYTES
