"""How `cuda:sm90` deals its tiles out to the multiprocessors, and how long that is expected to take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from convprim_conf.planning import Gpu
from convprim_conf.problem import ceil_div, round_up
from convprim_gpu.common.waves import reducing_seconds, splits_to_fill, waves_of
from convprim_gpu.rates import rates_of
from convprim_gpu.sm90.tiles import Gemm, Operands, Store, Tile

MAX_WAVES = 4
MAX_TAIL_SPLITS = 12
LEAST_STEPS = 4  # of a split
MAX_SHARES, LEAST_STAGES = 8, 3
# A cluster lies within one GPC, so those of more than two blocks leave multiprocessors idle: a share, or some for each.
LEAST_IDLE_SHARE, IDLE_PER_SHARE = 0.15, 6


class Schedule(NamedTuple):
    seconds: float
    tile: Tile
    store: Store
    tiles: int  # counting each split
    tiles_per_turn: int = 1
    splits: int = 1
    # The last row tiles of the last split would leave most of a wave idle, so they are split further.
    tail_row_tiles: int = 0
    tail_splits: int = 1
    shares: int = 1  # the blocks of a cluster, which add up their sums through shared memory
    laps: int = 0  # if the weights stay in the stages, how many tiles' steps those hold

    def __repr__(self) -> str:
        """Without the estimate, so that a plan reads the same under other rates."""
        return f"Schedule({', '.join(f'{name}={getattr(self, name)!r}' for name in self._fields[1:])})"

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
        gpu, rates = self.gpu, rates_of(self.gpu)
        is_needless = tile.paired and not any(gemm.straddling)  # a pair pays only by sparing L2 split requests
        if is_needless or self.operands.stages(tile, store, gpu.shared_bytes) < LEAST_STAGES:
            return
        finishing, laps = self._finishing(gemm, tile, store), self._laps(gemm, tile, store)
        step, shared_step = (self.operands.step_cycles(tile, gemm, rates, laps > 0, one) for one in (False, True))
        tiles, width = gemm.tiles(tile), gpu.multiprocessors
        # In a cluster each warp finishes alone, whereas a warpgroup turns its sums into planes together.
        alone: Store = "by_element" if store == "by_planes" else store
        for shares in self._shares(gemm, tile, alone):
            pieces = gemm.steps if self.operands.sums_pixels else gemm.chunks
            gathering = rates.sm90_gathering_cycles[0] + tile.rows * tile.columns * rates.sm90_gathering_cycles[1]
            cycles = gemm.steps // pieces * ceil_div(pieces, shares) * shared_step + gathering
            cycles += self._finishing(gemm, tile, alone) / min(shares, 2)
            seconds = self._seconds(cycles, 0, rates.sm90_cluster_memory_slowdown)
            yield Schedule(seconds, tile, alone, tiles, shares=shares)
        if not self.operands.sums_pixels:
            for in_turn in {1, gemm.phases}:
                turn = (gemm.steps if in_turn > 1 else gemm.longest_steps) * step + in_turn * finishing
                yield Schedule(
                    self._seconds(waves_of(tiles // in_turn, gpu) * turn, 0), tile, store, tiles, in_turn, laps=laps
                )
            return

        whole, most = gemm.steps * step, min(self.most_parts, gemm.steps // LEAST_STEPS)
        always_reduces = self.operands.needs_reducing(tile)
        for splits in {splits_to_fill(waves, tiles, most, gpu) for waves in range(MAX_WAVES + 1)}:
            cycles = waves_of(tiles * splits, gpu) * (whole / splits + finishing)
            seconds = self._seconds(cycles, splits * (splits > 1 or always_reduces))
            yield Schedule(seconds, tile, store, tiles * splits, 1, splits)

        splits, column_tiles = ceil_div(width, tiles), ceil_div(gemm.columns, tile.columns)
        tail_rows = round_up(ceil_div(tiles * splits % width, column_tiles), tile.blocks)
        tail = tail_rows * column_tiles
        # The kernel takes the tiles row by row only where the rows are the longer side.
        if self.takes_tails and not tile.slides and 0 < tail < tiles and column_tiles**2 * tile.blocks <= tiles:
            most = min(MAX_TAIL_SPLITS, self.most_parts - splits + 1, gemm.steps // (LEAST_STEPS * splits))
            if (tail_splits := splits_to_fill(1, tail, most, gpu)) > 1:
                full_waves = tiles * splits // width
                cycles = full_waves * (whole / splits + finishing) + whole / splits / tail_splits + finishing
                extra = tail * (tail_splits - 1)
                seconds = self._seconds(cycles, splits + extra / tiles)
                yield Schedule(seconds, tile, store, tiles * splits + extra, 1, splits, tail_rows, tail_splits)

    def saving_by_padding(self, gemm: Gemm, schedule: Schedule) -> float:
        """The seconds that it would take longer with weights that are not padded."""
        rates, ways = rates_of(self.gpu), (self.operands, self.operands._replace(pads_weights=False))
        padded, bare = (one.step_cycles(schedule.tile, gemm, rates, schedule.laps > 0, False) for one in ways)
        return (schedule.seconds - rates.sm90_start_seconds) * (bare / padded - 1)

    def _finishing(self, gemm: Gemm, tile: Tile, store: Store) -> float:
        rates, itemsize = rates_of(self.gpu), self.operands.itemsize
        if self.operands.sums_pixels:
            each = rates.sm90_filter_store_cycles[store] * (rates.sm90_sliding_store_slowdown if tile.slides else 1)
        else:
            each = rates.sm90_store_cycles[store]
            if store in ("by_tma", "by_lines"):
                each *= rates.sm90_unaligned_store_slowdowns.get(gemm.alignment, 1)
                each *= rates.sm90_half_store_slowdown if itemsize == 2 and tile.columns % 64 else 1
            each *= 1 if store == "by_element" else max(1, itemsize / 2)
            each += rates.sm90_plane_run_cycles / gemm.plane_run * (store == "by_planes")
            each += rates.sm90_quantising_cycles / (1 + tile.consumers) * (itemsize == 1)
        columns = min(tile.columns, round_up(ceil_div(gemm.columns, ceil_div(gemm.columns, tile.columns)), 32))
        return rates.sm90_tile_cycles + tile.rows * columns * each

    def _laps(self, gemm: Gemm, tile: Tile, store: Store) -> int:
        """A block that keeps to one tile of columns can find each step's weights where it left them."""
        width = self.gpu.multiprocessors
        repeats = gemm.groups == gemm.phases == 1 and gemm.tiles(tile) > width and not self.operands.sums_pixels
        if not (repeats and gemm.steps) or width % ceil_div(gemm.columns, tile.columns) > width // 64:
            return 0
        laps = self.operands.stages(tile, store, self.gpu.shared_bytes) // gemm.steps
        return laps if laps * gemm.steps >= LEAST_STAGES else 0

    def _shares(self, gemm: Gemm, tile: Tile, store: Store) -> list[int]:
        """The largest clusters that run in one wave."""
        operands, tiles, width = self.operands, gemm.tiles(tile), self.gpu.multiprocessors
        by_warpgroup = operands.sums_pixels and store == "by_lines"
        if 2 * tiles > width or tile.paired or operands.itemsize == 1 or by_warpgroup or operands.needs_reducing(tile):
            return []
        room = operands.stages(tile, store, self.gpu.shared_bytes) * operands.stage_bytes(tile)
        warps, warp_bytes = 4 * tile.consumers, 16 * tile.slabs * tile.columns * 4
        most = min(MAX_SHARES, gemm.steps // 2 if operands.sums_pixels else gemm.chunks)
        return [
            shares
            for shares in range(2, most + 1)
            if tiles * shares <= width - (shares > 2) * max(LEAST_IDLE_SHARE * width, IDLE_PER_SHARE * (shares - 1))
            and ceil_div(warps, shares) * (shares - 1) * warp_bytes <= room
        ][-2:]

    def _seconds(self, cycles: float, parts: float, memory_slowdown: float = 1) -> float:
        gpu, rates = self.gpu, rates_of(self.gpu)
        reducing = parts and reducing_seconds(parts * self.part_bytes, gpu, rates.sm90_partial_sum_passes)
        moving = self.moved_bytes / gpu.bytes_per_second * memory_slowdown
        overlapped = math.sqrt(math.hypot((cycles / gpu.clock_hz) ** 2, moving**2))
        return rates.sm90_start_seconds + overlapped + reducing
