"""From a plan of `cuda:sm90` to its kernels."""

from convprim_conf.problem import FLOAT32, Problem
from convprim_conf.runtime import Kernel, by_name
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.source import convolution_source, gemm_operands, sum_type
from convprim_gpu.hopper import wgmma
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.sm90.planner import ConvSm90Conf


def source(problem: Problem, conf: ConvSm90Conf) -> str:
    a, b, _ = gemm_operands(problem)
    for_weights = problem.pass_ == "backward_weights"
    transposed = (not for_weights, False) if conf.padded_plane else (for_weights, for_weights)
    constants = {
        "kLimbs": conf.limbs,
        "kSpatialAxes": problem.rank,
        "kConsumers": conf.tile.consumers,
        "kSlabs": conf.tile.slabs,
        "kTileColumns": conf.tile.columns,
        "kStageDepth": conf.stage_depth,
        "kStages": conf.stages,
        "kStore": f"Store::{conf.store}",
        "kSlides": conf.tile.slides,
        "kPlanar": conf.padded_plane > 0,
        "kSplitsB": conf.splits_b,
        "kADepthAcrossLines": transposed[0],
        "kBDepthAcrossLines": transposed[1],
        **(
            {"kIsSplit": conf.reduces, "kCorrects": conf.corrects}
            if for_weights
            else {"kHasPhases": problem.has_phases}
        ),
    }
    width = conf.tile.columns * (conf.tile.slabs if conf.tile.slides and for_weights else 1)
    instruction = wgmma.wrapper(a.spec.dtype, b.spec.dtype, width, limbs=conf.limbs > 0, transposed=transposed)
    file = "sm90/sm90_weights.cu" if for_weights else "sm90/sm90_image.cu"
    return convolution_source(file, problem, {"Sum": sum_type(problem)}, constants, instruction)


def build(problem: Problem, conf: ConvSm90Conf, device: CudaDevice) -> Kernel:
    text = source(problem, conf)
    own = by_name(
        "cp_sm90_conf",
        conf,
        gemm=device.function(text, "sm90_gemm", conf.shared_bytes),
        reduce=device.function(text, "weights_reduce") if conf.reduces else None,
        split_ahead=device.function(text, "split_ahead") if conf.splits_ahead else None,
        axes=conf.windows,
        rounds_to_tf32=problem.src.dtype == FLOAT32 and not conf.limbs,
        spatial_axes=problem.rank,
        tile_rows=conf.tile.rows,
        tile_columns=conf.tile.columns,
    )
    return CudaKernel(problem, "sm90", conf, device, text, sm90=own)
