"""From a plan of `cuda:fft` to its kernels and transforms."""

import math

import numpy as np

from convprim_conf.problem import Problem, ceil_div
from convprim_conf.runtime import Kernel, abi
from convprim_gpu.common.kernel import CudaKernel, load_kernels
from convprim_gpu.common.source import convolution_source
from convprim_gpu.fft import cufft
from convprim_gpu.fft.planner import PART_POINTS, THREADS, ConvFftConf, filter_count
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice


def source(problem: Problem, conf: ConvFftConf) -> str:
    types = {"Wide": problem.wide.name, "Frequency": np.promote_types(problem.wide, np.complex64).name}
    channels = {"kInputs": problem.geometry.x_channels, "kOutputs": problem.geometry.y_channels}
    return convolution_source("fft/fft.cu", problem, types, channels)


def build(problem: Problem, conf: ConvFftConf, device: CudaDevice) -> Kernel:
    headers.declare("fft/params.h")
    g, text, wide = problem.geometry, source(problem, conf), problem.wide.name
    kernels = load_kernels(device, text, conf, "fft_finish", None)
    steps = {name: device.function(text, f"fft_{name}") for name in ("fill_filters", "fill_blocks", "multiply")}
    lengths, regions = tuple(conf.block[axis] for axis in conf.axes), {one.name: one for one in conf.scratch.regions}
    filters, inputs = filter_count(g), conf.chunk * g.x_channels
    batches = {"first": (cufft.FORWARD, filters + inputs), "inverse": (cufft.INVERSE, conf.chunk * g.y_channels)}
    batches["forward"] = (cufft.FORWARD, inputs) if conf.units > conf.chunk else batches["first"]
    transforms = {
        name: cufft.transforms(device, types[wide], lengths, batch, regions["work"].nbytes)
        for name, (types, batch) in batches.items()
    }
    params = abi.by_name(
        "FftParams",
        conf,
        length=conf.block,
        groups=g.groups,
        room_parts=ceil_div(math.prod(conf.room), PART_POINTS),
        kept_parts=ceil_div(math.prod(conf.kept), PART_POINTS),
        spectrum_parts=ceil_div(conf.spectrum, THREADS),
        scale=1 / math.prod(lengths),
    )
    own = abi.new("FftPlan", conf, params=params, filter_bytes=filters * conf.spectrum_bytes, **steps, **transforms)
    return CudaKernel(problem, conf, device, "fft", own, kernels, transforms)
