"""How `cuda:sm90` deals its tiles out to the multiprocessors, and how long that is expected to take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from convprim_conf.planning.machine import LAUNCH_SECONDS, Gpu
from convprim_conf.problem.geometry import ceil_div
from convprim_gpu.sm90.tiles import CYCLES_PER_STORED_SUM, QUANTISING_CYCLES_PER_SUM, Gemm, Operands, Store, Tile

MAX_WAVES = 4
MAX_TAIL_SPLITS = 12
LEAST_STEPS = 4  # of a split
PARTIAL_PASSES = 2.5  # over memory, by each partial sum


class Schedule(NamedTuple):
    seconds: float
    tile: Tile
    tiles: int  # counting each split
    tiles_per_turn: int = 1
    splits: int = 1
    # The last row tiles of the last split would leave most of a wave idle, so they are split further.
    tail_row_tiles: int = 0
    tail_splits: int = 1

    @property
    def parts(self) -> int:
        return self.splits + self.tail_splits - 1


class Scheduler(NamedTuple):
    operands: Operands
    gpu: Gpu
    moved_bytes: int
    part_bytes: int
    most_parts: int
    takes_tails: bool

    def schedules(self, gemm: Gemm, tile: Tile, store: Store) -> Iterator[Schedule]:
        quantising = QUANTISING_CYCLES_PER_SUM / (1 + tile.consumers) if self.operands.itemsize == 1 else 0
        finishing = 300 + tile.rows * tile.columns * (CYCLES_PER_STORED_SUM[store] + quantising)
        step, tiles, width = self.operands.step_cycles(tile, gemm), gemm.tiles(tile), self.gpu.multiprocessors
        if not self.operands.sums_pixels:
            for in_turn in {1, gemm.phases}:
                turn = (gemm.steps if in_turn > 1 else gemm.longest_steps) * step + in_turn * finishing
                yield Schedule(self._seconds(ceil_div(tiles // in_turn, width) * turn, 0), tile, tiles, in_turn)
            return

        whole, most = gemm.steps * step, min(self.most_parts, gemm.steps // LEAST_STEPS)
        always_reduces = self.operands.needs_reducing(tile)
        for splits in {max(1, min(most, waves * width // tiles)) for waves in range(MAX_WAVES + 1)}:
            cycles = ceil_div(tiles * splits, width) * (whole / splits + finishing)
            yield Schedule(
                self._seconds(cycles, splits * (splits > 1 or always_reduces)), tile, tiles * splits, 1, splits
            )

        splits, column_tiles = ceil_div(width, tiles), ceil_div(gemm.columns, tile.columns)
        tail_rows = ceil_div(tiles * splits % width, column_tiles)
        tail = tail_rows * column_tiles
        # The kernel takes the tiles row by row only where the rows are the longer side.
        if self.takes_tails and not tile.slides and 0 < tail < tiles and column_tiles**2 <= tiles:
            tail_splits = min(
                width // tail, MAX_TAIL_SPLITS, self.most_parts - splits + 1, gemm.steps // (LEAST_STEPS * splits)
            )
            if tail_splits > 1:
                cycles = (
                    tiles * splits // width * (whole / splits + finishing) + whole / splits / tail_splits + finishing
                )
                extra = tail * (tail_splits - 1)
                seconds = self._seconds(cycles, splits + extra / tiles)
                yield Schedule(seconds, tile, tiles * splits + extra, 1, splits, tail_rows, tail_splits)

    def _seconds(self, cycles: float, parts: float) -> float:
        gpu = self.gpu
        reducing = parts and LAUNCH_SECONDS + PARTIAL_PASSES * parts * self.part_bytes / gpu.bytes_per_second
        overlapped = math.sqrt(math.hypot((cycles / gpu.clock_hz) ** 2, (self.moved_bytes / gpu.bytes_per_second) ** 2))
        return LAUNCH_SECONDS + overlapped + reducing
