"""The bias gradient, which every CUDA implementation of backward-weights runs the same way."""

import math
from typing import Any

from convprim_conf.planning import Gpu
from convprim_conf.problem import Problem, ceil_div
from convprim_conf.runtime import by_name
from convprim_gpu.common.source import kernel_source
from convprim_gpu.common.waves import splits_to_fill
from convprim_gpu.runtime.device import CudaDevice

LEAST_PIXELS, MAX_PARTS, CHANNELS_PER_MULTIPROCESSOR = 256, 512, 128


def plan_bias_gradient(problem: Problem, gpu: Gpu, room: int) -> tuple[int | None, int]:
    """How many partial sums each channel has, if there is a bias, and their bytes, within half of `room` if it can."""
    if not problem.has_bias_gradient:
        return None, 0
    channels = problem.dst_channels
    part_bytes = channels * problem.wide.itemsize
    pixels = math.prod(problem.dst.shape) // channels
    most = min(ceil_div(pixels, LEAST_PIXELS), MAX_PARTS, room // 2 // part_bytes)
    parts = splits_to_fill(CHANNELS_PER_MULTIPROCESSOR, channels, most, gpu, overfills=True)
    return parts, parts * part_bytes


def source(problem: Problem) -> str:
    assert problem.bias is not None
    types = {"In": problem.dst.dtype.name, "Out": problem.bias.dtype.name, "Wide": problem.wide.name}
    return kernel_source("reductions/bias_gradient.cu", types, {})


def struct(problem: Problem, conf: Any, device: CudaDevice) -> dict[str, Any]:
    kernels = {name: device.function(source(problem), f"bias_{name}") for name in ("partials", "total")}
    return by_name("cp_bias_conf", conf, parts=conf.bias_parts, **kernels)
