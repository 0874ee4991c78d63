"""Plans `cuda:sm90`: whether TMA can address the problem, and the tile that the cost model expects to be fastest."""

from dataclasses import dataclass
from typing import NamedTuple

from convprim.conf.dtypes import HALVES
from convprim.conf.geometry import Geometry, ceil_div, round_up
from convprim.conf.machine import Gpu
from convprim.conf.plan import Conf, PackedFormat, require, require_within
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import book
from convprim.conf.spec import nbytes

CAPABILITY = (9, 0)
SLAB_PIXELS = 64
STAGE_CHANNELS = 64
ROW_BYTES = 128
ROW_ALIGNMENT = 8  # TMA wants each pixel's channels to start on 16 bytes
MAX_STAGES = 8
MAX_STRIDE = 8
MAX_INDEX = 2**31 - 2**10
CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by rank, for the im2col corners and the tap offsets alike

LAUNCH_SECONDS = 4e-6
TENSOR_FLOPS_PER_CYCLE = 3900
L2_BYTES_PER_CYCLE = 62


class Tile(NamedTuple):
    consumers: int  # warpgroups
    slabs: int  # of 64 pixels, for each consumer
    channels: int

    @property
    def pixels(self) -> int:
        return self.consumers * self.slabs * SLAB_PIXELS

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * 128

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.channels) * ROW_BYTES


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


@dataclass(frozen=True)
class ConvSm90Conf(Conf):
    tile: Tile
    stages: int
    blocks: int
    shared_bytes: int
    reorders_src: bool
    stores_by_tma: bool
    packed_strides: tuple[int, ...]


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvSm90Conf:
    require(gpu.capability == CAPABILITY, f"needs a Hopper GPU, which {gpu.name} is not")
    require(problem.kernel_pass == "forward", "runs only the forward pass of a convolution")
    require(problem.x.dtype in HALVES, f"takes float16 and bfloat16, not {problem.x.dtype}")
    g = problem.geometry
    require(g.padding_mode == "zeros", "TMA pads only with zeros")
    _require_addressable(g, problem.rank)

    channels = g.groups * g.x_channels
    reorders_src = not problem.channels_last or channels % ROW_ALIGNMENT != 0
    stores_by_tma = problem.channels_last and problem.y.dtype in HALVES and g.y_channels % ROW_ALIGNMENT == 0
    src_copy = {"src": g.x_pixels * round_up(channels, ROW_ALIGNMENT) * 2}
    pitch = round_up(g.x_channels, ROW_ALIGNMENT)
    weight_bytes = g.groups * g.y_channels * g.tap_count * pitch * 2
    weights_copy = {"weights": weight_bytes}
    in_place = problem.weights_layout[-2] == "X" and not problem.flip and pitch == g.x_channels
    strided = {"dst": nbytes(problem.y) if stores_by_tma else 0} | ({} if reorders_src else src_copy)
    scratch = book(
        src_copy if reorders_src else {},
        unpacked={} if in_place else weights_copy,
        strided=strided | (weights_copy if in_place else {}),
    )
    require_within(scratch, limit)

    seconds, tile = min((_seconds(g, tile, gpu, stores_by_tma), tile) for tile in TILES)
    if reorders_src:
        seconds += LAUNCH_SECONDS + 4 * src_copy["src"] / gpu.bytes_per_second
    # Room to align the stages, two barriers for each, and two outgoing slabs for each consumer.
    fixed_bytes = 1024 + 16 * MAX_STAGES + stores_by_tma * tile.consumers * 2 * SLAB_PIXELS * ROW_BYTES
    stages = min(MAX_STAGES, (gpu.shared_bytes - fixed_bytes) // tile.stage_bytes)
    return ConvSm90Conf(
        seconds=seconds,
        scratch=scratch,
        packed_format=PackedFormat("cuda:OXI", weight_bytes),
        tile=tile,
        stages=stages,
        blocks=min(gpu.multiprocessors, _tile_count(g, tile)),
        shared_bytes=fixed_bytes + stages * tile.stage_bytes,
        reorders_src=reorders_src,
        stores_by_tma=stores_by_tma,
        packed_strides=(g.tap_count * pitch, 1, g.taps[1] * g.taps[2] * pitch, g.taps[2] * pitch, pitch),
    )


def _require_addressable(g: Geometry, rank: int) -> None:
    require(
        g.groups == 1 or g.x_channels % STAGE_CHANNELS == 0,
        f"groups need a multiple of {STAGE_CHANNELS} input channels each, not {g.x_channels}",
    )
    require(max(g.stride) <= MAX_STRIDE, f"TMA takes strides up to {MAX_STRIDE}, not {max(g.stride)}")
    half = 1 << CORNER_BITS[rank] - 1
    for x, y, taps, stride, dilation, pad in zip(g.x_size, g.y_size, g.taps, g.stride, g.dilation, g.pad, strict=True):
        corners = (-pad, -pad + (y - 1) * stride - (x - 1))
        require(
            all(-half <= corner < half for corner in corners) and (taps - 1) * dilation < 2 * half,
            f"in {rank}D, TMA needs the first and last window to start within {half} of the image's ends, "
            f"and a filter that spans at most {2 * half}",
        )
    sample_bytes = g.x_pixels // max(g.batch, 1) * round_up(g.groups * g.x_channels, ROW_ALIGNMENT) * 2
    counts = (g.x_pixels, g.y_pixels, g.columns + g.tap_count, _tile_count(g, TILES[0]))
    require(max(counts) <= MAX_INDEX and sample_bytes < 2**40, "indexes pixels and tiles with 32 bits")


def _tile_count(g: Geometry, tile: Tile) -> int:
    return ceil_div(g.y_pixels, tile.pixels) * ceil_div(g.y_channels, tile.channels) * g.groups


def _seconds(g: Geometry, tile: Tile, gpu: Gpu, stores_by_tma: bool) -> float:
    steps = g.tap_count * ceil_div(g.x_channels, STAGE_CHANNELS)
    sums = tile.pixels * tile.channels
    multiplying = steps * 2 * sums * STAGE_CHANNELS / TENSOR_FLOPS_PER_CYCLE
    loading = steps * tile.stage_bytes / L2_BYTES_PER_CYCLE
    finishing = 300 + sums * (0.05 if stores_by_tma else 0.3)
    waves = ceil_div(_tile_count(g, tile), gpu.multiprocessors)
    return LAUNCH_SECONDS + waves * (max(multiplying, loading) + finishing) / gpu.clock_hz
