"""Plans `cuda:sm90`: the tile and the split of the depth that the cost model expects to be fastest."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from convprim_conf.planning import HOPPER, Declined, Gpu, Penalty, require
from convprim_conf.problem import BYTES, FLOAT32, HALVES, Problem, ceil_div, nbytes, round_up
from convprim_conf.runtime import WORKING_BYTES, working_room
from convprim_gpu.common.conf import CudaConf
from convprim_gpu.common.limbs import limb_count, limb_products
from convprim_gpu.common.limits import PIECE_BYTES, PIECE_VALUES, TOO_MANY_PARTS, require_tensor_core_types
from convprim_gpu.common.weights import REDUCE_VECTOR, part_bytes
from convprim_gpu.hopper.tma import LINE_ALIGNMENT, WARPGROUP, pixel_bytes
from convprim_gpu.rates import rates_of
from convprim_gpu.reductions.bias_gradient import plan_bias_gradient
from convprim_gpu.sm90 import tiles, walks
from convprim_gpu.sm90.memory import book_scratch, can_pad_weights, has_adjacent_channels, weights_format
from convprim_gpu.sm90.patches import Patches, patches_of
from convprim_gpu.sm90.schedules import Schedule, Scheduler
from convprim_gpu.sm90.tiles import LIMB_TILES, TILES, Operands, Store, Tile
from convprim_gpu.sm90.windows import Axis

PADS_TOO_FAR = "would pad its copies past the default bound on scratch"
LIKE_PLAN_HANDICAP = 1.1  # tuning learns more from another way's best plan than from one way's next
LEAST_COPY_BYTES = 4  # of `cp.async`
LEAST_COPIED_PLANE_BYTES = 64  # below it, a warp's copies would use little of each sector
LAST_RESORT_PENALTY = 99  # times the time of its kernel


@dataclass(frozen=True)
class ConvSm90Conf(CudaConf):
    schedule: Schedule
    operands: Operands
    stages: int
    slide: int  # how far the taps along w reach into one load, or 0
    padded_plane: int  # a sample's pixels in whole loads, or 0 unless the images are read as planes
    reduces: bool
    reads_unpadded_weights: bool
    patch_steps: tuple[int, ...] | None  # if the plan is that of the product of patches
    windows: tuple[Axis, ...] = field(repr=False)


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm90Conf:
    HOPPER.require(gpu)
    require_tensor_core_types(problem)
    require(problem.src.dtype not in BYTES or not problem.transposed, "takes 8-bit inputs only if not transposed")
    ranked, reasons = [], []
    for (patches, operands), place in itertools.product(_ways(problem), range(gpu.runner_up + 1)):
        try:
            conf = _plan(problem, patches, operands, replace(gpu, runner_up=place), limit)
            excess = 0 if limit is None else max(0, conf.scratch.nbytes - limit)
            ranked.append(((excess, conf.cost * LIKE_PLAN_HANDICAP**place), conf))
        except Declined as reason:
            reasons.append(reason)
    if not ranked:
        raise reasons[0 if patches_of(problem) else -1]  # of the way with the widest limits
    return gpu.pick(ranked, lambda entry: entry[0])[1]


def _ways(problem: Problem) -> Iterator[tuple[Patches | None, Operands]]:
    if patches := patches_of(problem):
        yield patches, _operands(patches.product)
    for copy_bytes in _plane_loaders(problem):
        yield None, _operands(problem, planar=True)._replace(copy_bytes=copy_bytes)
    plain = _operands(problem)
    if copy_bytes := _pixel_copy_bytes(problem, plain):
        yield None, plain._replace(copy_bytes=copy_bytes)
    yield None, plain
    # Half lines spare the products of a last line that is half zeros.
    ends_early = 0 < problem.gemm_channels[0] % plain.depth <= plain.depth // 2
    if ends_early and plain.depth * plain.itemsize == tiles.LINE_BYTES and not (plain.limbs or plain.sums_pixels):
        yield None, plain._replace(depth=plain.depth // 2)


def _plane_loaders(problem: Problem) -> Iterator[int]:
    """The ways to read channels-first images where they are: 0 for TMA, or the bytes that a thread copies at once."""
    g, size = problem.geometry, walks.plane_bytes(problem)
    if problem.channels_last or not g.is_pointwise or g.groups > 1 or problem.src.dtype in BYTES:
        return
    if size % LINE_ALIGNMENT == 0:
        yield 0
    straddles = size % tiles.LINE_BYTES > 0  # or else TMA is at its best
    if straddles and size % LEAST_COPY_BYTES == 0 and size >= LEAST_COPIED_PLANE_BYTES:
        yield math.gcd(size, PIECE_BYTES)


def _pixel_copy_bytes(problem: Problem, operands: Operands) -> int:
    """What a thread copies at once where TMA can't reach a pointwise layer's pixels, or 0."""
    g, sizes = problem.geometry, pixel_bytes(problem)
    read = {"forward": "x", "backward_data": "y", "backward_weights": "xy"}[problem.kernel_pass]
    size = math.gcd(LINE_ALIGNMENT, *(sizes[name] for name in read))
    needs_tma = operands.itemsize != 2 and not operands.limbs  # to round to tf32, or for 8-bit values
    suits = has_adjacent_channels(problem) and g.is_pointwise and g.groups == 1 and not needs_tma
    return size if suits and LEAST_COPY_BYTES <= size < LINE_ALIGNMENT else 0


def _plan(layer: Problem, patches: Patches | None, operands: Operands, gpu: Gpu, limit: int | None) -> ConvSm90Conf:
    problem = patches.product if patches else layer
    g, rates = problem.geometry, rates_of(gpu)
    operands = operands._replace(pads_weights=not patches and can_pad_weights(problem, operands, limit))
    plain, sliding = walks.walk(problem, operands, slides=False), walks.sliding_walk(problem, operands)
    walks.require_addressable(problem, operands, (sliding or plain).gemm)
    stages_gradient, gradient_seconds = _gradient_staging(layer, patches, gpu, limit)
    weights = weights_format(problem, operands, patches, stages_gradient)
    stores = functools.partial(_stores, problem, operands, patches, limit)

    scratch, copies = book_scratch(problem, operands, patches, stores(TILES[0])[0], weights, {})
    padding_bytes = sum(max(0, size - nbytes(getattr(layer, name))) for name, size in copies.items())
    # 16-bit problems may pass the default bound, but only as a last resort.
    is_bounded = limit is not None or padding_bytes <= WORKING_BYTES // 2
    require(is_bounded or operands.itemsize == 2, PADS_TOO_FAR)
    room = working_room(limit) - (min(padding_bytes, WORKING_BYTES // 2) if limit is None else scratch.nbytes)
    bias_parts, bias_bytes = plan_bias_gradient(layer, gpu, room)
    limb_bytes, splitting_seconds = _splitting_ahead(problem, operands, gpu, room - bias_bytes)
    operands = operands._replace(splits_ahead=limb_bytes > 0)
    most_parts = (room - bias_bytes - limb_bytes) // part_bytes(g) if operands.sums_pixels else 1
    require(most_parts > 0 or limit is not None or not operands.splits_b, TOO_MANY_PARTS)

    takes_tails = g.groups == 1 and g.x_channels % REDUCE_VECTOR == 0
    scheduler = Scheduler(operands, gpu, _moved_bytes(problem), part_bytes(g), most_parts, takes_tails)
    choices = [
        (schedule, walk)
        for tile in (LIMB_TILES if operands.limbs else TILES)
        if operands.suits(tile) and (walk := (most_parts > 0 and sliding) if tile.slides else plain)
        for store in stores(tile)
        for schedule in scheduler.schedules(walk.gemm, tile, store)
    ]
    require(bool(choices), "has no tile for this problem")
    schedule, walk = gpu.pick(choices, lambda choice: choice[0].seconds)
    tile, reduces = schedule.tile, schedule.parts > 1 or operands.needs_reducing(schedule.tile)
    always = {"partials": reduces * schedule.parts * part_bytes(g), "y_limbs": limb_bytes, "bias_sums": bias_bytes}
    # Unpacked weights that TMA can reach where they are get their padding only if that repays the copy.
    is_reachable = g.x_channels * operands.itemsize % LINE_ALIGNMENT == 0
    if weights.zeros and problem.kernel_pass == "forward" and is_reachable:
        padding_seconds = rates.launch_seconds + _copying_seconds(weights.copy_bytes, rates.sm90_padding_passes, gpu)
        weights = weights._replace(reads_unpadded=scheduler.saving_by_padding(walk.gemm, schedule) < padding_seconds)
    if any(always.values()) or schedule.store == "by_runs" or weights.reads_unpadded:
        scratch, copies = book_scratch(problem, operands, patches, schedule.store, weights, always)

    stages = schedule.laps * walk.gemm.steps or operands.stages(tile, schedule.store, gpu.shared_bytes)
    idle = gpu.multiprocessors % (ceil_div(walk.gemm.columns, tile.columns) if schedule.laps else tile.blocks)
    deriving = rates.launch_seconds * (weights.derived_bytes > 0)
    passes = rates.sm90_padding_passes if has_adjacent_channels(problem) else rates.sm90_reorder_passes
    copying = sum(
        _copying_seconds(size, rates.sm90_patch_passes if patches and name == "x" else passes, gpu)
        for name, size in copies.items()
    )
    return ConvSm90Conf(
        seconds=schedule.seconds + splitting_seconds + deriving + copying + gradient_seconds,
        scratch=scratch,
        packed_format=weights.packed_format,
        penalty=None if is_bounded else Penalty(LAST_RESORT_PENALTY * schedule.seconds, PADS_TOO_FAR),
        schedule=schedule,
        operands=operands,
        stages=stages,
        blocks=min(gpu.multiprocessors - idle, schedule.tiles // schedule.tiles_per_turn) * schedule.shares,
        threads=(1 + operands.splits_b + tile.consumers) * WARPGROUP,
        shared_bytes=operands.fixed_bytes(tile, schedule.store) + stages * operands.stage_bytes(tile),
        slide=walks.slide(problem) * tile.slides,
        padded_plane=walks.padded_plane(problem, operands),
        reduces=reduces,
        reads_unpadded_weights=weights.reads_unpadded,
        patch_steps=patches and patches.steps,
        windows=walk.windows,
        packed_strides=weights.strides,
        packed_zeros=weights.zeros,
        derived_offset=weights.derived_offset,
        bias_parts=bias_parts,
    )


def least_seconds(problem: Problem, gpu: Gpu) -> float:
    """No plan beats this, which is much quicker to find."""
    g, (channels, columns) = problem.geometry, problem.gemm_channels
    if problem.src.dtype not in (FLOAT32, *HALVES) or g.groups > 1 or patches_of(problem):
        return 0.0
    padding = round_up(channels, 16) / channels * round_up(columns, 32) / columns
    return rates_of(gpu).launch_seconds + _multiplying_seconds(problem, gpu, 0) * padding


def _multiplying_seconds(problem: Problem, gpu: Gpu, limbs: int) -> float:
    rate = rates_of(gpu).sm90_flops_per_cycle * gpu.multiprocessors * gpu.clock_hz
    return problem.least_flops * limb_products(limbs) / rate


def _copying_seconds(size: int, passes: float, gpu: Gpu) -> float:
    return rates_of(gpu).sm90_copy_start_seconds + passes * size / gpu.bytes_per_second


def _gradient_staging(problem: Problem, patches: Patches | None, gpu: Gpu, limit: int | None) -> tuple[bool, float]:
    """Whether the weights' gradient goes by way of a copy, and the seconds that its layout adds either way."""
    g, rates = problem.geometry, rates_of(gpu)
    suits = patches.suits_weights if patches else g.tap_count == 1 or not problem.weights_layout.endswith("X")
    if problem.pass_ != "backward_weights" or suits:
        return False, 0.0
    copying = _copying_seconds(4 * g.weight_count, rates.sm90_reorder_passes, gpu)
    scattering = g.weight_count * rates.scattered_store_cycles / (gpu.multiprocessors * gpu.clock_hz)
    return (True, copying) if patches or (limit is None and copying < scattering) else (False, scattering)


def _splitting_ahead(problem: Problem, operands: Operands, gpu: Gpu, room: int) -> tuple[int, float]:
    """The bytes of y's limbs and the seconds to make them, where that beats splitting y anew for each tile."""
    g = problem.geometry
    maps_y = problem.channels_last and not operands.copy_bytes
    if not (operands.splits_b and operands.limbs == 3 and maps_y and g.y_channels % 64 == 0):
        return 0, 0.0
    size, rates = nbytes(problem.y) * operands.limbs // 2, rates_of(gpu)
    moving = rates.sm90_splitting_ahead_slowdown * (nbytes(problem.y) + size) / gpu.bytes_per_second
    seconds = rates.sm90_splitting_ahead_seconds + moving
    multiplying = _multiplying_seconds(problem, gpu, operands.limbs)
    pays = seconds < multiplying * (rates.sm90_splitting_b_slowdown - 1) and size + part_bytes(g) <= room * 2 // 3
    return (size, seconds) if pays else (0, 0.0)


def _operands(problem: Problem, *, planar: bool = False) -> Operands:
    sizes, limbs = (problem.src.dtype.itemsize, problem.result.dtype.itemsize), limb_count(problem)
    full = tiles.LINE_BYTES // sizes[0]
    operands = Operands(*sizes, limbs, full, problem.pass_ == "backward_weights", planar)
    if operands.sums_pixels or limbs == 3 or (limbs and planar):
        return operands
    # float32 that may be rounded goes in as tf32, which wgmma takes only with the depth along the lines.
    channels = problem.gemm_channels[0]
    halves = channels <= full // 2 or (problem.groups > 1 and channels % full > 0)
    return operands._replace(limbs=0, depth=full // 2 if halves else full)


def _moved_bytes(problem: Problem) -> int:
    """A stride longer than the filter leaves part of x unread."""
    g = problem.geometry
    touched = math.prod(map(min, g.taps, g.stride)) / math.prod(g.stride)
    x_bytes = int(nbytes(problem.x) * (1 if problem.kernel_pass == "backward_data" else touched))
    return x_bytes + nbytes(problem.y) + nbytes(problem.weights)


def _stores(
    problem: Problem, operands: Operands, patches: Patches | None, limit: int | None, tile: Tile
) -> list[Store]:
    """The ways to store this tile. The first needs the same scratch whatever the tile."""
    channels, columns = problem.gemm_channels
    if operands.sums_pixels:
        takes_lines = not (operands.limbs or tile.slides or channels % PIECE_VALUES)
        return ["by_element", "by_lines"] if takes_lines else ["by_element"]
    fills_pieces, has_gaps = columns * operands.result_itemsize % LINE_ALIGNMENT == 0, problem.has_phases or tile.slides
    if not (has_adjacent_channels(problem) or (patches and problem.kernel_pass == "backward_data")):
        # A phase would write every other element of a plane, so it goes by way of a channels-last copy.
        return ["by_lines" if problem.has_phases and fills_pieces and limit is None else "by_planes"]
    usual: Store = "by_element" if not fills_pieces else "by_lines" if has_gaps else "by_tma"
    return [usual, "by_runs"] if problem.groups == 1 and columns <= tile.columns and not has_gaps else [usual]
