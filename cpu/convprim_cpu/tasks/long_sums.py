"""The float64 sums of backward-weights; see long_sums.h."""

from convprim_conf.problem import Problem
from convprim_conf.problem.dtypes import SIGNIFICANT_BITS
from convprim_conf.runtime import sizes_in

CARRIED_PIXELS = sizes_in("convprim_cpu/tasks/long_sums.h")["kCarriedPixels"]


def totals_bytes(problem: Problem, pixels: int, sum_bytes: int, carried_pixels: int = CARRIED_PIXELS) -> int:
    """For a buffer of `sum_bytes` that sums so many pixels."""
    return 2 * sum_bytes if pixels > 2 * carried_pixels and SIGNIFICANT_BITS[problem.wide] <= 24 else 0
