"""From a plan of `cuda:sm90` to its kernels."""

import math
from typing import Any

from convprim_conf.problem import FLOAT32, Problem, ceil_div
from convprim_conf.runtime import Kernel, abi, by_name
from convprim_gpu.common.kernel import CudaKernel, load_kernels
from convprim_gpu.common.source import convolution_source, gemm_operands, sum_type
from convprim_gpu.common.weights import part_pitch
from convprim_gpu.hopper import wgmma
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.sm90.patches import patches_of
from convprim_gpu.sm90.planner import ConvSm90Conf
from convprim_gpu.sm90.tiles import INSTRUCTION_BYTES


def source(problem: Problem, conf: ConvSm90Conf) -> str:
    (a, b, _), schedule, operands = gemm_operands(problem), conf.schedule, conf.operands
    tile, for_weights = schedule.tile, operands.sums_pixels
    transposed = (not for_weights, False) if operands.planar else (for_weights, for_weights)
    constants = {
        "kLimbs": operands.limbs,
        "kSpatialAxes": problem.rank,
        "kConsumers": tile.consumers,
        "kSlabs": tile.slabs,
        "kTileColumns": tile.columns,
        "kStageDepth": operands.depth,
        "kStages": conf.stages,
        "kPlannedStageBytes": operands.stage_bytes(tile),
        "kStore": f"Store::{schedule.store}",
        "kSlides": tile.slides,
        "kPlanar": operands.planar,
        "kCopyBytes": operands.copy_bytes,
        "kSplitsB": operands.splits_b,
        "kADepthAcrossLines": transposed[0],
        "kBDepthAcrossLines": transposed[1],
        "kShares": conf.schedule.shares,
        "kPaired": tile.paired,
        "kIsSplit": conf.reduces,
        "kCorrects": operands.needs_reducing(tile),
        "kHasPhases": problem.has_phases and not for_weights,
    }
    width = tile.columns * (tile.slabs if tile.slides and for_weights else 1)
    instruction = wgmma.wrapper(a.spec.dtype, b.spec.dtype, width, limbs=operands.limbs > 0, transposed=transposed)
    cluster = f"#define CLUSTER {'__cluster_dims__(kClusterBlocks, 1, 1)' * (schedule.shares * tile.blocks > 1)}"
    file = "sm90/sm90_weights.cu" if for_weights else "sm90/sm90_image.cu"
    return convolution_source(file, problem, {"Sum": sum_type(problem)}, constants, cluster + instruction)


def _axes(problem: Problem, conf: ConvSm90Conf) -> list[dict[str, Any]]:
    g = problem.geometry
    return [
        by_name("Sm90Axis", axis, filter_taps=taps, out_step=step, out_size=size)
        for axis, taps, step, size in zip(conf.windows, g.taps, problem.phases, problem.image_sizes[1], strict=True)
    ]


def build(layer: Problem, conf: ConvSm90Conf, device: CudaDevice) -> Kernel:
    headers.declare("sm90/params.h")
    patches = conf.patch_steps and patches_of(layer)
    problem = patches.product if patches else layer
    g, (channels, columns), text = problem.geometry, problem.gemm_channels, source(problem, conf)
    schedule, tile, operands = conf.schedule, conf.schedule.tile, conf.operands
    width = operands.chunk_channels
    chunks, column_tiles = ceil_div(channels, width), ceil_div(columns, tile.columns)
    fields: dict[str, Any] = {"axes": _axes(problem, conf), "a_channels": channels, "channel_chunks": chunks}
    fields |= {"columns": columns, "column_tiles": column_tiles, "tile_pixels": tile.rows - conf.slide}
    fields["pixels"] = g.batch * (conf.padded_plane or math.prod(axis.pixels for axis in conf.windows))
    # With limbs the missing columns must be zeros, or stale values would count as doubtful sums.
    fields["last_columns"] = tile.columns if operands.limbs else columns - (column_tiles - 1) * tile.columns
    fields["last_instructions"] = ceil_div((channels - (chunks - 1) * width) * operands.itemsize, INSTRUCTION_BYTES)
    fields["plane_pixels"] = math.prod(g.y_size)

    # In backward-weights, a tile's rows are chunks of channels, tap after tap. A pair's two tiles count as one.
    rows, tiles = tile.rows * tile.blocks, schedule.tiles // tile.blocks
    tail_rows = schedule.tail_row_tiles // tile.blocks
    row_tiles, tail_tiles = ceil_div(g.tap_count * chunks * width, rows), tail_rows * column_tiles
    tail_tap, tail_chunk = divmod((row_tiles - tail_rows) * rows // width, chunks)
    fields |= {"row_tiles": row_tiles, "part_pitch": part_pitch(g), "y_octets": g.groups * g.y_channels // 8}
    fields |= {"tail_tiles": tail_tiles, "tiles": tiles, "first_tail_tile": tiles - tail_tiles * schedule.tail_splits}

    reduce = "weights_reduce" if conf.reduces else None
    kernels = load_kernels(device, text, conf, "sm90_gemm", reduce, conf.shared_bytes)
    own = abi.new(
        "Sm90Conf",
        *(conf, schedule, operands, tile, problem),
        params=by_name("Sm90Params", schedule, conf, g, problem, **fields),
        split_ahead=device.function(text, "split_ahead") if operands.splits_ahead else None,
        is_pointwise=g.is_pointwise,
        rounds_to_tf32=problem.src.dtype == FLOAT32 and not operands.limbs,
        first_tail_cell=tail_tap * g.x_channels + tail_chunk * width,
    )
    return CudaKernel(layer, conf, device, "sm90", own, kernels)
