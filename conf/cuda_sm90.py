"""Plans `cuda:sm90`: the tile and the split of the depth that the cost model expects to be fastest."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from convprim.conf.cuda_bias import plan_bias_gradient
from convprim.conf.dtypes import HALVES
from convprim.conf.geometry import ceil_div, round_up
from convprim.conf.machine import Gpu
from convprim.conf.plan import Conf, PackedFormat, require, require_within
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import WORKING_BYTES, Scratch, book
from convprim.conf.tma_windows import Axis, windows

CAPABILITY = (9, 0)
SLAB_ROWS = 64
STAGE_DEPTH = 64
LINE_BYTES = 128
LINE_ALIGNMENT = 8  # TMA wants each pixel's channels to start on 16 bytes
MAX_STAGES = 8
MAX_INDEX = 2**31 - 2**10

LAUNCH_SECONDS = 3e-6
TENSOR_FLOPS_PER_CYCLE = 3900
L2_BYTES_PER_CYCLE = 62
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

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * 128

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES


# Each leaves room for four stages. Larger tiles, with three, are slower.
TILES = (
    Tile(1, 1, 64),
    Tile(1, 1, 128),
    Tile(2, 1, 64),
    Tile(2, 1, 128),
    Tile(2, 1, 256),
    Tile(2, 2, 64),
    Tile(2, 2, 128),
    Tile(3, 1, 64),
    Tile(3, 1, 128),
)


class Gemm(NamedTuple):
    matrices: int  # groups times phases
    rows: int
    columns: int
    steps: float  # the mean over the phases
    has_short_lines: bool

    def tiles(self, tile: Tile) -> int:
        return self.matrices * ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)


@dataclass(frozen=True)
class ConvSm90Conf(Conf):
    tile: Tile
    stages: int
    tiles: int
    blocks: int
    shared_bytes: int
    store: Store
    splits: int
    steps_per_split: int
    windows: tuple[Axis, ...] = field(repr=False)
    packed_strides: tuple[int, ...]
    bias_parts: int | None


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm90Conf:
    require(gpu.capability == CAPABILITY, f"needs a Hopper GPU, which {gpu.name} is not")
    for slot in (slot for slot in problem.slots[:3] if not slot.written):
        require(slot.spec.dtype in HALVES, f"takes float16 and bfloat16, not {slot.spec.dtype}")
    g = problem.geometry
    axes = windows(g, problem.rank, problem.kernel_pass == "backward_data")
    gemm = _as_gemm(problem, axes)
    _require_addressable(problem, gemm)
    store = _store(problem)
    packed_format, packed_strides = _packed_layout(problem)

    bare, copied_bytes = _book(problem, store, packed_format, {})
    room = (WORKING_BYTES if limit is None else limit - bare.nbytes) - 512
    bias_parts, bias_bytes = plan_bias_gradient(problem, gpu, room)
    split_bytes = g.weight_count * 4
    most_splits = (room - bias_bytes) // split_bytes if problem.pass_ == "backward_weights" else 1
    seconds, tile, splits = min(
        (_seconds(gemm, tile, splits, split_bytes, store, gpu), tile, splits)
        for tile in TILES
        for splits in _useful_splits(gemm, tile, gpu, most_splits)
    )
    steps_per_split = max(1, math.ceil(gemm.steps / splits))
    splits = max(1, math.ceil(gemm.steps / steps_per_split))
    partials = {"partials": splits * split_bytes if splits > 1 else 0, "bias_sums": bias_bytes}
    scratch, _ = _book(problem, store, packed_format, partials)
    require_within(scratch, limit)

    # Room to align the stages, two barriers for each, and two outgoing slabs for each consumer.
    fixed_bytes = 1024 + 16 * MAX_STAGES + (store != "by_element") * tile.consumers * 2 * SLAB_ROWS * LINE_BYTES
    stages = min(MAX_STAGES, (gpu.shared_bytes - fixed_bytes) // tile.stage_bytes)
    return ConvSm90Conf(
        seconds=seconds + sum(LAUNCH_SECONDS + 4 * nbytes / gpu.bytes_per_second for nbytes in copied_bytes),
        scratch=scratch,
        packed_format=packed_format,
        tile=tile,
        stages=stages,
        tiles=gemm.tiles(tile) * splits,
        blocks=min(gpu.multiprocessors, gemm.tiles(tile) * splits),
        shared_bytes=fixed_bytes + stages * tile.stage_bytes,
        store=store,
        splits=splits,
        steps_per_split=steps_per_split,
        windows=axes,
        packed_strides=packed_strides,
        bias_parts=bias_parts,
    )


def has_phases(problem: Problem) -> bool:
    return problem.kernel_pass == "backward_data" and max(problem.stride) > 1


def _channels(problem: Problem) -> tuple[int, int]:
    """In one group: those of the image that the windows slide over, and the GEMM's columns."""
    g = problem.geometry
    return (g.y_channels, g.x_channels) if problem.kernel_pass == "backward_data" else (g.x_channels, g.y_channels)


def _as_gemm(problem: Problem, axes: tuple[Axis, ...]) -> Gemm:
    g = problem.geometry
    channels, columns = _channels(problem)
    pixels, phases = g.batch * math.prod(axis.pixels for axis in axes), math.prod(axis.phases for axis in axes)
    chunks = math.prod(sum(own.number for own in axis.taps) for axis in axes) * ceil_div(channels, STAGE_DEPTH)
    if problem.pass_ == "backward_weights":
        return Gemm(g.groups, chunks * SLAB_ROWS, columns, ceil_div(pixels, STAGE_DEPTH), channels < STAGE_DEPTH)
    return Gemm(g.groups * phases, pixels, columns, chunks / phases, channels < STAGE_DEPTH)


def _require_addressable(problem: Problem, gemm: Gemm) -> None:
    g = problem.geometry
    channels, columns = _channels(problem)
    if problem.pass_ == "backward_weights":
        require(g.batch > 0, "TMA can't describe an empty batch")
        aligned = channels % LINE_ALIGNMENT == columns % LINE_ALIGNMENT == 0
        require(g.groups == 1 or aligned, f"groups need a multiple of {LINE_ALIGNMENT} channels each")
    else:
        # A stage would otherwise read into the next group, whose NaN would survive a weight of zero.
        aligned = channels % STAGE_DEPTH == 0
        require(
            g.groups == 1 or aligned, f"groups need a multiple of {STAGE_DEPTH} input channels each, not {channels}"
        )
    sample_bytes = max(_copy_bytes(problem).values()) // max(g.batch, 1)
    counts = (g.x_pixels, g.y_pixels, gemm.rows, g.tap_count * round_up(channels, STAGE_DEPTH), gemm.tiles(TILES[0]))
    require(max(counts) <= MAX_INDEX and sample_bytes < 2**40, "indexes pixels and tiles with 32 bits")


def _store(problem: Problem) -> Store:
    out = problem.y if problem.kernel_pass == "forward" else problem.x
    in_lines = problem.channels_last and out.dtype in HALVES and _channels(problem)[1] % LINE_ALIGNMENT == 0
    if problem.pass_ == "backward_weights" or not in_lines:
        return "by_element"
    return "by_lines" if has_phases(problem) else "by_tma"


def _packed_layout(problem: Problem) -> tuple[PackedFormat | None, tuple[int, ...]]:
    """A line of the summed channels for each column and tap, as strides for (group, k, c, d, h, w)."""
    g = problem.geometry
    if problem.pass_ == "backward_weights":
        return None, (0,) * 6
    channels, columns = _channels(problem)
    pitch = round_up(channels, LINE_ALIGNMENT)
    spatial = (g.taps[1] * g.taps[2] * pitch, g.taps[2] * pitch, pitch)
    group = columns * g.tap_count * pitch
    nbytes = g.groups * group * 2
    if problem.kernel_pass == "forward":
        return PackedFormat("cuda:OXI", nbytes), (group, g.tap_count * pitch, 1, *spatial)
    return PackedFormat("cuda:IXO", nbytes), (group, 1, g.tap_count * pitch, *spatial)


def _copy_bytes(problem: Problem) -> dict[str, int]:
    """Of x and y, channels last with aligned lines."""
    g = problem.geometry
    sizes = {"x": (g.x_pixels, g.x_channels), "y": (g.y_pixels, g.y_channels)}
    return {
        name: pixels * round_up(g.groups * channels, LINE_ALIGNMENT) * 2 for name, (pixels, channels) in sizes.items()
    }


def _book(
    problem: Problem, store: Store, packed: PackedFormat | None, always: dict[str, int]
) -> tuple[Scratch, list[int]]:
    """The scratch, and the size of each image that must be copied on every call."""
    g = problem.geometry
    written = {"forward": "y", "backward_data": "x"}.get(problem.kernel_pass)
    copied: dict[str, int] = {}
    unpacked: dict[str, int] = {}
    strided: dict[str, int] = {}
    for (name, nbytes), channels in zip(_copy_bytes(problem).items(), (g.x_channels, g.y_channels), strict=True):
        if name != written and not (problem.channels_last and g.groups * channels % LINE_ALIGNMENT == 0):
            copied[name] = nbytes
        elif name != written or store != "by_element":
            strided[name] = nbytes
    if packed is not None:
        as_packed = problem.kernel_pass == "forward" and problem.weights_layout in ("OXI", "IXO") and not problem.flip
        (strided if as_packed and g.x_channels % LINE_ALIGNMENT == 0 else unpacked)["weights"] = packed.nbytes
    return book(always | copied, unpacked=unpacked, strided=strided), list(copied.values())


def _useful_splits(gemm: Gemm, tile: Tile, gpu: Gpu, most: int) -> set[int]:
    """Those that come closest to a whole number of waves."""
    most = min(most, int(gemm.steps) // 4)
    return {max(1, min(most, waves * gpu.multiprocessors // max(gemm.tiles(tile), 1))) for waves in range(5)}


def _seconds(gemm: Gemm, tile: Tile, splits: int, split_bytes: int, store: Store, gpu: Gpu) -> float:
    sums = tile.rows * tile.columns
    loading = tile.stage_bytes / L2_BYTES_PER_CYCLE * (SHORT_LINE_SLOWDOWN if gemm.has_short_lines else 1)
    step = max(2 * sums * STAGE_DEPTH / TENSOR_FLOPS_PER_CYCLE, loading)
    finishing = 300 + sums * CYCLES_PER_STORED_SUM[store]
    waves = ceil_div(gemm.tiles(tile) * splits, gpu.multiprocessors)
    reducing = LAUNCH_SECONDS + 2 * splits * split_bytes / gpu.bytes_per_second if splits > 1 else 0
    return LAUNCH_SECONDS + waves * (gemm.steps / splits * step + finishing) / gpu.clock_hz + reducing
