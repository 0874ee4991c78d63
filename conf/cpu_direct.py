"""Plans `cpu:direct`: a register-tiled microkernel over pointers to src's channel rows."""

from dataclasses import dataclass

from convprim.conf.dtypes import COMPLEX
from convprim.conf.geometry import ceil_div, even_block, round_up
from convprim.conf.machine import Cpu
from convprim.conf.plan import Conf, PackedFormat, require, require_within
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import ALIGNMENT, WORKING_BYTES, Scratch, book

# The register tile, as in cpu/src/kernels/microkernel.h.
TILE_PIXELS = 6
TILE_VECTORS = {"generic": 2, "avx2": 2, "avx512": 4}

POINTER_BYTES = 8
TASKS_PER_THREAD = 8
SECONDS_PER_POINTER = 1.2e-9
SECONDS_PER_TILE = 25e-9
SECONDS_PER_TRANSPOSED_ELEMENT = 0.8e-9


@dataclass(frozen=True)
class ConvDirectConf(Conf):
    isa: str
    threads: int
    panel_channels: int  # the register tile's width
    pixel_block: int  # a task is this many pixels by this many panels
    panel_block: int
    reorders_src: bool


def plan(problem: Problem, cpu: Cpu, limit: int | None) -> ConvDirectConf:
    require(problem.kernel_pass == "forward", "runs only the forward pass of a convolution")
    require(problem.wide not in COMPLEX, "takes no complex numbers")
    geometry = problem.geometry
    itemsize = problem.wide.itemsize
    lanes = cpu.vector_bytes // itemsize
    panel_channels = TILE_VECTORS[cpu.isa] * lanes
    panels = ceil_div(geometry.y_channels, panel_channels)
    weight_bytes = geometry.groups * round_up(geometry.y_channels, lanes) * geometry.columns * itemsize
    require(
        weight_bytes <= geometry.weight_count * itemsize + WORKING_BYTES // 2,
        "padding these narrow groups to whole vectors would take too much memory",
    )
    has_rows = problem.channels_last or geometry.groups * geometry.x_channels == 1
    reorders_src = not has_rows or problem.x.dtype != problem.wide
    src_copy = {"src": geometry.x_pixels * geometry.groups * geometry.x_channels * itemsize}

    def scratch_with(row_pointers: int) -> Scratch:
        always = {"zero_row": geometry.x_channels * itemsize, "row_pointers": row_pointers}
        return book(
            always | (src_copy if reorders_src else {}),
            unpacked={"weights": weight_bytes},
            strided={} if reorders_src else src_copy,
        )

    # Only the lists of row pointers can shrink: first to one tile for each thread, then to fewer threads.
    tile_bytes = round_up(TILE_PIXELS * geometry.tap_count * POINTER_BYTES, ALIGNMENT)
    require(tile_bytes <= WORKING_BYTES // 4, "the filter has too many taps")
    require_within(scratch_with(tile_bytes), limit)
    room = WORKING_BYTES // 4 if limit is None else limit - scratch_with(0).nbytes
    seconds = _serial_seconds(problem, cpu, lanes, panels, reorders_src)
    threads = min(cpu.useful_threads(seconds), room // tile_bytes)
    tiles, panel_block = _blocks(problem, cpu, threads, panels)
    tiles = min(tiles, room // tile_bytes // threads)
    return ConvDirectConf(
        seconds=seconds / threads,
        scratch=scratch_with(threads * tiles * tile_bytes),
        packed_format=PackedFormat(
            f"cpu:panels:{cpu.isa}{problem.weights_adjustment}", weight_bytes, holds_zero_point=True
        ),
        isa=cpu.isa,
        threads=threads,
        panel_channels=panel_channels,
        pixel_block=tiles * TILE_PIXELS,
        panel_block=panel_block,
        reorders_src=reorders_src,
    )


def _blocks(problem: Problem, cpu: Cpu, threads: int, panels: int) -> tuple[int, int]:
    """How many tiles of pixels, and how many panels, make one task."""
    geometry, itemsize = problem.geometry, problem.wide.itemsize
    # A block's src stays in L2 while the panels pass over it. Weights that don't fit there want fewer, larger blocks.
    weights_fit = geometry.y_channels * geometry.columns * itemsize <= cpu.l2_bytes // 2
    pixel_bytes = geometry.x_channels * itemsize * min(geometry.tap_count, 2) + geometry.tap_count * POINTER_BYTES
    all_tiles = ceil_div(max(geometry.y_pixels, 1), TILE_PIXELS)
    tiles = even_block(all_tiles, min(cpu.l2_bytes // (8 if weights_fit else 2) // (TILE_PIXELS * pixel_bytes), 64))

    blocks = geometry.groups * ceil_div(all_tiles, tiles)
    wanted = 1 if threads == 1 else threads * TASKS_PER_THREAD
    panel_block = even_block(panels, panels // ceil_div(wanted, blocks))
    return ceil_div(tiles, ceil_div(wanted, blocks * ceil_div(panels, panel_block))), panel_block


def _serial_seconds(problem: Problem, cpu: Cpu, lanes: int, panels: int, reorders_src: bool) -> float:
    geometry = problem.geometry
    pixels = round_up(geometry.y_pixels, TILE_PIXELS) * geometry.groups
    # One vector's worth of sums can't hide the FMA latency.
    channels = max(round_up(geometry.y_channels, lanes), 1.4 * lanes)
    seconds = 2 * pixels * channels * geometry.columns / (0.9 * cpu.core_flops(problem.wide.itemsize))
    seconds += pixels * geometry.tap_count * (1 + panels / 4) * SECONDS_PER_POINTER
    seconds += pixels / TILE_PIXELS * panels * SECONDS_PER_TILE
    if reorders_src:
        elements = geometry.x_pixels * geometry.groups * geometry.x_channels
        seconds += elements * SECONDS_PER_TRANSPOSED_ELEMENT
        # A huge copy is worth avoiding even at some cost in time.
        seconds *= 1 if elements * problem.wide.itemsize <= 4 * WORKING_BYTES else 4
    if not problem.channels_last:
        seconds += pixels * geometry.y_channels * SECONDS_PER_TRANSPOSED_ELEMENT
    return seconds
