"""From a plan of `cuda:simt` to its kernels."""

from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel, by_name
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.source import convolution_source, gemm_operands, sum_type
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


def build(problem: Problem, conf: ConvSimtConf, device: CudaDevice) -> Kernel:
    text = source(problem, conf)
    kernels = {name: device.function(text, f"simt_{name}") for name in ("gemm", "reduce")}
    own = by_name("cp_simt_conf", conf, tile_rows=conf.tile.rows, tile_columns=conf.tile.columns, **kernels)
    return CudaKernel(problem, "simt", conf, device, text, simt=own)
