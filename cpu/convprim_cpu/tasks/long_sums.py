"""The float64 totals of backward-weights on the CPU; see long_sums.h."""

from convprim_conf.problem import Problem
from convprim_conf.problem.dtypes import SIGNIFICANT_BITS
from convprim_conf.runtime import shared_size

CARRIED_PIXELS = shared_size("carried_pixels")


def totals_bytes(problem: Problem, pixels: int, sum_bytes: int) -> int:
    """For a buffer of `sum_bytes` that sums so many pixels."""
    return 2 * sum_bytes if pixels > 2 * CARRIED_PIXELS and SIGNIFICANT_BITS[problem.wide] <= 24 else 0
