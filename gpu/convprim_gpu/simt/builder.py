"""From a plan of `cuda:simt` to its kernels."""

import math
from typing import Any

from convprim_conf.problem import Geometry, Problem, ceil_div
from convprim_conf.runtime import Kernel, abi, by_name
from convprim_gpu.common.kernel import CudaKernel, load_kernels
from convprim_gpu.common.source import convolution_source, gemm_operands, sum_type
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.simt.planner import ConvSimtConf


def source(problem: Problem, conf: ConvSimtConf) -> str:
    types = {"Wide": sum_type(problem), "Coordinate": "i64" if conf.wide_coordinates else "int"}
    constants = {
        "kScatters": problem.scatters,
        "kConjugateA": gemm_operands(problem)[0].conjugated,
        "kTileRows": conf.tile.rows,
        "kTileColumns": conf.tile.columns,
        "kTileDepth": conf.tile.depth,
        "kAVector": conf.a_loads.vector,
        "kALanesAlongDepth": conf.a_loads.along_depth,
        "kBVector": conf.b_loads.vector,
        "kBLanesAlongDepth": conf.b_loads.along_depth,
    }
    return convolution_source("simt/simt.cu", problem, types, constants)


def _axis(g: Geometry, i: int, backward_data: bool) -> dict[str, Any]:
    stride, dilation = g.stride[i], g.dilation[i]
    if not backward_data:
        walk = {"a_size": g.x_size[i], "pixels": g.y_size[i], "pixel_step": stride, "tap_step": dilation}
        return by_name("SimtAxis", None, **walk, taps=[g.taps[i]], phases=1, common=None, period=None, inverse=None)
    common = math.gcd(stride, dilation)
    period, gap = stride // common, dilation // common
    taps = ceil_div(g.taps[i], period)
    walk = {"a_size": g.y_size[i], "pixels": ceil_div(g.x_size[i], stride), "pixel_step": 1, "tap_step": -gap}
    phases = {"phases": min(stride, g.x_size[i]), "common": common, "period": period, "inverse": pow(gap, -1, period)}
    return by_name("SimtAxis", None, **walk, taps=[taps, taps - 1], **phases)


def build(problem: Problem, conf: ConvSimtConf, device: CudaDevice) -> Kernel:
    headers.declare("simt/params.h")
    g, gemm = problem.geometry, conf.gemm
    own = abi.new(
        "SimtParams",
        *(conf, gemm, g),
        axes=[_axis(g, i, problem.kernel_pass == "backward_data") for i in range(3)],
        pixel_count=g.y_pixels if problem.kernel_pass == "backward_weights" else gemm.rows,
        a_channels=problem.gemm_channels[0],
        row_tiles=ceil_div(gemm.rows, conf.tile.rows),
        column_tiles=ceil_div(gemm.columns, conf.tile.columns),
        phases=gemm.matrices // g.groups,
    )
    kernels = load_kernels(device, source(problem, conf), conf, "simt_gemm", "simt_reduce")
    return CudaKernel(problem, conf, device, "simt", own, kernels)
