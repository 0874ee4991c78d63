"""Plans `cuda:filter`, which runs one filter over each plane of an image: the tile that a block takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from convprim_conf.planning import AMPERE_AND_LATER, Gpu, require
from convprim_conf.problem import FLOAT32, FLOAT64, Problem, ceil_div, round_up
from convprim_conf.runtime import book, sizes_in
from convprim_gpu.common.conf import CudaConf
from convprim_gpu.common.limits import MAX_BLOCKS, MAX_UNROLLED_PRODUCTS, has_narrow_coordinates, resident_by_memory
from convprim_gpu.common.waves import waves_of
from convprim_gpu.common.weights import plain_format, plain_strides
from convprim_gpu.rates import rates_of

_HEADER = sizes_in("convprim_gpu/filter/params.h")
WARPS, SOURCE_BYTES = _HEADER["kFilterThreads"] // 32, _HEADER["kSourceBytes"]
MAX_SHARED_BYTES = 48 << 10  # that a kernel may declare
MAX_PATCH_COLUMNS = 256
MAX_REGISTERS = 112  # for sums and weights
THREAD_REGISTERS = 512  # shared among the resident blocks
SPARE_REGISTERS = 32
MAX_RESIDENT_BLOCKS = 8
INSTRUCTIONS_PER_SHARED_WORD = 4  # which could issue while a warp reads one


class Tile(NamedTuple):
    run: int  # the rows that a thread sums
    column_warps: int

    @property
    def rows(self) -> int:
        return WARPS // self.column_warps * self.run

    @property
    def columns(self) -> int:
        return 32 * self.column_warps


TILES = (Tile(32, 4), Tile(32, 2), Tile(16, 4), Tile(16, 2), Tile(8, 4), Tile(8, 2), Tile(8, 1))


@dataclass(frozen=True)
class ConvFilterConf(CudaConf):
    tile: Tile
    tiles: tuple[int, ...]  # along each axis of a plane's result
    resident_blocks: int


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvFilterConf:
    g = problem.geometry
    AMPERE_AND_LATER.require(gpu)
    require(g.is_depthwise, "needs one channel in each group, on both sides")
    require(g.groups == 1 or not problem.channels_last, "needs the channels first, unless there is only one")
    require(problem.kernel_pass == "forward" and max(g.stride) == 1, "runs only forward, and without a stride")
    require(problem.src.dtype in (FLOAT32, FLOAT64), f"takes float32 and float64, not {problem.src.dtype}")
    choices = [(_seconds(problem, tile, gpu), tile) for tile in TILES if _fits(problem, tile)]
    require(bool(choices), "the filter's window is too large for shared memory or the registers")
    seconds, tile = gpu.pick(choices)
    require(has_narrow_coordinates(g) and _blocks(problem, tile) <= MAX_BLOCKS, "indexes with 32 bits")
    return ConvFilterConf(
        seconds=seconds,
        scratch=book({}),
        packed_format=plain_format(problem),
        blocks=_blocks(problem, tile),
        threads=32 * WARPS,
        tile=tile,
        tiles=_tiles(problem, tile),
        resident_blocks=_resident_blocks(problem, tile, gpu),
        packed_strides=plain_strides(problem),
    )


def _tiles(problem: Problem, tile: Tile) -> tuple[int, ...]:
    return tuple(map(ceil_div, problem.geometry.y_size, (1, tile.rows, tile.columns)))


def _blocks(problem: Problem, tile: Tile) -> int:
    return problem.geometry.batch * problem.groups * math.prod(_tiles(problem, tile))


def _patch(problem: Problem, tile: Tile) -> tuple[int, int]:
    return round_up(tile.rows + problem.geometry.reach[1], WARPS), tile.columns + problem.geometry.reach[2]


def _registers(problem: Problem, tile: Tile) -> int:
    return (tile.run + problem.geometry.taps[1]) * problem.wide.itemsize // 4


def _shared_bytes(problem: Problem, tile: Tile) -> int:
    (rows, columns), (depth, down, across) = _patch(problem, tile), problem.geometry.taps
    stage_bytes = (rows * columns + round_up(down, 4) * across) * problem.wide.itemsize
    return min(depth, 2) * stage_bytes + (depth + rows) * SOURCE_BYTES


def _resident_blocks(problem: Problem, tile: Tile, gpu: Gpu) -> int:
    """As many as fit, since they hide each other's copies. A volume's threads also keep their columns' addresses."""
    addresses = 3 * ceil_div(_patch(problem, tile)[1], 32) * (problem.geometry.taps[0] > 1)
    by_registers = THREAD_REGISTERS // (_registers(problem, tile) + addresses + SPARE_REGISTERS)
    return min(MAX_RESIDENT_BLOCKS, by_registers, resident_by_memory(gpu, _shared_bytes(problem, tile)))


def _fits(problem: Problem, tile: Tile) -> bool:
    return (
        _shared_bytes(problem, tile) <= MAX_SHARED_BYTES
        and _patch(problem, tile)[1] <= MAX_PATCH_COLUMNS
        and tile.run * problem.geometry.taps[1] <= MAX_UNROLLED_PRODUCTS
        and _registers(problem, tile) <= MAX_REGISTERS
    )


def _seconds(problem: Problem, tile: Tile, gpu: Gpu) -> float:
    (rows, columns), (depth, down, across) = _patch(problem, tile), problem.geometry.taps
    words, rates = problem.wide.itemsize // 4, rates_of(gpu)
    reads = min(tile.run + problem.geometry.reach[1], tile.run * down) + ceil_div(down, 4)
    products = tile.run * down * rates.product_slots(problem)
    multiplying = max(products + reads + 6, reads * words * INSTRUCTIONS_PER_SHARED_WORD)
    loading = rows // WARPS * (4 + 6 * ceil_div(columns, 32)) + 60
    instructions = depth * (across * multiplying + loading) + 6 * tile.run + 250
    # A multiprocessor needs several blocks to hide their loads.
    turns = max(waves_of(_blocks(problem, tile), gpu), 2)
    computing = turns * 32 * WARPS * instructions / (rates.filter_instructions_per_cycle * gpu.clock_hz)
    moving = problem.image_bytes / gpu.bytes_per_second * rates.filter_memory_slowdown
    return rates.launch_seconds + math.hypot(computing, moving)
