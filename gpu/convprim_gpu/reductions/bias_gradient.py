"""Plans the bias gradient, which every CUDA implementation of backward-weights runs the same way."""

import math

from convprim_conf.planning.machine import Gpu
from convprim_conf.problem.geometry import ceil_div
from convprim_conf.problem.problem import Problem


def plan_bias_gradient(problem: Problem, gpu: Gpu, room: int) -> tuple[int | None, int]:
    """How many partial sums each channel has, if there is a bias, and their bytes, within half of `room` if it can."""
    if not problem.has_bias_gradient:
        return None, 0
    channels = problem.dst_channels
    part_bytes = channels * problem.wide.itemsize
    pixels = math.prod(problem.dst.shape) // channels
    wanted = min(ceil_div(pixels, 256), ceil_div(128 * gpu.multiprocessors, channels), 512)
    parts = max(1, min(wanted, room // 2 // part_bytes))
    return parts, parts * part_bytes
