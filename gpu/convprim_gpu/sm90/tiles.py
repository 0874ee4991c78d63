"""The tiles of `cuda:sm90`, and what each is expected to cost."""

from typing import Literal, NamedTuple

from convprim_conf.problem import ceil_div, round_up
from convprim_conf.runtime import sizes_in
from convprim_gpu.common.limbs import limb_products
from convprim_gpu.common.limits import PIECE_BYTES
from convprim_gpu.rates import Rates

_HEADER = sizes_in("convprim_gpu/sm90/params.h")
SLAB_ROWS, LINE_BYTES = _HEADER["kSlabRows"], _HEADER["kWholeLineBytes"]
INSTRUCTION_BYTES = _HEADER["kInstructionBytes"]  # the depth of one wgmma
SLIDING_TAPS, MOST_SLIDE = _HEADER["kTapsPerSlide"], _HEADER["kMostSlide"]
MAX_STAGES = 12
L1_BYTES = 64 << 10  # left free for short copies, which wait there; half serves the slower steps of limbs

Store = Literal["by_tma", "by_lines", "by_runs", "by_planes", "by_element"]


class Tile(NamedTuple):
    consumers: int  # warpgroups
    slabs: int  # of 64 rows, for each consumer
    columns: int
    slides: bool = False  # the taps along w share one load
    paired: bool = False  # two blocks take neighbouring rows, and each loads half of B for both

    @property
    def blocks(self) -> int:
        return 1 + self.paired

    @property
    def rows(self) -> int:
        return self.consumers * self.slabs * SLAB_ROWS


TILES = (
    *(Tile(1, 1, columns) for columns in (64, 128)),
    *(Tile(2, 1, columns) for columns in (64, 128, 160, 192, 224, 256)),
    *(Tile(2, 2, columns) for columns in (32, 64, 96, 128)),
    *(Tile(3, 1, columns) for columns in (64, 128)),
    *(Tile(*sides, slides=True) for sides in ((2, 2, 32), (2, 2, 64), (3, 1, 64), (3, 3, 64))),
    *(Tile(*sides, paired=True) for sides in ((2, 1, 128), (2, 1, 192), (2, 1, 256), (3, 1, 128))),
)
# A consumer of limbs holds two sets of sums.
LIMB_TILES = (Tile(1, 1, 64), Tile(2, 1, 32), Tile(2, 1, 64), Tile(2, 1, 128), Tile(2, 2, 32), Tile(2, 2, 64))


class Gemm(NamedTuple):
    groups: int
    phases: int
    rows: int
    columns: int
    steps: int  # of all the phases together
    longest_steps: int
    wasted_rows: int  # of each tile
    short_lines: tuple[float, float]  # the share of A's lines and of B's that end early
    ragged_lines: float  # the share of A's that are of windows and end within 16 bytes
    straddling: tuple[float, float]  # the share of A's lines and of B's that lie across two cache lines
    half_sectors: tuple[float, float]  # how full A's lines and B's are, if every other starts in mid-sector, or 0
    multiplied: float  # the share of the steps' depth that is left without the instructions past the last channel
    alignment: int  # of the result's pixels, in bytes
    plane_run: int  # the pixels that a channels-first result can store at once
    chunks: int = 1  # of the channels, if the blocks of a cluster can share them out

    def tiles(self, tile: Tile) -> int:
        row_tiles = round_up(ceil_div(self.rows, tile.rows - self.wasted_rows), tile.blocks)
        return self.groups * self.phases * row_tiles * ceil_div(self.columns, tile.columns)


class Operands(NamedTuple):
    """How the values pass through a stage."""

    itemsize: int
    result_itemsize: int
    limbs: int  # 0 if the tensor cores take the values as they are
    depth: int
    sums_pixels: bool
    planar: bool = False  # a line is one channel's pixels, where it is otherwise one pixel's channels
    splits_ahead: bool = False  # another kernel has split y into limbs
    copy_bytes: int = 0  # if threads load the images, and not TMA: the size of each copy
    pads_weights: bool = False  # to whole lines, which then start on a cache line and need no zeros from TMA

    @property
    def chunk_channels(self) -> int:
        return LINE_BYTES // self.itemsize if self.sums_pixels else self.depth

    @property
    def splits_b(self) -> bool:
        return self.sums_pixels and self.limbs > 0 and not self.splits_ahead

    def needs_reducing(self, tile: Tile) -> bool:
        """Even without a split, since the reduction is what corrects doubtful sums."""
        return self.sums_pixels and (self.limbs > 0 or tile.slides)

    def suits(self, tile: Tile) -> bool:
        if tile.paired and (self.planar or self.copy_bytes or not self.sums_pixels):
            return False
        if tile.slides and self.sums_pixels != (tile.slabs == SLIDING_TAPS):
            return False
        return tile.columns % 64 == 0 or self.limbs > 0 or not (self.sums_pixels or self.itemsize == 1)

    def taps_per_step(self, tile: Tile) -> int:
        return SLIDING_TAPS if tile.slides and not self.sums_pixels else 1

    def a_bytes(self, tile: Tile) -> int:
        if tile.slides and self.sums_pixels:
            return tile.consumers * (self.depth + MOST_SLIDE) * LINE_BYTES
        return self.depth * tile.rows * self.itemsize

    def b_bytes(self, tile: Tile) -> int:
        if self.splits_ahead:
            return self.limb_bytes(tile)
        value_bytes = 2 * self.limbs if self.limbs and not self.sums_pixels else self.itemsize
        return self.taps_per_step(tile) * self.depth * tile.columns * value_bytes

    def limb_bytes(self, tile: Tile) -> int:
        return self.limbs * max(64, tile.columns) * self.depth * 2

    def stage_bytes(self, tile: Tile) -> int:
        return self.a_bytes(tile) + self.b_bytes(tile) + self.splits_b * self.limb_bytes(tile)

    def fixed_bytes(self, tile: Tile, store: Store) -> int:
        """Room to align the stages, their barriers, and each consumer's outbox for one slab."""
        row_bytes = {"by_element": 0, "by_runs": tile.columns * self.result_itemsize}.get(store, 2 * LINE_BYTES)
        return 1024 + 8 * (3 * MAX_STAGES + 1) + tile.consumers * SLAB_ROWS * row_bytes

    def stages(self, tile: Tile, store: Store, shared_bytes: int) -> int:
        l1_bytes = L1_BYTES // (2 if self.limbs else 1) if 0 < self.copy_bytes < PIECE_BYTES else 0
        return min(MAX_STAGES, (shared_bytes - l1_bytes - self.fixed_bytes(tile, store)) // self.stage_bytes(tile))

    def _copying_cycles(self, tile: Tile, rates: Rates) -> float:
        copied = self.a_bytes(tile) + self.sums_pixels * self.b_bytes(tile)
        return copied / rates.sm90_copied_bytes_per_cycle[self.copy_bytes] if self.copy_bytes else 0

    def _issuing_cycles(self, tile: Tile, gemm: Gemm, rates: Rates, keeps_weights: bool) -> float:
        """TMA takes its time over each line, however short."""
        line_bytes = self.chunk_channels * self.itemsize
        a_lines, weight_lines = (
            self.a_bytes(tile) / line_bytes,
            min(tile.columns, gemm.columns) * self.taps_per_step(tile),
        )
        b_lines = self.b_bytes(tile) / line_bytes / tile.blocks if self.sums_pixels else weight_lines
        b_lines *= not (keeps_weights or self.pads_weights)
        (a_short, b_short), (a_cycles, b_cycles) = gemm.short_lines, rates.sm90_short_line_cycles
        b_cycles = a_cycles if self.sums_pixels else b_cycles * max(1, self.limbs)
        halves = a_lines * gemm.half_sectors[0] + b_lines * gemm.half_sectors[1]
        padding = a_lines * a_short * a_cycles + b_lines * b_short * b_cycles
        padding += a_lines * gemm.ragged_lines * rates.sm90_ragged_line_cycles
        return a_lines * rates.sm90_line_cycles + padding + halves * rates.sm90_half_sector_cycles

    def step_cycles(self, tile: Tile, gemm: Gemm, rates: Rates, keeps_weights: bool, in_cluster: bool) -> float:
        a_bytes, b_bytes, taps = self.a_bytes(tile), self.b_bytes(tile), self.taps_per_step(tile)
        b_straddling = 0 if self.pads_weights else gemm.straddling[1] / tile.blocks
        straddling = rates.sm90_straddling_share * (a_bytes * gemm.straddling[0] + b_bytes * b_straddling)
        loading = (a_bytes + b_bytes + straddling) / rates.sm90_l2_bytes_per_cycle
        loading *= rates.sm90_cluster_load_slowdown if in_cluster else 1
        loading *= rates.sm90_half_line_slowdown if self.chunk_channels * self.itemsize < LINE_BYTES else 1
        copying = self._copying_cycles(tile, rates)
        loading = max(loading, copying or self._issuing_cycles(tile, gemm, rates, keeps_weights))
        passes = limb_products(self.limbs) if self.limbs else self.itemsize / 2
        multiplying = 2 * taps * tile.rows * tile.columns * self.depth * passes / rates.sm90_flops_per_cycle
        multiplying *= gemm.multiplied * (rates.sm90_pair_slowdown if tile.paired else 1)
        multiplying *= rates.sm90_sliding_sums_slowdown if tile.slides and self.sums_pixels else 1
        multiplying += loading * rates.sm90_loading_shares[copying > 0]
        if self.limbs:
            # One consumer splits and adds while the other multiplies.
            multiplying += tile.rows * rates.sm90_splitting_cycles
            multiplying *= rates.sm90_one_consumer_slowdown if tile.consumers == 1 else 1
            return max(multiplying * (rates.sm90_splitting_b_slowdown if self.splits_b else 1), loading)
        b_reads = tile.consumers * (1 if tile.slides and self.sums_pixels else tile.slabs)
        read_bytes = taps * self.depth * tile.rows * self.itemsize + a_bytes + (1 + b_reads) * b_bytes
        reading = read_bytes * (1 + gemm.multiplied) / 2 / rates.shared_bytes_per_cycle
        unshared = a_bytes / rates.sm90_image_bytes_per_cycle if gemm.columns <= tile.columns else 0
        return max(multiplying, loading, reading, unshared)
