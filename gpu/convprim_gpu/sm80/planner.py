"""Plans `cuda:sm80`, which runs `mma.sync` over patches of the image in shared memory."""

import math
from dataclasses import dataclass, field
from typing import Any

from convprim_conf.planning import AMPERE_AND_LATER, Conf, Gpu, require
from convprim_conf.problem import Box, Problem
from convprim_conf.runtime import WORKING_BYTES, book, working_room
from convprim_gpu.common.limbs import limb_count, limb_products
from convprim_gpu.common.limits import MAX_BLOCKS, MAX_NARROW_COORDINATE, coordinate_bound, require_tensor_core_types
from convprim_gpu.common.waves import reducing_seconds, splits_to_fill
from convprim_gpu.common.weights import part_bytes, plain_format, plain_strides, with_derived
from convprim_gpu.rates import rates_of
from convprim_gpu.reductions.bias_gradient import plan_bias_gradient
from convprim_gpu.sm80 import costs
from convprim_gpu.sm80.bands import PIECE_VALUES, Band, bundle_groups
from convprim_gpu.sm80.image import ImageProduct
from convprim_gpu.sm80.patches import Gather, Patch
from convprim_gpu.sm80.product import Layout, Product, Warps
from convprim_gpu.sm80.weights import WeightsProduct

MMA_FLOPS = 2 * 16 * 8 * 16
MAX_FOLD = 512
MAX_REACH = 2**20


@dataclass(frozen=True, kw_only=True)
class ConvSm80Conf(Conf):
    warps: Warps
    box: Box
    stages: int
    bundle_groups: int
    block_bundles: int
    chunks: int
    blocks: int
    shared_bytes: int
    limbs: int
    gather: Gather
    splits: int
    bands: tuple[Band, ...] = field(repr=False)
    patch: Patch = field(repr=False)
    stage_bytes: int = field(repr=False)
    tables: int = field(repr=False)
    bundle_columns: int = field(repr=False)
    column_tiles: int = field(repr=False)
    chunk_steps: int = field(repr=False)
    resident_blocks: int = field(repr=False)
    static_bytes: int = field(repr=False)
    packed_strides: tuple[int, ...] = field(repr=False)
    # Forward and backward-data only.
    out_vector: int | None = None
    stages_rounded: bool | None = None
    adds_integers: bool | None = None
    derived_offset: int | None = None
    # Backward-weights only.
    y_patch: Patch | None = field(default=None, repr=False)
    y_gather: Gather | None = None
    row_tiles: int | None = None
    bias_parts: int | None = None


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm80Conf:
    g = problem.geometry
    AMPERE_AND_LATER.require(gpu)
    require_tensor_core_types(problem)
    reach = max(taps * dilation + stride for taps, dilation, stride in zip(g.taps, g.dilation, g.stride, strict=True))
    counts = (coordinate_bound(g), g.batch, max(g.x_pixels, g.y_pixels) >> 8, g.columns, g.y_channels)
    require(max(counts) < MAX_NARROW_COORDINATE and reach <= MAX_REACH, "indexes with 32 bits")
    require(
        problem.kernel_pass != "backward_data" or math.prod(g.stride) <= MAX_FOLD,
        f"takes up to {MAX_FOLD} phases of a stride",
    )
    conf = (_plan_weights if problem.pass_ == "backward_weights" else _plan_image)(problem, gpu, limit)
    require(conf.blocks <= MAX_BLOCKS, "needs more thread blocks than CUDA can launch")
    return conf


def least_seconds(problem: Problem, gpu: Gpu) -> float:
    """No plan beats this, which is much quicker to find."""
    bundled = bundle_groups(problem.geometry)
    inputs, outputs = (bundled * count for count in problem.gemm_channels)
    # Narrow bundles are spared the reckoning of their folds.
    is_plain = inputs >= PIECE_VALUES <= outputs and not problem.has_phases
    limbs = limb_count(problem)
    mmas = problem.least_flops / MMA_FLOPS * (bundled if is_plain else 1)
    reads = is_plain * mmas * max(1, limbs) * 4 / min(4, outputs / 4 if outputs > 8 else 1)
    cycles = math.hypot(*costs.busy_cycles(mmas * limb_products(limbs), reads, rates_of(gpu)))
    reducing = rates_of(gpu).launch_seconds * (problem.pass_ == "backward_weights")
    return costs.seconds(gpu, cycles / gpu.multiprocessors, problem.image_bytes, math.inf) + reducing


def _fitting(product: Product) -> list[tuple[Layout, int]]:
    """The layouts that fit, each with the blocks that a multiprocessor holds."""
    found = [(layout, resident) for layout in product.layouts() if (resident := product.resident(layout))]
    require(bool(found), "the filter's patch is too large for shared memory")
    return found


def _seconds(product: Product, layout: Layout, cycles: float) -> float:
    return costs.seconds(product.gpu, cycles, product.problem.image_bytes, product.run_bytes(layout))


def _shared_fields(product: Product, layout: Layout) -> dict[str, Any]:
    return {
        "warps": layout.warps,
        "box": layout.tiling.box,
        "stages": layout.stages,
        "bundle_groups": product.bundle_groups,
        "block_bundles": layout.block_bundles,
        "chunks": product.chunks(layout),
        "shared_bytes": product.shared_bytes(layout),
        "limbs": product.limbs,
        "gather": product.gather,
        "bands": product.bands,
        "patch": layout.patch,
        "stage_bytes": product.stage_bytes(layout),
        "tables": product.tables_offset(layout),
        "bundle_columns": product.bundle_columns(layout),
        "column_tiles": product.column_tiles(layout),
        "resident_blocks": product.resident_by_registers(layout),
        "static_bytes": product.static_bytes(layout),
        "packed_strides": plain_strides(product.problem),
    }


def _plan_image(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm80Conf:
    product = ImageProduct(problem, gpu)
    seconds, layout, resident = min(
        (_seconds(product, layout, product.cycles(layout, resident)), layout, resident)
        for layout, resident in _fitting(product)
    )
    splits = product.splits(layout, resident)
    warps, fields = layout.warps, _shared_fields(product, layout)
    chunk_steps = product.chunk_tiles(layout.patch.bundle_pieces)
    # The kernel fetches up to two steps ahead, so there are two to spare.
    steps = fields["column_tiles"] * warps.columns * fields["chunks"] * chunk_steps + 2
    derived_bytes = steps * product.planes * warps.column_tiles * 256
    links = [
        (band.taps, band.fold, band.first_reach, band.reach_per_fold, band.reach_per_tap) for band in product.bands
    ]
    shape = (
        warps.column_tiles,
        fields["column_tiles"] * warps.columns,
        fields["bundle_columns"],
        layout.patch.bundle_pieces,
    )
    name = (
        f"{problem.kernel_pass} fragments {product.limbs, links, problem.dilation, shape}{problem.weights_adjustment}"
    )
    copy = plain_format(problem)._replace(holds_zero_point=True)
    packed_format, derived_offset = with_derived(problem, copy, name, derived_bytes)
    return ConvSm80Conf(
        seconds=max(seconds, rates_of(gpu).sm80_host_seconds),
        scratch=book({}, unpacked={"derived": derived_bytes}),
        packed_format=packed_format,
        blocks=splits * fields["column_tiles"],
        splits=splits,
        chunk_steps=chunk_steps,
        out_vector=product.out_vector,
        adds_integers=product.adds_integers,
        stages_rounded=product.stages_rounded,
        derived_offset=derived_offset,
        **fields,
    )


def _plan_weights(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm80Conf:
    product = WeightsProduct(problem, gpu)
    room = working_room(limit)
    bias_parts, bias_bytes = plan_bias_gradient(problem, gpu, room)
    choices = []
    for layout, resident in _fitting(product):
        split_bytes = layout.warps.depths * part_bytes(problem.geometry)
        most = min(layout.tiling.boxes, (room - bias_bytes) // split_bytes)
        for splits in {splits_to_fill(waves, product.tiles(layout), most, gpu) for waves in (1, resident)}:
            seconds = _seconds(product, layout, product.cycles(layout, resident, splits))
            choices.append((seconds + reducing_seconds(splits * split_bytes, gpu), layout, splits))
    seconds, layout, splits = min(choices)
    partial_bytes = splits * layout.warps.depths * part_bytes(problem.geometry)
    require(
        limit is not None or partial_bytes <= WORKING_BYTES, "its partial sums would pass the default bound on scratch"
    )
    return ConvSm80Conf(
        seconds=seconds,
        scratch=book({"partials": partial_bytes, "bias_sums": bias_bytes}),
        packed_format=None,
        blocks=product.tiles(layout) * splits,
        chunk_steps=product.box_steps(layout),
        y_patch=layout.y_patch,
        y_gather=product.y_gather,
        row_tiles=product.row_tiles(layout),
        splits=splits,
        bias_parts=bias_parts,
        **_shared_fields(product, layout),
    )
