"""From a plan of `cuda:filter` to its kernels."""

from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel, abi
from convprim_gpu.common.kernel import CudaKernel, load_kernels
from convprim_gpu.common.source import convolution_source, filter_constants
from convprim_gpu.filter.planner import ConvFilterConf
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice


def source(problem: Problem, conf: ConvFilterConf) -> str:
    constants = {
        **filter_constants(problem),
        "kRun": conf.tile.run,
        "kColumnWarps": conf.tile.column_warps,
        "kResidentBlocks": conf.resident_blocks,
    }
    return convolution_source("filter/filter.cu", problem, {}, constants)


def build(problem: Problem, conf: ConvFilterConf, device: CudaDevice) -> Kernel:
    headers.declare("filter/params.h")
    kernels = load_kernels(device, source(problem, conf), conf, "filter_sums", None)
    own = abi.new("FilterParams", conf, channels=problem.groups)
    return CudaKernel(problem, conf, device, "filter", own, kernels)
