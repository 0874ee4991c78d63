"""Plans the bias gradient, which every CPU implementation of backward-weights runs the same way."""

from convprim_conf.problem import Problem

MAX_PARTS = 64
SUM_BYTES = 16  # a complex128 at most


def plan_bias_gradient(problem: Problem, threads: int) -> tuple[int | None, int]:
    """How many partial sums each channel has, if there is a bias, and their bytes."""
    if not problem.has_bias_gradient:
        return None, 0
    parts = min(MAX_PARTS, threads)
    return parts, parts * problem.dst_channels * SUM_BYTES
