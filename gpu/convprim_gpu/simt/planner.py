"""Plans `cuda:simt`: the tile, the split of the depth, and how each operand is loaded."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from convprim_conf.planning import Gpu, require
from convprim_conf.problem import Problem, ceil_div, nbytes, phase_period, round_up
from convprim_conf.runtime import book, sizes_in, working_room
from convprim_gpu.common.conf import CudaConf
from convprim_gpu.common.limits import MAX_BLOCKS, has_narrow_coordinates
from convprim_gpu.common.waves import reducing_seconds, splits_to_fill, waves_of
from convprim_gpu.common.weights import by_taps
from convprim_gpu.rates import rates_of
from convprim_gpu.reductions.bias_gradient import plan_bias_gradient

_HEADER = sizes_in("convprim_gpu/simt/params.h")
THREADS, VECTOR = _HEADER["kSimtThreads"], _HEADER["kSimtVector"]
MAX_SPLIT_DEPTH = 2**30
FEW_WEIGHT_READS = 1 << 15


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


class Loads(NamedTuple):
    vector: int
    along_depth: bool


class Gemm(NamedTuple):
    matrices: int  # groups times phases
    rows: int
    columns: int
    depth: int  # of the deepest phase
    mean_depth: float


FLOAT32_TILES = tuple(Tile(*sides, 16) for sides in ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (128, 16)))
SMALL_TILES = (Tile(64, 64, 8), Tile(64, 32, 8), Tile(64, 16, 8))  # for values over 32 bits


@dataclass(frozen=True)
class ConvSimtConf(CudaConf):
    gemm: Gemm
    tile: Tile
    splits: int
    depth_per_split: int
    a_loads: Loads
    b_loads: Loads
    wide_coordinates: bool


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSimtConf:
    geometry = problem.geometry
    gemm = as_gemm(problem)
    itemsize = problem.wide.itemsize
    room = working_room(limit)

    bias_parts, bias_bytes = plan_bias_gradient(problem, gpu, room)

    # The kernel reads the weights by their own strides if a packed copy has no room, or would not repay its launch.
    weight_bytes, reads_weights = nbytes(problem.weights), problem.pass_ != "backward_weights"
    repays = geometry.weight_count * ceil_div(gemm.rows, 64) > FEW_WEIGHT_READS
    copy_bytes = weight_bytes if reads_weights and repays and (limit is None or weight_bytes <= room) else 0
    room -= bias_bytes + (0 if limit is None else copy_bytes)

    split_bytes = gemm.matrices * gemm.rows * gemm.columns * itemsize
    wide_coordinates = not has_narrow_coordinates(geometry)
    tiles = SMALL_TILES if wide_coordinates or itemsize > 4 else FLOAT32_TILES
    lanes = rates_of(gpu).lanes(problem)
    choices = [
        (_seconds(gemm, tile, splits, split_bytes, gpu, lanes), tile, splits)
        for tile in tiles
        if tile.columns * itemsize <= 512
        for splits in _useful_splits(gemm, tile, gpu, room // max(split_bytes, 1))
        if _tile_count(gemm, tile) * splits <= MAX_BLOCKS
    ]
    require(bool(choices), "needs more thread blocks than CUDA can launch")
    seconds, tile, splits = gpu.pick(choices)
    depth_per_split = round_up(ceil_div(max(gemm.depth, 1), splits), tile.depth)
    splits = ceil_div(max(gemm.depth, 1), depth_per_split)

    always = {"partials": splits * split_bytes if splits > 1 else 0, "bias_sums": bias_bytes}
    # The GEMM's columns are innermost.
    packed_format, packed_strides = by_taps(problem, "XOI" if problem.kernel_pass == "backward_data" else "XIO")
    a_loads, b_loads = _loads(problem, gemm)
    return ConvSimtConf(
        seconds=seconds,
        scratch=book(always, unpacked={"weights": copy_bytes}),
        packed_format=packed_format if reads_weights else None,
        blocks=_tile_count(gemm, tile) * splits,
        threads=THREADS,
        gemm=gemm,
        tile=tile,
        splits=splits,
        depth_per_split=depth_per_split,
        a_loads=a_loads,
        b_loads=b_loads,
        wide_coordinates=wide_coordinates,
        packed_strides=packed_strides,
        bias_parts=bias_parts,
    )


def least_seconds(problem: Problem, gpu: Gpu) -> float:
    """No plan beats this, which is much quicker to find."""
    columns, steps = as_gemm(problem).columns, rates_of(gpu).simt_step_cycles
    each = min(cycles / (rows * min(width, columns) * depth) for (rows, width, depth), cycles in steps.items())
    cycles = problem.least_flops / 2 * each
    return rates_of(gpu).launch_seconds + cycles / (gpu.multiprocessors * gpu.clock_hz)


def as_gemm(problem: Problem) -> Gemm:
    g = problem.geometry
    if problem.kernel_pass == "forward":
        return Gemm(g.groups, g.y_pixels, g.y_channels, g.columns, g.columns)
    if problem.kernel_pass == "backward_weights":
        return Gemm(g.groups, g.columns, g.y_channels, g.y_pixels, g.y_pixels)
    phases = math.prod(map(min, g.stride, g.x_size))
    periods = map(phase_period, g.stride, g.dilation)
    depth = math.prod(map(ceil_div, g.taps, periods)) * g.y_channels
    rows = g.batch * math.prod(map(ceil_div, g.x_size, g.stride))
    return Gemm(g.groups * phases, rows, g.x_channels, depth, min(depth, g.tap_count * g.y_channels / phases))


def _tile_count(gemm: Gemm, tile: Tile) -> int:
    return gemm.matrices * ceil_div(gemm.rows, tile.rows) * ceil_div(gemm.columns, tile.columns)


def _useful_splits(gemm: Gemm, tile: Tile, gpu: Gpu, most: int) -> set[int]:
    least = ceil_div(max(gemm.depth, 1), MAX_SPLIT_DEPTH)
    most, tiles = min(most, gemm.depth // (4 * tile.depth)), _tile_count(gemm, tile)
    return {max(least, splits_to_fill(waves, tiles, most, gpu)) for waves in (0, 1, 2, 3, 4, 6, 8, 12)}


def _seconds(gemm: Gemm, tile: Tile, splits: int, split_bytes: int, gpu: Gpu, lanes: int) -> float:
    rates, steps = rates_of(gpu), math.ceil(gemm.mean_depth / splits / tile.depth)
    (each_block, each_sum), (once, each_step) = rates.simt_finishing_cycles, rates.simt_lone_block_cycles
    step_cycles = max(rates.simt_step_cycles[tile], math.prod(tile) / lanes)
    finishing = each_block + tile.rows * tile.columns * each_sum
    # A block that is alone on its multiprocessor can't hide the latency of its loads. The deepest phase's ends last.
    alone = ceil_div(gemm.depth, splits * tile.depth) * (step_cycles + each_step) + finishing + once
    cycles = max(waves_of(_tile_count(gemm, tile) * splits, gpu) * (steps * step_cycles + finishing), alone)
    reducing = reducing_seconds(splits * split_bytes, gpu, 1) + splits * rates.simt_split_seconds
    return rates.launch_seconds + cycles / gpu.clock_hz + (splits > 1) * reducing


def _loads(problem: Problem, gemm: Gemm) -> tuple[Loads, Loads]:
    """Lanes follow the declared layout. Any other strides are read correctly, only more slowly."""
    channels, _ = problem.gemm_channels
    taps_are_rows = problem.kernel_pass == "backward_weights"
    along_channels = problem.channels_last and channels > 1
    vector = VECTOR if problem.wide.itemsize <= 8 else 1
    a_loads = Loads(vector if along_channels and channels % vector == 0 else 1, along_channels != taps_are_rows)
    if taps_are_rows and not (problem.channels_last and gemm.columns > 1):
        return a_loads, Loads(1, True)
    return a_loads, Loads(vector if gemm.columns % vector == 0 else 1, False)
