"""The ways to lay a problem over the warps of `cuda:sm80`, and what each is expected to cost."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from convprim.conf import patches
from convprim.conf.bands import PIECE_VALUES, bundle_groups, folded_bands, unfolded_bands
from convprim.conf.geometry import ceil_div, even_block
from convprim.conf.lazy import lazy
from convprim.conf.limbs import limb_count, limb_products
from convprim.conf.machine import Gpu
from convprim.conf.patches import BOX_PIXELS, PIECE_BYTES, Gather, Patch, Tiling
from convprim.conf.problem import Problem
from convprim.conf.sm80_costs import BoxWork, box_cycles

MAX_WARPS = 8
MAX_EXACT_PRODUCTS = 256  # of two 8-bit differences, whose sum float32 holds exactly
MAX_CHUNK_PIECES = 2**14  # over all taps; the kernel divides such counts in 32 bits
ROW_BYTES, COLUMN_BYTES = 28, 32  # in the kernel's tables
LINE_BYTES = 16

CHANNELS_FIRST_LINE_COST = 32
LOAD_INSTRUCTIONS = {"vectors": 12, "runs": 36, "channels": 70, "taps": 70}  # for a piece


class Warps(NamedTuple):
    """How many stand along each side of the product, and each one's tiles of 16 rows and 8 columns."""

    rows: int
    columns: int
    depths: int
    row_tiles: int
    column_tiles: int

    @property
    def total(self) -> int:
        return self.rows * self.columns * self.depths

    @property
    def tile_rows(self) -> int:
        return 16 * self.row_tiles * self.rows

    @property
    def tile_columns(self) -> int:
        return 8 * self.column_tiles * self.columns


class Layout(NamedTuple):
    warps: Warps
    block_bundles: int
    tiling: Tiling
    patch: Patch
    y_patch: Patch | None
    stages: int


class Product:
    """What the layouts of one problem have in common. Subclasses list them and weigh them."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self.problem, self.gpu = problem, gpu
        self.g = g = problem.geometry
        backward = problem.kernel_pass == "backward_data"
        self.inputs, self.outputs = problem.gemm_channels
        self.bundle_groups = bundle_groups(g)
        self.bundles = ceil_div(g.groups, self.bundle_groups)
        bundle_inputs, bundle_outputs = self.bundle_groups * self.inputs, self.bundle_groups * self.outputs
        for_weights = problem.pass_ == "backward_weights"
        self.bands = unfolded_bands(g) if for_weights else folded_bands(g, backward, bundle_outputs)
        self.columns = bundle_outputs * math.prod(band.fold for band in self.bands)

        self.warp_tiles = 1 if self.columns <= 8 else 2 if self.columns <= 16 else 4  # of 8 columns

        self.merged_taps = self.bands[2].taps if bundle_inputs < PIECE_VALUES else 1
        patch_bands = (
            *self.bands[:2],
            self.bands[2]._replace(taps=self.bands[2].taps // self.merged_taps),
        )
        self.taps = math.prod(band.taps for band in patch_bands)
        self.pieces = ceil_div(bundle_inputs * self.merged_taps, PIECE_VALUES)
        self.has_planes = not problem.channels_last and g.groups * max(g.x_channels, g.y_channels) > 1
        row_cost = 1 + self.taps * self.columns // 128 + self.columns // (PIECE_VALUES * self.pieces)
        self.tilings = patches.Tilings(
            patch_bands, g.batch, row_cost, CHANNELS_FIRST_LINE_COST if self.has_planes else 1
        )
        self.limbs = limb_count(problem)
        self.planes, self.products = max(1, self.limbs), limb_products(self.limbs)
        self.itemsize = problem.src.dtype.itemsize
        self.gather = self.gather_of(self.inputs, self.merged_taps)
        self.adds_integers = self.itemsize == 1 and g.tap_count * self.inputs > MAX_EXACT_PRODUCTS
        self.promotes = self.limbs == 3 or self.adds_integers

    def gather_of(self, channels: int, merged_taps: int) -> Gather:
        g, channels_last = self.g, self.problem.channels_last
        if merged_taps > 1:
            dense = self.bundles == 1 and (channels_last or g.groups * channels == 1) and self.bands[2].gap == 1
            return "runs" if dense and g.padding_mode == "zeros" else "taps"
        whole = self.bundle_groups * channels % PIECE_VALUES == g.groups * channels % PIECE_VALUES == 0
        return "vectors" if channels_last and whole else "channels"

    def copies_async(self, gather: Gather) -> bool:
        return gather == "vectors" and self.itemsize == 2

    def column_splits(self) -> set[tuple[int, int]]:
        """A block's bundles and column warps. Several bundles make a pixel's share of the patch whole cache lines."""
        slices = ceil_div(self.columns, 8 * self.warp_tiles)
        per_line = min(256 // (self.pieces * PIECE_VALUES * self.itemsize), MAX_WARPS // slices)
        if self.bundles > 1 and per_line > 1:
            counts = {even_block(self.bundles, per_line), even_block(self.bundles, per_line // 2)}
            return {(count, count * slices) for count in counts}
        return {(1, even_block(slices, most)) for most in (2, 4)}

    def bundle_columns(self, layout: Layout) -> int:
        width = layout.warps.tile_columns // layout.block_bundles
        return ceil_div(self.columns, width) * width

    def column_tiles(self, layout: Layout) -> int:
        return ceil_div(self.bundles * self.bundle_columns(layout), layout.warps.tile_columns)

    def chunks(self, layout: Layout) -> int:
        return ceil_div(self.pieces, layout.patch.bundle_pieces)

    def chunk_tiles(self, bundle_pieces: int) -> int:
        """How many pairs of pieces a chunk has."""
        return ceil_div(self.taps * bundle_pieces, 2)

    def stage_bytes(self, layout: Layout) -> int:
        pieces = layout.patch.plane_pitch + (layout.y_patch.plane_pitch if layout.y_patch else 0)
        return self.planes * pieces * PIECE_BYTES

    def tables_offset(self, layout: Layout) -> int:
        return layout.stages * self.stage_bytes(layout)

    def resident_by_registers(self, layout: Layout) -> int:
        return max(
            1,
            min(
                16 // ceil_div(layout.warps.total, 4), 512 // (self.registers(layout) * ceil_div(layout.warps.total, 4))
            ),
        )

    def resident(self, layout: Layout) -> int:
        """Blocks on one multiprocessor, each of which also takes 1 KiB for the system."""
        by_memory = (self.gpu.shared_bytes + 1024) // (self.shared_bytes(layout) + self.static_bytes(layout) + 1024)
        return min(by_memory, self.resident_by_registers(layout))

    def work(self, warps: Warps, steps: int, loads: list[tuple[float, Gather]], stages: int, chunks: int) -> BoxWork:
        """Of loading so many pieces, and of multiplying over `steps` of 16."""
        count, tiles = steps * warps.total, warps.row_tiles * warps.column_tiles
        fetches = self.planes * (warps.row_tiles + warps.column_tiles / 2)
        instructions = count * (tiles * (self.products + 4 * self.promotes) + 2 * fetches + 6)
        converting = {1: 20, 2: 0, 4: 14 * self.planes}[self.itemsize]
        accesses, l2_bytes, awaited = count * (4 * fetches + 2), 0.0, 0
        for pieces, gather in loads:
            instructions += pieces / 32 * (LOAD_INSTRUCTIONS[gather] + converting) + warps.total * chunks * 60
            accesses += pieces * (self.planes / 4 + (gather != "vectors") / 2)
            l2_bytes += pieces * PIECE_VALUES * self.itemsize / (4 if gather in ("runs", "taps") else 1)
            awaited += (
                0
                if self.copies_async(gather)
                else math.ceil(pieces / chunks / (128 * warps.total)) * (2 if gather == "channels" else 1)
            )
        awaited = chunks * max(awaited, stages == 1)
        return BoxWork(
            count * tiles * self.products, accesses, instructions, l2_bytes, chunks * (3 - stages), awaited, warps.total
        )

    def run_bytes(self, layout: Layout) -> float:
        """How much of the image a block reads in one place."""
        if self.has_planes:
            return layout.tiling.box[3] * self.itemsize / 2  # a run that is written costs double
        whole = self.chunks(layout) == 1 and layout.block_bundles >= self.bundles
        return math.inf if whole else layout.block_bundles * layout.patch.bundle_pieces * PIECE_VALUES * self.itemsize

    def layouts(self) -> Iterator[Layout]:
        raise NotImplementedError

    def registers(self, layout: Layout) -> int:
        raise NotImplementedError

    def shared_bytes(self, layout: Layout) -> int:
        raise NotImplementedError

    def static_bytes(self, layout: Layout) -> int:
        return 0


class ImageProduct(Product):
    def layouts(self) -> Iterator[Layout]:
        for bundles, column_warps in self.column_splits():
            most = 1 << (MAX_WARPS // column_warps).bit_length() - 1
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
                found.add((min(self.pieces, 1 << max(1, min(16, room // stages)).bit_length() - 1), stages))
        for pieces, count in found:
            if self.taps * pieces <= MAX_CHUNK_PIECES:
                yield Layout(
                    warps, bundles, tiling, patches.lay_out(tiling, self.merged_taps, pieces, bundles), None, count
                )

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
        lines = 2 * layout.patch.lines(layout.tiling.box) * LINE_BYTES
        return self.tables_offset(layout) + lines + self.chunk_tiles(layout.patch.bundle_pieces) * 8

    def static_bytes(self, layout: Layout) -> int:
        return layout.warps.tile_rows * ROW_BYTES + layout.warps.tile_columns // self.out_vector * COLUMN_BYTES

    def splits(self, layout: Layout, resident: int) -> int:
        """How many blocks share out the boxes of one tile of columns."""
        return max(1, min(layout.tiling.boxes, resident * self.gpu.multiprocessors // self.column_tiles(layout)))

    @lazy
    def stages_rounded(self) -> bool:
        problem = self.problem
        collects_copies = problem.kernel_pass == "backward_data" and self.g.padding_mode != "zeros"
        return self.itemsize == problem.dst.dtype.itemsize == 2 and not problem.epilogue and not collects_copies

    @lazy
    def out_vector(self) -> int:
        written = next(slot for slot in self.problem.slots if slot.written)
        widest = min(8, 16 // written.spec.dtype.itemsize)
        return math.gcd(widest, self.bundle_groups * self.outputs, self.g.groups * self.outputs)

    def cycles(self, layout: Layout, resident: int) -> float:
        warps, chunks = layout.warps, self.chunks(layout)
        steps = chunks * self.chunk_tiles(layout.patch.bundle_pieces)
        pieces = chunks * layout.patch.bundle_pieces * layout.block_bundles * layout.tiling.patch_pixels
        mmas, accesses, instructions, l2_bytes, barriers, awaited, total = self.work(
            warps, steps, [(pieces, self.gather)], layout.stages, chunks
        )
        sums = warps.tile_rows * warps.tile_columns
        instructions += 100 * total + sums * (0.02 + 1.4 / self.out_vector)
        l2_bytes += steps * warps.tile_columns * 32 * self.planes + sums * self.itemsize
        work = BoxWork(
            mmas,
            accesses + sums / (14 if self.stages_rounded else 8),
            instructions,
            l2_bytes,
            barriers + 2,
            awaited + (chunks > 1),
            total,
        )
        splits = self.splits(layout, resident)
        blocks = max(1, ceil_div(splits * self.column_tiles(layout), self.gpu.multiprocessors))
        return blocks * ceil_div(layout.tiling.boxes, splits) * box_cycles(work, min(resident, blocks))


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
        found = set()
        most_tiles = {1: 25, 2: 11, 4: 9 if self.planes == 1 else 5}[self.warp_tiles]
        for bundles, column_warps in self.column_splits():
            room = MAX_WARPS // column_warps
            piece_bytes = (
                self.stages * self.planes * bundles * PIECE_BYTES * self.tilings.best(BOX_PIXELS[0]).patch_pixels
            )
            fitting = max(
                1, min(16, max(2, 2 * room * most_tiles // self.taps), self.gpu.shared_bytes * 2 // 5 // piece_bytes)
            )
            pieces = self.pieces if self.pieces <= fitting else 1 << fitting.bit_length() - 1
            tiles = even_block(self.chunk_tiles(pieces), room * most_tiles)
            for row_warps in {ceil_div(tiles, most_tiles), min(room, ceil_div(tiles, max(2, most_tiles // 2)))}:
                most = 1 << (room // row_warps).bit_length() - 1
                for depths in {min(most, 4), max(1, most // 2)}:
                    warps = Warps(row_warps, column_warps, depths, ceil_div(tiles, row_warps), self.warp_tiles)
                    if self.taps * pieces <= MAX_CHUNK_PIECES and (warps.total >= 4 or depths == most):
                        found.add((warps, bundles, pieces))
        return found

    def registers(self, layout: Layout) -> int:
        warps = layout.warps
        loading = 52 if layout.stages > 1 else 88
        return warps.row_tiles * (4 * warps.column_tiles + 1) + max(
            loading, self.planes * (2 * warps.column_tiles + 8) + 24
        )

    def box_steps(self, layout: Layout) -> int:
        return ceil_div(math.prod(layout.tiling.box), 16)

    def shared_bytes(self, layout: Layout) -> int:
        box, rows = layout.tiling.box, layout.warps.tile_rows
        lines = layout.patch.lines(box) + math.prod(box[:3])
        places = layout.stages * self.box_steps(layout) * 16 * 16
        return max(self.tables_offset(layout) + 2 * lines * LINE_BYTES + places + rows // 2, rows * 8)

    def row_tiles(self, layout: Layout) -> int:
        return ceil_div(16 * self.chunk_tiles(layout.patch.bundle_pieces), layout.warps.tile_rows)

    def tiles(self, layout: Layout) -> int:
        return self.column_tiles(layout) * self.row_tiles(layout) * self.chunks(layout)

    def cycles(self, layout: Layout, resident: int, splits: int) -> float:
        warps = layout.warps
        x_pieces = layout.patch.bundle_pieces * layout.block_bundles * layout.tiling.patch_pixels
        y_pieces = math.prod(layout.tiling.box) * warps.tile_columns // 8
        steps = ceil_div(self.box_steps(layout), warps.depths)
        work = self.work(warps, steps, [(x_pieces, self.gather), (y_pieces, self.y_gather)], layout.stages, 1)
        work = work._replace(barriers=work.barriers + 2)  # listing the two patches' lines takes as long
        blocks = ceil_div(self.tiles(layout) * splits, self.gpu.multiprocessors)
        boxes = ceil_div(layout.tiling.boxes, splits) * box_cycles(work, min(resident, blocks))
        return blocks * (boxes + warps.tile_rows * warps.tile_columns / 8)
