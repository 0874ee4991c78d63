"""The ways to lay backward-weights over the warps of `cuda:sm80`."""

import math
from collections.abc import Iterator

from convprim_conf.planning import Gpu
from convprim_conf.problem import Problem, ceil_div, even_block
from convprim_gpu.common.limits import PIECE_BYTES
from convprim_gpu.common.waves import waves_of
from convprim_gpu.rates import rates_of
from convprim_gpu.sm80 import patches
from convprim_gpu.sm80.costs import box_cycles
from convprim_gpu.sm80.patches import BOX_PIXELS
from convprim_gpu.sm80.product import HEADER, MAX_CHUNK_PIECES, MAX_WARPS, Layout, Product, Warps, power_of_two


class WeightsProduct(Product):
    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        super().__init__(problem, gpu)
        self.y_gather = self.gather_of(self.outputs, 1)
        self.stages = 2 if self.copies_async(self.gather) and self.copies_async(self.y_gather) else 1

    def layouts(self) -> Iterator[Layout]:
        for warps, bundles, pieces in self._warps():
            x_bytes = pieces * bundles * PIECE_BYTES * self.tilings.best(256).patch_pixels // 256
            most = self.gpu.shared_bytes // (self.stages * self.planes * (x_bytes + 2 * warps.tile_columns))
            for pixels in [size for size in BOX_PIXELS if size <= most][-3:] or BOX_PIXELS[:1]:
                tiling = self.tilings.best(pixels)
                patch = patches.lay_out(tiling, self.merged_taps, pieces, bundles)
                y_patch = patches.lay_out(patches.of_the_box(tiling), 1, warps.tile_columns // 8 // bundles, bundles)
                yield Layout(warps, bundles, tiling, patch, y_patch, self.stages)

    def _warps(self) -> set[tuple[Warps, int, int]]:
        found, fewest_pixels = set(), self.tilings.best(BOX_PIXELS[0]).patch_pixels
        most_tiles = {1: 25, 2: 11, 4: 9 if self.planes == 1 else 5}[self.warp_tiles]
        for bundles, column_warps in self.column_splits():
            room = MAX_WARPS // column_warps
            piece_bytes = self.stages * self.planes * bundles * PIECE_BYTES * fewest_pixels
            by_memory = self.gpu.shared_bytes * 2 // 5 // piece_bytes
            fitting = max(1, min(16, max(2, 2 * room * most_tiles // self.taps), by_memory))
            pieces = self.pieces if self.pieces <= fitting else power_of_two(fitting)
            tiles = even_block(self.chunk_tiles(pieces), room * most_tiles)
            for row_warps in {ceil_div(tiles, most_tiles), min(room, ceil_div(tiles, max(2, most_tiles // 2)))}:
                most = power_of_two(room // row_warps)
                for depths in {min(most, 4), max(1, most // 2)}:
                    warps = Warps(row_warps, column_warps, depths, ceil_div(tiles, row_warps), self.warp_tiles)
                    if self.taps * pieces <= MAX_CHUNK_PIECES and (warps.total >= 4 or depths == most):
                        found.add((warps, bundles, pieces))
        return found

    def registers(self, layout: Layout) -> int:
        warps = layout.warps
        loading = 52 if layout.stages > 1 else 88
        multiplying = self.planes * (2 * warps.column_tiles + 8) + 24
        return warps.row_tiles * (4 * warps.column_tiles + 1) + max(loading, multiplying)

    def chunk_steps(self, layout: Layout) -> int:
        """They run over a box."""
        return ceil_div(math.prod(layout.tiling.box), 16)

    def shared_bytes(self, layout: Layout) -> int:
        box, rows = layout.tiling.box, layout.warps.tile_rows
        lines = layout.patch.lines(box) + math.prod(box[:3])
        places = layout.stages * self.chunk_steps(layout) * 16 * 16
        return max(self.tables_offset(layout) + 2 * lines * HEADER["kLineEntryBytes"] + places + rows // 2, rows * 8)

    def row_tiles(self, layout: Layout) -> int:
        return ceil_div(16 * self.chunk_tiles(layout.patch.bundle_pieces), layout.warps.tile_rows)

    def tiles(self, layout: Layout) -> int:
        return self.column_tiles(layout) * self.row_tiles(layout) * self.chunks(layout)

    def cycles(self, layout: Layout, resident: int, splits: int) -> float:
        warps = layout.warps
        x_pieces = layout.patch.bundle_pieces * layout.block_bundles * layout.tiling.patch_pixels
        y_pieces = math.prod(layout.tiling.box) * warps.tile_columns // 8
        steps = ceil_div(self.chunk_steps(layout), warps.depths)
        work = self.work(warps, steps, [(x_pieces, self.gather), (y_pieces, self.y_gather)], layout.stages, 1)
        work = work._replace(barriers=work.barriers + 2)  # listing the two patches' lines takes as long
        blocks = waves_of(self.tiles(layout) * splits, self.gpu)
        boxes = ceil_div(layout.tiling.boxes, splits) * box_cycles(work, min(resident, blocks), rates_of(self.gpu))
        return blocks * (boxes + warps.tile_rows * warps.tile_columns / 8)
