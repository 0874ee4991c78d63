"""Plans `cuda:sm80`, which runs `mma.sync` over patches of the image in shared memory."""

import math
from dataclasses import dataclass, field
from typing import Any

from convprim_conf.planning import AMPERE_AND_LATER, Gpu, require
from convprim_conf.problem import Problem
from convprim_conf.runtime import WORKING_BYTES, book, working_room
from convprim_gpu.common import limits
from convprim_gpu.common.conf import CudaConf
from convprim_gpu.common.limbs import limb_count, limb_products
from convprim_gpu.common.waves import reducing_seconds, splits_to_fill
from convprim_gpu.common.weights import part_bytes, plain_format, plain_strides, with_derived
from convprim_gpu.rates import rates_of
from convprim_gpu.reductions.bias_gradient import plan_bias_gradient
from convprim_gpu.sm80 import costs
from convprim_gpu.sm80.bands import bundle_groups
from convprim_gpu.sm80.image import ImageProduct
from convprim_gpu.sm80.product import Layout, Product
from convprim_gpu.sm80.weights import WeightsProduct

MMA_FLOPS = 2 * 16 * 8 * 16
MAX_FOLD = 1024
MAX_REACH = 2**20


@dataclass(frozen=True, kw_only=True)
class ConvSm80Conf(CudaConf):
    product: ImageProduct | WeightsProduct = field(compare=False)
    layout: Layout
    splits: int
    static_bytes: int = field(repr=False)


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm80Conf:
    g = problem.geometry
    AMPERE_AND_LATER.require(gpu)
    limits.require_tensor_core_types(problem)
    reach = max(taps * dilation + stride for taps, dilation, stride in zip(g.taps, g.dilation, g.stride, strict=True))
    counts = (g.batch, max(g.x_pixels, g.y_pixels) >> 8, g.columns, g.y_channels)
    require(limits.has_narrow_coordinates(g, *counts) and reach <= MAX_REACH, "indexes with 32 bits")
    require(math.prod(problem.phases) <= MAX_FOLD, f"takes up to {MAX_FOLD} phases of a stride")
    conf = (_plan_weights if problem.pass_ == "backward_weights" else _plan_image)(problem, gpu, limit)
    require(conf.blocks <= limits.MAX_BLOCKS, "needs more thread blocks than CUDA can launch")
    return conf


def least_seconds(problem: Problem, gpu: Gpu) -> float:
    """No plan beats this, which is much quicker to find."""
    bundled = bundle_groups(problem.geometry)
    inputs, outputs = (bundled * count for count in problem.gemm_channels)
    # Narrow bundles are spared the reckoning of their folds.
    is_plain = inputs >= limits.PIECE_VALUES <= outputs and not problem.has_phases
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
    if product.is_channels_first and layout.patch.lines(layout.tiling.box) == 1:
        cycles *= rates_of(product.gpu).sm80_one_line_slowdown
    return costs.seconds(product.gpu, cycles, product.problem.image_bytes, product.run_bytes(layout))


def _conf(product: ImageProduct | WeightsProduct, layout: Layout, **own: Any) -> ConvSm80Conf:
    return ConvSm80Conf(
        product=product,
        layout=layout,
        threads=32 * layout.warps.total,
        shared_bytes=product.shared_bytes(layout),
        static_bytes=product.static_bytes(layout),
        packed_strides=plain_strides(product.problem),
        **own,
    )


def _plan_image(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm80Conf:
    product = ImageProduct(problem, gpu)
    choices = [(_seconds(product, own, product.cycles(own, count)), own, count) for own, count in _fitting(product)]
    seconds, layout, resident = gpu.pick(choices)
    splits, warps, column_tiles = product.splits(layout, resident), layout.warps, product.column_tiles(layout)
    # The kernel fetches up to two steps ahead, so there are two to spare.
    derived_bytes = (product.weight_steps(layout) + 2) * product.planes * warps.column_tiles * 256
    links = [(own.taps, own.fold, own.first_reach, own.reach_per_fold, own.reach_per_tap) for own in product.bands]
    columns = (warps.column_tiles, column_tiles * warps.columns, product.bundle_columns(layout))
    form = (product.limbs, links, problem.dilation, (*columns, layout.patch.bundle_pieces))
    name = f"{problem.kernel_pass} fragments {form}{problem.weights_adjustment}"
    copy = plain_format(problem)._replace(holds_zero_point=True)
    packed_format, derived_offset = with_derived(problem, copy, name, derived_bytes)
    seconds, scratch = max(seconds, rates_of(gpu).sm80_host_seconds), book({}, unpacked={"derived": derived_bytes})
    own = {"blocks": splits * column_tiles, "splits": splits, "derived_offset": derived_offset}
    return _conf(product, layout, seconds=seconds, scratch=scratch, packed_format=packed_format, **own)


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
    seconds, layout, splits = gpu.pick(choices)
    partial_bytes = splits * layout.warps.depths * part_bytes(problem.geometry)
    require(limit is not None or partial_bytes <= WORKING_BYTES, limits.TOO_MANY_PARTS)
    scratch, blocks = book({"partials": partial_bytes, "bias_sums": bias_bytes}), product.tiles(layout) * splits
    own = {"blocks": blocks, "splits": splits, "bias_parts": bias_parts}
    return _conf(product, layout, seconds=seconds, scratch=scratch, packed_format=None, **own)
