"""From a plan of `cuda:depthwise` to its kernels."""

from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel, ffi
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.source import filter_constants
from convprim_gpu.depthwise.planner import ConvDepthwiseConf
from convprim_gpu.hopper.box_builder import boxes_kernels, boxes_source, boxes_struct
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice


def source(problem: Problem, conf: ConvDepthwiseConf) -> str:
    g, backward = problem.geometry, problem.kernel_pass == "backward_data"
    leads = (pad - window.first * stride for pad, window, stride in zip(g.pad, conf.windows, g.stride, strict=True))
    constants = {
        **filter_constants(problem),
        "kLead": tuple(lead * backward for lead in leads),
        "kVector": conf.out_vector,
        "kResidentThreads": conf.resident_threads,
    }
    return boxes_source("depthwise", problem, conf, constants)


def build(problem: Problem, conf: ConvDepthwiseConf, device: CudaDevice) -> Kernel:
    headers.declare("depthwise/params.h")
    own = ffi.new("BoxConf*", boxes_struct(problem, conf, swizzles=False))
    return CudaKernel(problem, conf, device, "depthwise", own, boxes_kernels(source(problem, conf), conf, device))
