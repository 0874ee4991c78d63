"""From a plan of `cuda:sm80` to its kernels."""

import math
from collections.abc import Sequence
from typing import Any

from convprim_conf.problem import BFLOAT16, FLOAT16, Problem, ceil_div
from convprim_conf.runtime import Kernel, abi, by_name
from convprim_gpu.common.kernel import CudaKernel, load_kernels
from convprim_gpu.common.limits import PIECE_BYTES
from convprim_gpu.common.source import convolution_source, sum_type
from convprim_gpu.common.weights import part_pitch
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.sm80.bands import Band
from convprim_gpu.sm80.patches import VECTOR_VALUES, Gather, Patch, best_line_step
from convprim_gpu.sm80.planner import ConvSm80Conf
from convprim_gpu.sm80.weights import WeightsProduct


def source(problem: Problem, conf: ConvSm80Conf) -> str:
    product, layout = conf.product, conf.layout
    types = {"Half": (FLOAT16 if problem.src.dtype == FLOAT16 else BFLOAT16).name}
    constants = {
        "kLimbs": product.limbs,
        "kRowWarps": layout.warps.rows,
        "kColumnWarps": layout.warps.columns,
        "kDepthWarps": layout.warps.depths,
        "kRowTiles": layout.warps.row_tiles,
        "kColumnTiles": layout.warps.column_tiles,
        "kStages": layout.stages,
        "kResidentBlocks": product.resident_by_registers(layout),
        "kGather": f"Gather::{product.gather}",
    }
    if isinstance(product, WeightsProduct):
        constants |= {"kCorrects": product.limbs > 0, "kYGather": f"Gather::{product.y_gather}"}
        return convolution_source("sm80/sm80_weights.cu", problem, types, constants)
    own = {
        "kHasOneChunk": product.chunks(layout) == 1,
        "kFolds": any(band.fold > 1 for band in product.bands),
        "kChannelsLast": problem.channels_last,
        "kOutVector": product.out_vector,
    }
    types["Sum"] = sum_type(problem)
    types["Running"] = "u32" if product.adds_integers else "float"
    types["Staged"] = types["Half" if product.stages_rounded else "Sum"]
    return convolution_source("sm80/sm80_image.cu", problem, types, constants | own)


def _patch(
    conf: ConvSm80Conf, patch: Patch, gather: Gather, bands: Sequence[Band], channels: int, size: Sequence[int]
) -> Any:
    sample_pitch, *pitches = (pitch * PIECE_BYTES for pitch in patch.pitches)
    axes = [
        by_name("PatchAxis", band, extent=patch.extent(i), strip_length=length, size=size[i], pitch=pitches[i])
        for i, (band, length) in enumerate(zip(bands, patch.strip_lengths, strict=True))
    ]
    pieces, width = conf.layout.block_bundles * patch.bundle_pieces, patch.extent(2)
    lines = patch.lines(conf.layout.tiling.box)
    step = best_line_step(pieces * width, lines, conf.threads)
    fields = {"channels": conf.product.g.groups * channels, "bundle_channels": conf.product.bundle_groups * channels}
    fields |= {"piece_pitch": patch.piece_pitch * PIECE_BYTES, "plane_pitch": patch.plane_pitch * PIECE_BYTES}
    fields |= {"near_lanes": pieces, "far_lanes": width, "jobs": pieces * width * step}
    fields["vector_values"] = VECTOR_VALUES.get(gather, 1)
    return by_name("PatchParams", patch, axes=axes, sample_pitch=sample_pitch, lines=lines, line_step=step, **fields)


def _band(band: Band, patch: Patch, axis: int, size: int) -> Any:
    strips, taps = patch.strips[axis], band.taps // (patch.merged_taps if axis == 2 else 1)
    return by_name("Band", band, patch_taps=taps, strips=strips, hop=strips * band.gap // band.step, out_size=size)


def _boxes(conf: ConvSm80Conf) -> dict[str, Any]:
    samples, *box = conf.layout.tiling.box
    boxes = [ceil_div(band.pixels, side) for band, side in zip(conf.product.bands, box, strict=True)]
    step = [conf.splits]  # as a number of samples, and of boxes along each axis
    for count in reversed(boxes):
        step[:1] = divmod(step[0], count)
    each, longer = divmod(conf.layout.tiling.boxes, conf.splits)
    shares = {"box_step": step, "boxes_per_split": each, "longer_splits": longer}
    return {"box_samples": samples, "box": box, "boxes": boxes, **shares}


def _params(problem: Problem, conf: ConvSm80Conf) -> Any:
    g, product, layout, (in_size, out_size) = problem.geometry, conf.product, conf.layout, problem.image_sizes
    outputs, fields = product.outputs, _boxes(conf)
    fields["a"] = _patch(conf, layout.patch, product.gather, product.bands, product.inputs, in_size)
    fields["bands"] = [_band(band, layout.patch, i, out_size[i]) for i, band in enumerate(product.bands)]
    fields["fold_volume"] = math.prod(band.fold for band in product.bands)
    fields["bundle_warps"] = layout.warps.columns // layout.block_bundles
    fields |= {"column_tiles": product.column_tiles(layout), "bundle_columns": product.bundle_columns(layout)}
    fields |= {"group_outputs": outputs, "bundle_outputs": product.bundle_groups * outputs}
    fields |= {"output_channels": g.groups * outputs, "filter_size": g.columns, "part_pitch": part_pitch(g)}
    fields |= {"chunks": product.chunks(layout), "chunk_steps": product.chunk_steps(layout)}
    fields |= {"stage_pitch": product.stage_bytes(layout), "tables": product.tables_offset(layout)}
    if not isinstance(product, WeightsProduct):
        return by_name("Sm80Params", conf, **fields, weight_steps=product.weight_steps(layout), y=None, row_tiles=None)
    assert layout.y_patch is not None
    each_pixel = [band._replace(step=1, first=0, gap=0) for band in product.bands]
    y = _patch(conf, layout.y_patch, product.y_gather, each_pixel, outputs, out_size)
    return by_name("Sm80Params", conf, **fields, weight_steps=None, y=y, row_tiles=product.row_tiles(layout))


def build(problem: Problem, conf: ConvSm80Conf, device: CudaDevice) -> Kernel:
    headers.declare("sm80/params.h")
    warps, reduce = conf.layout.warps, "weights_reduce" if conf.layout.y_patch else None
    # Plans that differ in shared memory share the kernel, so it is allowed the most.
    most = device.facts.shared_bytes - conf.static_bytes
    kernels = load_kernels(device, source(problem, conf), conf, "sm80_gemm", reduce, most)
    sizes = {"warp_columns": 8 * warps.column_tiles, "parts": conf.splits * warps.depths}
    own = abi.new("Sm80Conf", conf.product, params=_params(problem, conf), **sizes)
    return CudaKernel(problem, conf, device, "sm80", own, kernels)
