"""Plans `cuda:sm90`: the tile and the split of the depth that the cost model expects to be fastest."""

import contextlib
import math
from dataclasses import dataclass, field

from convprim.conf import sm90_tiles
from convprim.conf.cuda_bias import plan_bias_gradient
from convprim.conf.cuda_weights import part_bytes
from convprim.conf.dtypes import BYTES, FLOAT32, HALVES
from convprim.conf.geometry import ceil_div, round_up
from convprim.conf.limbs import limb_count
from convprim.conf.machine import Gpu
from convprim.conf.plan import Conf, Declined, require
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import WORKING_BYTES
from convprim.conf.sm90_memory import book_scratch, image_bytes, weights_format
from convprim.conf.sm90_tiles import (
    LAUNCH_SECONDS,
    LIMB_TILES,
    LINE_ALIGNMENT,
    LINE_BYTES,
    MOST_SLIDE,
    SLAB_ROWS,
    SLIDING_TAPS,
    TILES,
    Gemm,
    Operands,
    Schedule,
    Store,
    Tile,
)
from convprim.conf.spec import nbytes
from convprim.conf.tma_windows import Axis, windows

CAPABILITY = (9, 0)
MAX_STAGES = 8
MAX_INDEX = 2**31 - 2**10


@dataclass(frozen=True)
class ConvSm90Conf(Conf):
    tile: Tile
    limbs: int
    stage_depth: int
    stages: int
    tiles: int
    tiles_per_turn: int
    blocks: int
    threads: int
    shared_bytes: int
    store: Store
    splits: int
    slide: int
    reduces: bool
    windows: tuple[Axis, ...] = field(repr=False)
    packed_strides: tuple[int, ...]
    derived_offset: int | None
    bias_parts: int | None


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm90Conf:
    require(gpu.capability == CAPABILITY, f"needs a Hopper GPU, which {gpu.name} is not")
    require(problem.src.dtype in (FLOAT32, *HALVES, *BYTES), f"has no tensor-core form of {problem.src.dtype}")
    require(problem.src.dtype not in BYTES or not problem.transposed, "takes 8-bit inputs only if not transposed")
    operands, stores = _operands(problem), {slides: _store(problem, slides, limit) for slides in (False, True)}
    axes = _windows(problem)
    gemms = {slides: _as_gemm(problem, operands, own, slides) for slides, own in axes.items()}
    _require_addressable(problem, operands, gemms[max(gemms)])
    weights = weights_format(problem, operands)

    bare, copies = book_scratch(problem, stores[False], weights, {})
    padding_bytes = sum(padded - plain for padded, plain in copies)
    # For compatibility, 16-bit problems may pass the default bound, but only as a last resort.
    is_bounded = limit is not None or padding_bytes <= WORKING_BYTES // 2
    require(is_bounded or operands.itemsize == 2, "would pad its copies past the default bound on scratch")
    room = (WORKING_BYTES - min(padding_bytes, WORKING_BYTES // 2) if limit is None else limit - bare.nbytes) - 512
    bias_parts, bias_bytes = plan_bias_gradient(problem, gpu, room)
    split_bytes = part_bytes(problem.geometry)
    most_splits = (room - bias_bytes) // split_bytes if operands.across_lines else 1
    require(
        most_splits > 0 or limit is not None or not operands.splits_b,
        "its partial sums would pass the default bound on scratch",
    )
    moved_bytes = _moved_bytes(problem)

    def partial_bytes(schedule: Schedule) -> int:
        return schedule.splits * split_bytes * (schedule.splits > 1 or operands.needs_reducing(schedule.tile))

    def seconds(schedule: Schedule) -> float:
        slides = schedule.tile.slides
        cycles = sm90_tiles.cycles(gemms[slides], operands, schedule, stores[slides], gpu)
        return sm90_tiles.seconds(gpu, cycles, moved_bytes, partial_bytes(schedule))

    schedules = [
        Schedule(tile, splits, tiles_per_turn)
        for tile in (LIMB_TILES if operands.limbs else TILES)
        if operands.suits(tile) and (not tile.slides or (True in gemms and most_splits > 0))
        for splits in _useful_splits(gemms[tile.slides], tile, gpu, most_splits)
        for tiles_per_turn in {1, gemms[False].phases}
    ]
    require(bool(schedules), "has no tile for this problem")
    tile, splits, tiles_per_turn = schedule = min(schedules, key=seconds)
    store, tiles = stores[tile.slides], gemms[tile.slides].tiles(tile) * splits
    scratch, _ = book_scratch(problem, store, weights, {"partials": partial_bytes(schedule), "bias_sums": bias_bytes})

    # Room to align the stages, three barriers for each, and two outgoing slabs for each consumer.
    fixed_bytes = 1024 + 24 * MAX_STAGES + (store != "by_element") * tile.consumers * 2 * SLAB_ROWS * LINE_BYTES
    stages = min(MAX_STAGES, (gpu.shared_bytes - fixed_bytes) // operands.stage_bytes(tile))
    return ConvSm90Conf(
        seconds=seconds(schedule) * (1 if is_bounded else 100)
        + LAUNCH_SECONDS * (weights.derived_bytes > 0)
        + sum(LAUNCH_SECONDS + 2.6 * size / gpu.bytes_per_second for size, _ in copies),
        scratch=scratch,
        packed_format=weights.packed_format,
        tile=tile,
        limbs=operands.limbs,
        stage_depth=operands.depth,
        stages=stages,
        tiles=tiles,
        tiles_per_turn=tiles_per_turn,
        blocks=min(gpu.multiprocessors, tiles // tiles_per_turn),
        threads=(1 + operands.splits_b + tile.consumers) * 128,
        shared_bytes=fixed_bytes + stages * operands.stage_bytes(tile),
        store=store,
        splits=splits,
        slide=_slide(problem) * tile.slides,
        reduces=partial_bytes(schedule) > 0,
        windows=axes[tile.slides],
        packed_strides=weights.strides,
        derived_offset=weights.derived_offset,
        bias_parts=bias_parts,
    )


def _operands(problem: Problem) -> Operands:
    itemsize, limbs = problem.src.dtype.itemsize, limb_count(problem)
    full = LINE_BYTES // itemsize
    if problem.pass_ == "backward_weights":
        return Operands(itemsize, limbs, full, True)
    if limbs == 3:
        return Operands(itemsize, limbs, full, False)
    # float32 that may be rounded goes in as tf32, which wgmma takes only with the depth along the lines.
    channels = problem.gemm_channels[0]
    halves = channels <= full // 2 or (problem.groups > 1 and channels % full > 0)
    return Operands(itemsize, 0, full // 2 if halves else full, False)


def _moved_bytes(problem: Problem) -> int:
    """A stride longer than the filter leaves part of x unread."""
    g = problem.geometry
    touched = math.prod(map(min, g.taps, g.stride)) / math.prod(g.stride)
    return int(nbytes(problem.x) * (1 if problem.kernel_pass == "backward_data" else touched)) + nbytes(problem.y)


def _slide(problem: Problem) -> int:
    return (SLIDING_TAPS - 1) * problem.dilation[-1]


def _windows(problem: Problem) -> dict[bool, tuple[Axis, ...]]:
    """Without sliding taps, and with them if the problem has three that are close together."""
    g, backward = problem.geometry, problem.kernel_pass == "backward_data"
    found = {False: windows(g, problem.rank, backward)}
    if g.taps[2] == SLIDING_TAPS and g.stride[2] == 1 and not problem.has_phases and _slide(problem) <= MOST_SLIDE:
        with contextlib.suppress(Declined):
            found[True] = windows(g, problem.rank, backward, _slide(problem))
    return found


def _as_gemm(problem: Problem, operands: Operands, axes: tuple[Axis, ...], slides: bool) -> Gemm:
    g, width = problem.geometry, operands.chunk_channels
    channels, columns = problem.gemm_channels
    pixels, phases = g.batch * math.prod(axis.pixels for axis in axes), math.prod(axis.phases for axis in axes)
    chunks = math.prod(sum(own.number for own in axis.taps) for axis in axes) * ceil_div(channels, width)
    if operands.across_lines:
        steps = ceil_div(pixels, operands.depth)
        return Gemm(g.groups, 1, chunks * width, columns, steps, steps, 0, min(channels, columns) < width)
    longest = math.prod(max(own.number for own in axis.taps) for axis in axes) * ceil_div(channels, width)
    taps, wasted_rows = (SLIDING_TAPS, _slide(problem)) if slides else (1, 0)
    return Gemm(g.groups, phases, pixels, columns, chunks // taps, longest // taps, wasted_rows, channels < width)


def _require_addressable(problem: Problem, operands: Operands, gemm: Gemm) -> None:
    g = problem.geometry
    channels, columns = problem.gemm_channels
    if operands.across_lines:
        require(g.batch > 0, "TMA can't describe an empty batch")
        step = LINE_ALIGNMENT // operands.itemsize
        require(
            g.groups == 1 or channels % step == columns % step == 0, f"groups need a multiple of {step} channels each"
        )
    else:
        # A stage would otherwise read into the next group, whose NaN would survive a weight of zero.
        step = operands.depth
        require(
            g.groups == 1 or channels % step == 0,
            f"groups need a multiple of {step} input channels each, not {channels}",
        )
    sample_bytes = max(image_bytes(problem).values()) // max(g.batch, 1)
    counts = (
        gemm.steps * operands.depth,
        g.x_pixels,
        g.y_pixels,
        gemm.rows,
        3 * g.tap_count * round_up(channels, 128),
        g.groups * columns,
        gemm.tiles(Tile(1, 1, 32)),
    )
    require(max(counts) <= MAX_INDEX and sample_bytes < 2**40, "indexes pixels and tiles with 32 bits")


def _store(problem: Problem, slides: bool, limit: int | None) -> Store:
    if problem.pass_ == "backward_weights":
        return "by_element"
    out = problem.y if problem.kernel_pass == "forward" else problem.x
    fills_pieces = problem.gemm_channels[1] * out.dtype.itemsize % LINE_ALIGNMENT == 0
    if problem.channels_last:
        return "by_element" if not fills_pieces else "by_lines" if problem.has_phases or slides else "by_tma"
    # A phase would write every other element of a plane, so it goes by way of a channels-last copy.
    return "by_lines" if problem.has_phases and fills_pieces and limit is None else "by_planes"


def _useful_splits(gemm: Gemm, tile: Tile, gpu: Gpu, most: int) -> set[int]:
    """Those that come closest to a whole number of waves."""
    most = min(most, gemm.steps // 4)
    return {max(1, min(most, waves * gpu.multiprocessors // max(gemm.tiles(tile), 1))) for waves in range(5)}
