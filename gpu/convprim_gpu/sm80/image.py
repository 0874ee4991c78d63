"""The ways to lay forward and backward-data over the warps of `cuda:sm80`."""

import math
from collections.abc import Iterator

from convprim_conf.planning import Gpu
from convprim_conf.problem import Problem, ceil_div
from convprim_gpu.common.limits import PIECE_BYTES
from convprim_gpu.common.waves import splits_to_fill, waves_of
from convprim_gpu.rates import rates_of
from convprim_gpu.sm80 import patches
from convprim_gpu.sm80.costs import BoxWork, box_cycles
from convprim_gpu.sm80.patches import Tiling
from convprim_gpu.sm80.product import HEADER, MAX_CHUNK_PIECES, MAX_WARPS, Layout, Product, Warps, power_of_two


class ImageProduct(Product):
    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        super().__init__(problem, gpu)
        collects_copies = problem.kernel_pass == "backward_data" and self.g.padding_mode != "zeros"
        is_plain = not problem.epilogue and not collects_copies
        self.stages_rounded = self.itemsize == problem.dst.dtype.itemsize == 2 and is_plain
        widest = min(8, 16 // problem.result.dtype.itemsize)
        self.out_vector = math.gcd(widest, self.bundle_groups * self.outputs, self.g.groups * self.outputs)

    def layouts(self) -> Iterator[Layout]:
        for bundles, column_warps in self.column_splits():
            most = power_of_two(MAX_WARPS // column_warps)
            for row_warps in {most, max(1, most // 2)}:
                # Where a row's band is long, small boxes leave more room for its channels.
                largest = min(8, 16 // self.warp_tiles, 32 // row_warps)
                smallest = 1 if self.taps * self.pieces * self.planes > 64 else largest // 2
                for row_tiles in (count for count in (1, 2, 4, 8) if max(smallest, 4 // row_warps) <= count <= largest):
                    warps = Warps(row_warps, column_warps, 1, row_tiles, self.warp_tiles)
                    yield from self._chunked(warps, bundles, self.tilings.best(warps.tile_rows))

    def _chunked(self, warps: Warps, bundles: int, tiling: Tiling) -> Iterator[Layout]:
        """The whole depth at once if that leaves room for other blocks, or else the largest chunks that do."""
        stages = 2 if self.copies_async(self.gather) else 1
        piece_bytes = tiling.patch_pixels * PIECE_BYTES * self.planes * bundles
        found = set()
        for room in (min(self.gpu.shared_bytes // 2, share * warps.total) // piece_bytes for share in (10240, 20480)):
            if self.pieces <= room:
                found |= {(self.pieces, 1), (self.pieces, stages)}
            else:
                found.add((min(self.pieces, power_of_two(min(16, room // stages))), stages))
        for pieces, count in found:
            if self.taps * pieces <= MAX_CHUNK_PIECES:
                patch = patches.lay_out(tiling, self.merged_taps, pieces, bundles)
                yield Layout(warps, bundles, tiling, patch, None, count)

    def registers(self, layout: Layout) -> int:
        warps = layout.warps
        sums = 4 * warps.row_tiles * warps.column_tiles
        multiplying = sums + self.planes * (4 * warps.column_tiles + 8) + warps.row_tiles + 36
        loading = (56 if self.copies_async(self.gather) else 80) + (sums if self.chunks(layout) > 1 else 0)
        return max(multiplying, loading, 80)

    def staged_bytes(self, warps: Warps) -> int:
        return (2 if self.stages_rounded else 4) * (warps.tile_rows * (warps.tile_columns + 8) + 16)

    def stage_bytes(self, layout: Layout) -> int:
        """Sums leave through their own stage while the next box loads, or through all stages after the last chunk."""
        return max(super().stage_bytes(layout), self.staged_bytes(layout.warps) if self.chunks(layout) == 1 else 0)

    def tables_offset(self, layout: Layout) -> int:
        return max(super().tables_offset(layout), self.staged_bytes(layout.warps))

    def shared_bytes(self, layout: Layout) -> int:
        lines = 2 * layout.patch.lines(layout.tiling.box) * HEADER["kLineEntryBytes"]
        return self.tables_offset(layout) + lines + self.chunk_steps(layout) * 8

    def static_bytes(self, layout: Layout) -> int:
        vectors = layout.warps.tile_columns // self.out_vector
        return layout.warps.tile_rows * HEADER["kRowEntryBytes"] + vectors * HEADER["kColumnEntryBytes"]

    def weight_steps(self, layout: Layout) -> int:
        return self.column_tiles(layout) * layout.warps.columns * self.chunks(layout) * self.chunk_steps(layout)

    def splits(self, layout: Layout, resident: int) -> int:
        """How many blocks share out the boxes of one tile of columns."""
        return splits_to_fill(resident, self.column_tiles(layout), layout.tiling.boxes, self.gpu)

    def cycles(self, layout: Layout, resident: int) -> float:
        warps, chunks = layout.warps, self.chunks(layout)
        steps = chunks * self.chunk_steps(layout)
        pieces = chunks * layout.patch.bundle_pieces * layout.block_bundles * layout.tiling.patch_pixels
        before_stores = self.work(warps, steps, [(pieces, self.gather)], layout.stages, chunks)
        mmas, accesses, instructions, l2_bytes, barriers, awaited, total = before_stores
        sums = warps.tile_rows * warps.tile_columns
        instructions += 100 * total + sums * (0.02 + 1.4 / self.out_vector)
        l2_bytes += steps * warps.tile_columns * 32 * self.planes + sums * self.itemsize
        accesses += sums / (14 if self.stages_rounded else 8)
        work = BoxWork(mmas, accesses, instructions, l2_bytes, barriers + 2, awaited + (chunks > 1), total)
        splits = self.splits(layout, resident)
        blocks = max(1, waves_of(splits * self.column_tiles(layout), self.gpu))
        each_box = box_cycles(work, min(resident, blocks), rates_of(self.gpu))
        return blocks * ceil_div(layout.tiling.boxes, splits) * each_box
