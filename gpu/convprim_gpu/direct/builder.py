"""From a plan of `cuda:direct` to its kernels."""

import math

from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel, abi, by_name
from convprim_gpu.common.kernel import CudaKernel, load_kernels
from convprim_gpu.common.source import convolution_source, filter_constants
from convprim_gpu.direct.planner import ConvCudaDirectConf
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice


def source(problem: Problem, conf: ConvCudaDirectConf) -> str:
    for_weights = problem.pass_ == "backward_weights"
    constants = {
        **filter_constants(problem),
        "kRunAxis": conf.run_axis,
        "kRun": conf.block.run,
        "kInVector": conf.block.in_vector,
        "kOutVector": conf.block.out_vector,
        "kLanewise": conf.block.lanewise,
        **({"kWarpsShareTaps": conf.near_blocks == 1} if for_weights else {}),
    }
    file = "direct/direct_weights.cu" if for_weights else "direct/direct_image.cu"
    return convolution_source(file, problem, {"Wide": problem.wide.name}, constants)


def build(problem: Problem, conf: ConvCudaDirectConf, device: CudaDevice) -> Kernel:
    headers.declare("direct/params.h")
    g, (inputs, outputs), (a_size, out_size) = problem.geometry, problem.gemm_channels, problem.image_sizes
    out_blocks = g.groups * outputs // conf.block.out_vector
    sizes = {"a_size": a_size, "out_size": out_size, "a_channels": inputs, "out_blocks": out_blocks}
    blocks = {"group_blocks": outputs // conf.block.out_vector, "far_blocks": out_blocks // conf.near_blocks}
    for_weights = {"run_count": g.batch * math.prod(conf.runs), "cells": g.weight_count}
    params = by_name("DirectParams", conf, g, problem, **sizes, **blocks, **for_weights)
    kernels = load_kernels(device, source(problem, conf), conf, "direct_sums", "direct_reduce" if conf.parts else None)
    return CudaKernel(problem, conf, device, "direct", abi.new("DirectConf", conf.block, params=params), kernels)
