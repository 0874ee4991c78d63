"""Plans `cuda:sm90`: the tile and the split of the depth that the cost model expects to be fastest."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from convprim.conf.cuda_bias import plan_bias_gradient
from convprim.conf.cuda_weights import plain_strides, with_derived
from convprim.conf.dtypes import BYTES, FLOAT32, HALVES
from convprim.conf.geometry import ceil_div, round_up
from convprim.conf.limbs import limb_count, limb_products
from convprim.conf.machine import Gpu
from convprim.conf.plan import Conf, PackedFormat, require
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import WORKING_BYTES, Scratch, book
from convprim.conf.spec import nbytes
from convprim.conf.tma_windows import Axis, windows

CAPABILITY = (9, 0)
SLAB_ROWS = 64
LINE_BYTES = 128
LINE_ALIGNMENT = 16  # TMA wants each pixel's channels to start on this many bytes
MAX_STAGES = 8
MAX_INDEX = 2**31 - 2**10

LAUNCH_SECONDS = 3e-6
TENSOR_FLOPS_PER_CYCLE = 3900  # with 16-bit operands
L2_BYTES_PER_CYCLE = 62
CYCLES_PER_LINE = 2
SPLITTING_CYCLES_PER_ROW = 3
QUANTISING_CYCLES_PER_SUM = 0.5
SHORT_LINE_SLOWDOWN = 2.7  # where TMA must fill each line up with zeros

Store = Literal["by_tma", "by_lines", "by_element"]
CYCLES_PER_STORED_SUM = {"by_tma": 0.05, "by_lines": 0.08, "by_element": 0.3}


class Tile(NamedTuple):
    consumers: int  # warpgroups
    slabs: int  # of 64 rows, for each consumer
    columns: int

    @property
    def rows(self) -> int:
        return self.consumers * self.slabs * SLAB_ROWS


# Each leaves room for four stages. Larger tiles, with three, are slower.
TILES = (
    Tile(1, 1, 64),
    Tile(1, 1, 128),
    Tile(1, 3, 64),
    Tile(2, 1, 64),
    Tile(2, 1, 128),
    Tile(2, 1, 256),
    Tile(2, 2, 64),
    Tile(2, 2, 96),
    Tile(2, 2, 128),
    Tile(3, 1, 64),
    Tile(3, 1, 128),
)
# A consumer of limbs holds two sets of sums.
LIMB_TILES = (Tile(1, 1, 64), Tile(2, 1, 32), Tile(2, 1, 64), Tile(2, 1, 128), Tile(2, 2, 32), Tile(2, 2, 64))


class Operands(NamedTuple):
    """How the values pass through a stage."""

    itemsize: int
    limbs: int  # 0 if the tensor cores take the values as they are
    depth: int
    across_lines: bool  # the depth counts pixels
    may_swap: bool  # the epilogue can take transposed sums

    def swaps(self, tile: Tile) -> bool:
        return self.may_swap and tile.columns == SLAB_ROWS and tile.slabs > 1

    def suits(self, tile: Tile) -> bool:
        whole_boxes = tile.columns % 64 == 0 or self.limbs > 0 or not (self.across_lines or self.itemsize == 1)
        return whole_boxes and (tile.slabs <= 2 or self.swaps(tile))

    @property
    def chunk_channels(self) -> int:
        return LINE_BYTES // self.itemsize if self.across_lines else self.depth

    @property
    def splits_b(self) -> bool:
        return self.across_lines and self.limbs > 0

    def loaded_bytes(self, tile: Tile) -> int:
        column_bytes = 2 * self.limbs if self.limbs and not self.across_lines else self.itemsize
        return self.depth * (tile.rows * self.itemsize + tile.columns * column_bytes)

    def stage_bytes(self, tile: Tile) -> int:
        return self.loaded_bytes(tile) + self.splits_b * self.limbs * max(64, tile.columns) * self.depth * 2


class Gemm(NamedTuple):
    groups: int
    phases: int
    rows: int
    columns: int
    steps: int  # of all the phases together
    longest_steps: int
    has_short_lines: bool

    def tiles(self, tile: Tile) -> int:
        return self.groups * self.phases * ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)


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
    swaps_operands: bool
    reduces: bool
    windows: tuple[Axis, ...] = field(repr=False)
    packed_strides: tuple[int, ...]
    derived_offset: int | None
    bias_parts: int | None


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm90Conf:
    require(gpu.capability == CAPABILITY, f"needs a Hopper GPU, which {gpu.name} is not")
    require(problem.src.dtype in (FLOAT32, *HALVES, *BYTES), f"has no tensor-core form of {problem.src.dtype}")
    require(problem.src.dtype not in BYTES or not problem.transposed, "takes 8-bit inputs only if not transposed")
    g, operands = problem.geometry, _operands(problem)
    axes = windows(g, problem.rank, problem.kernel_pass == "backward_data")
    gemm = _as_gemm(problem, operands, axes)
    _require_addressable(problem, operands, gemm)
    store = _store(problem)
    weights = _weights(problem, operands)

    bare, copied_bytes = _book(problem, store, weights, {})
    room = (WORKING_BYTES if limit is None else limit - bare.nbytes) - 512
    bias_parts, bias_bytes = plan_bias_gradient(problem, gpu, room)
    split_bytes = round_up(g.weight_count, 4) * 4
    most_splits = (room - bias_bytes) // split_bytes if operands.across_lines else 1
    # The reduction is also what corrects doubtful sums of limbs.
    require(
        most_splits > 0 or limit is not None or not operands.splits_b,
        "its partial sums would pass the default bound on scratch",
    )
    seconds, tile, splits, tiles_per_turn = min(
        (_seconds(gemm, operands, tile, splits, tiles_per_turn, split_bytes, store, gpu), tile, splits, tiles_per_turn)
        for tile in filter(operands.suits, LIMB_TILES if operands.limbs else TILES)
        for splits in _useful_splits(gemm, tile, gpu, most_splits)
        for tiles_per_turn in {1, gemm.phases}
    )
    reduces = splits > 1 or operands.splits_b
    scratch, _ = _book(problem, store, weights, {"partials": reduces * splits * split_bytes, "bias_sums": bias_bytes})

    # Room to align the stages, three barriers for each, and two outgoing slabs for each consumer.
    fixed_bytes = 1024 + 24 * MAX_STAGES + (store != "by_element") * tile.consumers * 2 * SLAB_ROWS * LINE_BYTES
    stages = min(MAX_STAGES, (gpu.shared_bytes - fixed_bytes) // operands.stage_bytes(tile))
    moving = (nbytes(problem.src) + nbytes(problem.dst)) / gpu.bytes_per_second
    copying = sum(LAUNCH_SECONDS + 4 * size / gpu.bytes_per_second for size in copied_bytes)
    return ConvSm90Conf(
        seconds=max(seconds, LAUNCH_SECONDS + moving) + copying,
        scratch=scratch,
        packed_format=weights.packed_format,
        tile=tile,
        limbs=operands.limbs,
        stage_depth=operands.depth,
        stages=stages,
        tiles=gemm.tiles(tile) * splits,
        tiles_per_turn=tiles_per_turn,
        blocks=min(gpu.multiprocessors, gemm.tiles(tile) * splits // tiles_per_turn),
        threads=(1 + operands.splits_b + tile.consumers) * 128,
        shared_bytes=fixed_bytes + stages * operands.stage_bytes(tile),
        store=store,
        splits=splits,
        swaps_operands=operands.swaps(tile),
        reduces=reduces,
        windows=axes,
        packed_strides=weights.strides,
        derived_offset=weights.derived_offset,
        bias_parts=bias_parts,
    )


def has_phases(problem: Problem) -> bool:
    return problem.kernel_pass == "backward_data" and max(problem.stride) > 1


def _channels(problem: Problem) -> tuple[int, int]:
    """In one group: those of the image that the windows slide over, and the GEMM's columns."""
    g = problem.geometry
    return (g.y_channels, g.x_channels) if problem.kernel_pass == "backward_data" else (g.x_channels, g.y_channels)


def _operands(problem: Problem) -> Operands:
    itemsize, limbs = problem.src.dtype.itemsize, limb_count(problem)
    full = LINE_BYTES // itemsize
    if problem.pass_ == "backward_weights":
        return Operands(itemsize, limbs, full, True, itemsize == 2)
    if limbs == 3:
        return Operands(itemsize, limbs, full, False, False)
    # float32 that may be rounded goes in as tf32, which wgmma takes only with the depth along the lines.
    channels = _channels(problem)[0]
    halves = channels <= full // 2 or (problem.groups > 1 and channels % full > 0)
    by_channel = all(op.per in ("channel", "tensor") for op, slot in problem.epilogue if slot is not None)
    may_swap = itemsize == problem.dst.dtype.itemsize == 2 and by_channel and _store(problem) == "by_tma"
    return Operands(itemsize, 0, full // 2 if halves else full, False, may_swap)


def _as_gemm(problem: Problem, operands: Operands, axes: tuple[Axis, ...]) -> Gemm:
    g, width = problem.geometry, operands.chunk_channels
    channels, columns = _channels(problem)
    pixels, phases = g.batch * math.prod(axis.pixels for axis in axes), math.prod(axis.phases for axis in axes)
    chunks = math.prod(sum(own.number for own in axis.taps) for axis in axes) * ceil_div(channels, width)
    if operands.across_lines:
        steps = ceil_div(pixels, operands.depth)
        return Gemm(g.groups, 1, chunks * width, columns, steps, steps, min(channels, columns) < width)
    longest = math.prod(max(own.number for own in axis.taps) for axis in axes) * ceil_div(channels, width)
    return Gemm(g.groups, phases, pixels, columns, chunks, longest, channels < width)


def _require_addressable(problem: Problem, operands: Operands, gemm: Gemm) -> None:
    g = problem.geometry
    channels, columns = _channels(problem)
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
    sample_bytes = max(_copy_bytes(problem).values()) // max(g.batch, 1)
    counts = (
        g.x_pixels,
        g.y_pixels,
        gemm.rows,
        3 * g.tap_count * round_up(channels, 128),
        g.groups * columns,
        gemm.tiles(TILES[0]),
    )
    require(max(counts) <= MAX_INDEX and sample_bytes < 2**40, "indexes pixels and tiles with 32 bits")


def _store(problem: Problem) -> Store:
    out = problem.y if problem.kernel_pass == "forward" else problem.x
    in_lines = problem.channels_last and _channels(problem)[1] * out.dtype.itemsize % LINE_ALIGNMENT == 0
    if problem.pass_ == "backward_weights" or not in_lines:
        return "by_element"
    return "by_lines" if has_phases(problem) else "by_tma"


class Weights(NamedTuple):
    packed_format: PackedFormat | None = None
    strides: tuple[int, ...] = (0,) * 6  # of the packed copy, for (group, k, c, d, h, w)
    copy_bytes: int = 0  # if TMA reads the copy
    derived_bytes: int = 0
    derived_offset: int | None = None


def _weights(problem: Problem, operands: Operands) -> Weights:
    """TMA reads a line of the summed channels for each column and tap."""
    g = problem.geometry
    if operands.across_lines:
        return Weights()
    channels, columns = _channels(problem)
    if operands.limbs:
        size = g.groups * columns * g.tap_count * round_up(channels, operands.depth) * 2 * operands.limbs
        plain = PackedFormat("cuda:plain", nbytes(problem.weights))
        packed_format, offset = with_derived(problem, plain, f"{problem.kernel_pass} limbs", size)
        return Weights(packed_format, plain_strides(problem), 0, size, offset)

    pitch = round_up(channels, LINE_ALIGNMENT // operands.itemsize)
    spatial = (g.taps[1] * g.taps[2] * pitch, g.taps[2] * pitch, pitch)
    group = columns * g.tap_count * pitch
    size = g.groups * group * operands.itemsize
    if problem.kernel_pass == "backward_data":
        return Weights(PackedFormat("cuda:IXO", size), (group, 1, g.tap_count * pitch, *spatial), size)
    copy, strides = PackedFormat("cuda:OXI", size), (group, g.tap_count * pitch, 1, *spatial)
    if operands.itemsize > 1:
        return Weights(copy, strides, size)
    sum_bytes = (g.tap_count + 1) * g.groups * columns * 4
    packed_format, offset = with_derived(problem, copy, "sums", sum_bytes)
    return Weights(packed_format, strides, size, sum_bytes, offset)


def _pixel_bytes(problem: Problem) -> dict[str, int]:
    g = problem.geometry
    return {
        "x": g.groups * g.x_channels * problem.x.dtype.itemsize,
        "y": g.groups * g.y_channels * problem.y.dtype.itemsize,
    }


def _copy_bytes(problem: Problem) -> dict[str, int]:
    """Of x and y, channels last with aligned lines."""
    pixels = {"x": problem.geometry.x_pixels, "y": problem.geometry.y_pixels}
    return {name: pixels[name] * round_up(size, LINE_ALIGNMENT) for name, size in _pixel_bytes(problem).items()}


def _book(problem: Problem, store: Store, weights: Weights, always: dict[str, int]) -> tuple[Scratch, list[int]]:
    """The scratch, and the size of each image that must be copied on every call."""
    written = {"forward": "y", "backward_data": "x"}.get(problem.kernel_pass)
    copied: dict[str, int] = {}
    unpacked = {"derived": weights.derived_bytes}
    strided: dict[str, int] = {}
    for (name, size), pixel_bytes in zip(_copy_bytes(problem).items(), _pixel_bytes(problem).values(), strict=True):
        if name != written and not (problem.channels_last and pixel_bytes % LINE_ALIGNMENT == 0):
            copied[name] = size
        elif name != written or store != "by_element":
            strided[name] = size
    as_packed = problem.kernel_pass == "forward" and problem.weights_layout in ("OXI", "IXO") and not problem.flip
    (strided if as_packed and weights.copy_bytes == nbytes(problem.weights) else unpacked)["weights"] = (
        weights.copy_bytes
    )
    return book(always | copied, unpacked=unpacked, strided=strided), list(copied.values())


def _useful_splits(gemm: Gemm, tile: Tile, gpu: Gpu, most: int) -> set[int]:
    """Those that come closest to a whole number of waves."""
    most = min(most, gemm.steps // 4)
    return {max(1, min(most, waves * gpu.multiprocessors // max(gemm.tiles(tile), 1))) for waves in range(5)}


def _seconds(
    gemm: Gemm,
    operands: Operands,
    tile: Tile,
    splits: int,
    tiles_per_turn: int,
    split_bytes: int,
    store: Store,
    gpu: Gpu,
) -> float:
    sums = tile.rows * tile.columns
    loading = operands.loaded_bytes(tile) / L2_BYTES_PER_CYCLE * (SHORT_LINE_SLOWDOWN if gemm.has_short_lines else 1)
    passes = limb_products(operands.limbs) if operands.limbs else operands.itemsize / 2
    # A narrow wgmma takes as long as a wider one, since it waits on its reads of A.
    columns = tile.columns if operands.limbs or operands.swaps(tile) else max(tile.columns, 128)
    multiplying = 2 * tile.rows * columns * operands.depth * passes / TENSOR_FLOPS_PER_CYCLE
    if operands.limbs:
        multiplying += tile.rows * SPLITTING_CYCLES_PER_ROW
        # One consumer splits and adds while the other multiplies.
        multiplying *= (1.15 if operands.splits_b else 1) * (
            1.4 if tile.consumers == 1 else 1.04 if tile.slabs == 1 else 1
        )
    step = max(multiplying, loading, (tile.rows + tile.columns) * CYCLES_PER_LINE)
    quantising = QUANTISING_CYCLES_PER_SUM / (1 + tile.consumers) if operands.itemsize == 1 else 0
    finishing = 300 + sums * (CYCLES_PER_STORED_SUM[store] + quantising)
    turn = (gemm.steps if tiles_per_turn > 1 else gemm.longest_steps) / splits * step + tiles_per_turn * finishing
    turns = ceil_div(gemm.tiles(tile) * splits // tiles_per_turn, gpu.multiprocessors)
    reduces = splits > 1 or operands.splits_b
    reducing = reduces * (LAUNCH_SECONDS + 2 * splits * split_bytes / gpu.bytes_per_second)
    return LAUNCH_SECONDS + turns * turn / gpu.clock_hz + reducing
