"""From a plan of `cuda:sm80` to its kernels."""

from convprim_conf.problem import BFLOAT16, FLOAT16, Problem
from convprim_conf.runtime import Kernel, by_name
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.source import convolution_source, sum_type
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.sm80.planner import ConvSm80Conf


def source(problem: Problem, conf: ConvSm80Conf) -> str:
    types = {"Half": (FLOAT16 if problem.src.dtype == FLOAT16 else BFLOAT16).name}
    constants = {
        "kLimbs": conf.limbs,
        "kRowWarps": conf.warps.rows,
        "kColumnWarps": conf.warps.columns,
        "kDepthWarps": conf.warps.depths,
        "kRowTiles": conf.warps.row_tiles,
        "kColumnTiles": conf.warps.column_tiles,
        "kStages": conf.stages,
        "kResidentBlocks": conf.resident_blocks,
        "kGather": f"Gather::{conf.gather}",
    }
    if problem.pass_ == "backward_weights":
        return convolution_source(
            "sm80/sm80_weights.cu",
            problem,
            types,
            constants | {"kCorrects": conf.limbs > 0, "kYGather": f"Gather::{conf.y_gather}"},
        )
    own = {
        "kHasOneChunk": conf.chunks == 1,
        "kFolds": any(band.fold > 1 for band in conf.bands),
        "kChannelsLast": problem.channels_last,
        "kOutVector": conf.out_vector,
    }
    types["Sum"] = sum_type(problem)
    types["Running"] = "u32" if conf.adds_integers else "float"
    types["Staged"] = types["Half" if conf.stages_rounded else "Sum"]
    return convolution_source("sm80/sm80_image.cu", problem, types, constants | own)


def build(problem: Problem, conf: ConvSm80Conf, device: CudaDevice) -> Kernel:
    text = source(problem, conf)
    own = by_name(
        "cp_sm80_conf",
        conf,
        # Plans that differ in shared memory share the kernel, so it is allowed the most.
        gemm=device.function(text, "sm80_gemm", device.facts.shared_bytes - conf.static_bytes),
        reduce=conf.y_patch and device.function(text, "weights_reduce"),
        warp_columns=8 * conf.warps.column_tiles,
        column_warps=conf.warps.columns,
        depth_warps=conf.warps.depths,
        threads=32 * conf.warps.total,
    )
    return CudaKernel(problem, "sm80", conf, device, text, sm80=own)
