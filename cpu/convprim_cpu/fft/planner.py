"""Picks the length of `cpu:fft`'s blocks on each axis."""

import itertools
import math
from dataclasses import dataclass, field

from convprim_conf.planning import Conf, Cpu, OverLimit, overlap_save
from convprim_conf.planning.overlap_save import FAST_LENGTHS, Side
from convprim_conf.problem import COMPLEX, Geometry, Problem, ceil_div, round_up
from convprim_conf.runtime import WORKING_BYTES, Copies, Scratch, book
from convprim_cpu.rates import rates_of

SIDE_BY_SIDE_LINES = 4  # that NumPy transforms in one vector
TASK_POINTS = 1 << 16  # which repay a task's Python


@dataclass(frozen=True, kw_only=True)
class ConvFftConf(Conf):
    isa: str
    threads: int
    block: tuple[int, ...]
    kept: tuple[int, ...]
    blocks_per_task: int
    axes: tuple[int, ...] = field(repr=False)  # that are transformed
    spectrum: tuple[int, ...] = field(repr=False)  # the shape of a block's
    bias_parts: None = field(default=None, repr=False)


def spectra_of_block(g: Geometry) -> int:
    """With several channels, an output's sum and its next term have spectra of their own."""
    return g.x_channels + 2 * (g.x_channels * g.y_channels > 1)


def least_seconds(problem: Problem, cpu: Cpu) -> float:
    g, rates = problem.geometry, rates_of(cpu)
    points = g.y_pixels * g.groups * (g.x_channels + g.y_channels)
    seconds = rates.fft_task_seconds + points * rates.fft_point_cycles / rates.clock_hz / cpu.threads
    return seconds if problem.algorithm == "auto" else 0  # planning then gives the reason


def plan(problem: Problem, cpu: Cpu, limit: int | None) -> ConvFftConf:
    g, axes = problem.geometry, overlap_save.transformed_axes(problem)
    blocks = list(
        itertools.product(*(overlap_save.sides(g, axis, FAST_LENGTHS if axis in axes else None) for axis in range(3)))
    )
    least = math.inf
    for room in ((cpu.threads, TASK_POINTS), (ceil_div(cpu.threads, 4), TASK_POINTS // 16), (1, 0)):
        for seconds, sides, *cut in sorted(_estimate(problem, cpu, axes, sides, *room) for sides in blocks):
            conf = _conf(problem, cpu, seconds, axes, sides, *cut)
            if conf.scratch.nbytes <= (WORKING_BYTES if limit is None else limit):
                return conf
            least = min(least, conf.scratch.nbytes)
    raise OverLimit(int(least))


def _estimate(
    problem: Problem, cpu: Cpu, axes: tuple[int, ...], sides: tuple[Side, ...], threads: int, task_points: int
) -> tuple[float, tuple[Side, ...], int, int]:
    """The seconds, the sides, and how many threads take how many blocks at a time."""
    g, rates = problem.geometry, rates_of(cpu)
    points, transformed = math.prod(side.length for side in sides), math.prod(sides[axis].length for axis in axes)
    blocks = max(1, g.batch * math.prod(side.blocks for side in sides))
    own_lines = points // sides[axes[-1]].length
    together = round_up(ceil_div(task_points, points), ceil_div(SIDE_BY_SIDE_LINES, own_lines)) if task_points else 1
    together = min(together, ceil_div(blocks, threads))
    tasks = g.groups * ceil_div(blocks, together)

    is_distant = 2 * min(together, SIDE_BY_SIDE_LINES) * points * problem.wide.itemsize > cpu.l2_bytes
    words = problem.wide.itemsize / 4
    alone = rates.fft_lone_level_cycles * (1 + (problem.wide in COMPLEX))
    level = rates.fft_level_cycles * words**0.7 if together * own_lines >= SIDE_BY_SIDE_LINES else alone
    slowdown = (rates.fft_distant_slowdown if is_distant else 1) / rates.clock_hz
    pairs, levels = g.x_channels * g.y_channels, math.log2(transformed)
    point = (g.x_channels + g.y_channels) * level * levels + (
        g.x_channels + g.y_channels + pairs
    ) * words * rates.fft_point_cycles
    task = rates.fft_task_seconds + together * (rates.fft_block_seconds + points * point * slowdown)
    # Most lines of a filter's block are zeros, which only the last transform meets.
    filters = g.groups * pairs * transformed * (alone if len(axes) == 1 else level) * levels / len(axes) * slowdown
    threads = min(threads, tasks + 1, max(1, int(tasks * task / rates.fft_thread_seconds)))
    # A spare thread transforms the filter while the others transform their blocks.
    seconds = ceil_div(tasks, threads) * task + max(0, filters - (threads > tasks) * task / 2)
    return seconds + (threads - 1) * rates.fft_thread_seconds / 2, sides, threads, together


def _conf(
    problem: Problem,
    cpu: Cpu,
    seconds: float,
    axes: tuple[int, ...],
    sides: tuple[Side, ...],
    threads: int,
    together: int,
) -> ConvFftConf:
    block = tuple(side.length for side in sides)
    spectrum = overlap_save.spectrum_shape(problem, block, axes)
    return ConvFftConf(
        seconds=seconds,
        scratch=_book(problem, axes, block, spectrum, threads, together),
        packed_format=None,
        isa=cpu.isa,
        threads=threads,
        block=block,
        kept=tuple(side.kept for side in sides),
        blocks_per_task=together,
        axes=axes,
        spectrum=spectrum,
    )


def _book(
    problem: Problem,
    axes: tuple[int, ...],
    block: tuple[int, ...],
    spectrum: tuple[int, ...],
    threads: int,
    together: int,
) -> Scratch:
    g, size = problem.geometry, problem.wide.itemsize
    complex_size = size if problem.wide in COMPLEX else 2 * size
    spectra = together * spectra_of_block(g) * math.prod(spectrum) * complex_size
    filter_rows = math.prod(g.taps[axis] for axis in axes[:-1])
    each = Copies(threads)
    return book(
        {
            "blocks": each.of(together * math.prod(block) * size),
            "spectra": each.of(spectra),
            "filter": filter_rows * block[axes[-1]] * size,
            "filter_spectra": g.weight_count // g.tap_count * math.prod(spectrum[axis] for axis in axes) * complex_size,
        }
    )
