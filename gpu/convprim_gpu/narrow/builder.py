"""From a plan of `cuda:narrow` to its kernels."""

from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.source import filter_constants
from convprim_gpu.hopper import wgmma
from convprim_gpu.hopper.box_builder import boxes_source, boxes_struct
from convprim_gpu.narrow.planner import ConvNarrowConf
from convprim_gpu.runtime.device import CudaDevice


def source(problem: Problem, conf: ConvNarrowConf) -> str:
    g, bundles = problem.geometry, conf.bundles
    constants: dict[str, object] = {"kBundles": bundles.in_slice, "kBundleSteps": bundles.steps}
    if conf.y_load is None:
        constants |= {"kBundleColumns": bundles.columns, "kOutVector": conf.out_vector}
        dtype = problem.src.dtype
        instruction = wgmma.wrapper(dtype, dtype, bundles.columns, limbs=False)
        return boxes_source("narrow", problem, conf, constants, instruction)
    constants |= {
        **filter_constants(problem),
        "kYLineBytes": conf.y_load.line_channels * problem.src.dtype.itemsize,
        "kGroupInputs": g.x_channels,
        "kGroupOutputs": g.y_channels,
        "kBundleGroups": bundles.groups,
        "kColumnTiles": conf.column_tiles,
        "kColumnWarps": conf.column_warps,
        "kResidentThreads": conf.resident_threads,
    }
    return boxes_source("narrow", problem, conf, constants)


def build(problem: Problem, conf: ConvNarrowConf, device: CudaDevice) -> Kernel:
    text = source(problem, conf)
    own = boxes_struct(text, conf, device, conf.bundles.outputs, conf.bundles.columns)
    return CudaKernel(problem, "narrow", conf, device, text, boxes=own)
