"""From a plan of `cuda:filter` to its kernels."""

from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel, by_name
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.source import convolution_source, filter_constants
from convprim_gpu.filter.planner import ConvFilterConf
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
    text = source(problem, conf)
    own = by_name("cp_filter_conf", conf, sums=device.function(text, "filter_sums"))
    return CudaKernel(problem, "filter", conf, device, text, filter=own)
