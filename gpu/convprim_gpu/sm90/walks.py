"""A problem as the matrix product that `cuda:sm90`'s tiles walk through."""

import contextlib
import math
from typing import NamedTuple

from convprim_conf.planning import Declined, require
from convprim_conf.problem import Problem, ceil_div, round_up
from convprim_gpu.hopper.tma import LINE_ALIGNMENT, padded_image_bytes
from convprim_gpu.sm90 import tiles
from convprim_gpu.sm90.tiles import Gemm, Operands, Tile
from convprim_gpu.sm90.windows import Axis, windows

MAX_INDEX = 2**31 - 2**10


class Walk(NamedTuple):
    """The problem as a tile sees it, which depends on whether its taps slide."""

    windows: tuple[Axis, ...]
    gemm: Gemm


def plane_bytes(problem: Problem) -> int:
    return math.prod(problem.geometry.y_size) * problem.src.dtype.itemsize


def padded_plane(problem: Problem, operands: Operands) -> int:
    load_pixels = 1 if operands.copy_bytes else operands.depth if operands.sums_pixels else tiles.SLAB_ROWS
    return round_up(math.prod(problem.geometry.y_size), load_pixels) if operands.planar else 0


def slide(problem: Problem) -> int:
    return (tiles.SLIDING_TAPS - 1) * problem.dilation[-1]


def walk(problem: Problem, operands: Operands, *, slides: bool) -> Walk:
    axes = windows(problem.geometry, problem.rank, problem.kernel_pass == "backward_data", slides * slide(problem))
    return Walk(axes, _as_gemm(problem, operands, axes, slides))


def sliding_walk(problem: Problem, operands: Operands) -> Walk | None:
    """If the problem has three taps that are close together."""
    g = problem.geometry
    suits = g.taps[2] == tiles.SLIDING_TAPS and g.stride[2] == 1 and slide(problem) <= tiles.MOST_SLIDE
    if suits and not problem.has_phases and not operands.limbs:
        with contextlib.suppress(Declined):
            return walk(problem, operands, slides=True)
    return None


def _as_gemm(problem: Problem, operands: Operands, axes: tuple[Axis, ...], slides: bool) -> Gemm:
    g, width, line = problem.geometry, operands.chunk_channels, operands.chunk_channels * operands.itemsize
    channels, columns = problem.gemm_channels
    pixels = g.batch * (padded_plane(problem, operands) or math.prod(axis.pixels for axis in axes))
    phases, other = math.prod(axis.phases for axis in axes), columns if operands.sums_pixels else channels
    short = [(count % width > 0 and not operands.planar) / ceil_div(count, width) for count in (channels, other)]
    pitches = [round_up(g.groups * count * operands.itemsize, LINE_ALIGNMENT) for count in (channels, other)]
    if operands.planar:
        line, plane = tiles.LINE_BYTES, plane_bytes(problem)
        pitches = [plane, plane if operands.sums_pixels else pitches[1]]
    a_alignment, b_alignment = (math.gcd(pitch, line) for pitch in pitches)
    a_filled, b_filled = (min(1, pitch / line) for pitch in pitches)
    adjacent = 1 if problem.has_phases else slide(problem) if slides else math.prod(axis.pixels for axis in axes)
    instruction = tiles.INSTRUCTION_BYTES // operands.itemsize
    lines = (
        (short[0], short[1]),
        short[0] * (not g.is_pointwise and channels * operands.itemsize % LINE_ALIGNMENT > 0),
        (a_filled - a_alignment / line, b_filled - b_alignment / line),
        (a_filled * (a_alignment == LINE_ALIGNMENT), b_filled * (b_alignment == LINE_ALIGNMENT)),
        1 if operands.sums_pixels or operands.limbs else round_up(channels, instruction) / round_up(channels, width),
        math.gcd(g.groups * columns * operands.result_itemsize, tiles.LINE_BYTES),
        math.gcd(adjacent, LINE_ALIGNMENT // operands.result_itemsize),
    )
    chunks = math.prod(sum(own.number for own in axis.taps) for axis in axes) * ceil_div(channels, width)
    if operands.sums_pixels:
        steps = ceil_div(pixels, operands.depth)
        return Gemm(g.groups, 1, chunks * width, columns, steps, steps, 0, *lines)
    longest = math.prod(max(own.number for own in axis.taps) for axis in axes) * ceil_div(channels, width)
    taps, wasted_rows = (tiles.SLIDING_TAPS, slide(problem)) if slides else (1, 0)
    shared = 1 if problem.has_phases else ceil_div(channels, width)
    return Gemm(g.groups, phases, pixels, columns, chunks // taps, longest // taps, wasted_rows, *lines, shared)


def require_addressable(problem: Problem, operands: Operands, gemm: Gemm) -> None:
    g = problem.geometry
    channels, columns = problem.gemm_channels
    if operands.sums_pixels:
        require(g.batch > 0, "TMA can't describe an empty batch")
        step = LINE_ALIGNMENT // operands.itemsize
        is_aligned = channels % step == columns % step == 0
        require(g.groups == 1 or is_aligned, f"groups need a multiple of {step} channels each")
    else:
        # A stage would otherwise read into the next group, whose NaN would survive a weight of zero.
        step = operands.depth
        reason = f"groups need a multiple of {step} input channels each, not {channels}"
        require(g.groups == 1 or channels % step == 0, reason)
    sample_bytes = max(padded_image_bytes(problem).values()) // max(g.batch, 1)
    pixels = (gemm.steps * operands.depth, g.x_pixels, g.y_pixels, gemm.rows, *map(math.prod, (g.x_size, g.y_size)))
    counts = (*pixels, 3 * g.tap_count * round_up(channels, 128), g.groups * columns, gemm.tiles(Tile(1, 1, 32)))
    require(max(counts) <= MAX_INDEX and sample_bytes < 2**40, "indexes pixels and tiles with 32 bits")
