"""Plans the runs of across.h, and says where they beat the other kernels of `cpu:depthwise`."""

from dataclasses import replace
from typing import NamedTuple

from convprim_conf.planning import Cpu
from convprim_conf.problem import FLOATS, Problem
from convprim_conf.runtime import sizes_in
from convprim_cpu.depthwise.access import depthwise_pixel_bytes, has_narrow_tiles, is_in_place, lines_reached
from convprim_cpu.isa import L1_WAY_BYTES, L1_WAYS, LINE_BYTES, spread
from convprim_cpu.macro.image import DirectImage
from convprim_cpu.macro.panels import PanelMethod
from convprim_cpu.macro.weights import DirectWeights
from convprim_cpu.rates import Rates, rates_of
from convprim_cpu.tasks.method import ConvBoxedConf, Method

SIZES = sizes_in("convprim_cpu/depthwise/across.h")
STRIDED_RUN, HALF_RUN, USUAL_RUN = (SIZES[name] for name in ("kStridedRun", "kHalfRun", "kUsualRun"))
ALONG_H, ALONG_W = 1, 2
NO_RUNS = 0


class Candidate(NamedTuple):
    """What the choice of a run depends on."""

    problem: Problem
    taps: int  # along w, or along h if w has one
    pixel_bytes: int
    sets: int  # of L1, that the pixels under those taps can reach
    could_walk: bool


def method(problem: Problem, cpu: Cpu, could_walk: bool) -> Method | None:
    """None where the runs don't take this layer, or another kernel is quicker."""
    g, rates, for_weights = problem.geometry, rates_of(cpu), problem.pass_ == "backward_weights"
    axis = ALONG_W if g.taps[2] > 1 else ALONG_H
    taps, gap, pixel_bytes = g.taps[axis], g.dilation[axis], depthwise_pixel_bytes(problem)
    is_plain = g.is_depthwise and problem.src.dtype in FLOATS
    fits = taps in range(3, SIZES["kMostTaps"] + 1, 2) and g.tap_count // g.taps[2] <= SIZES["kMostLines"]
    is_built = max(g.stride) <= (2 if axis == ALONG_W and taps <= SIZES["kMostShortTaps"] and gap == 1 else 1)
    takes_copy = has_narrow_tiles(cpu) and not for_weights
    is_wanted = rates.goes_across and (is_in_place(problem) or takes_copy) and pixel_bytes >= LINE_BYTES
    if not (is_plain and fits and is_built and is_wanted):
        return None
    pixel_bytes = pixel_bytes if is_in_place(problem) else spread(pixel_bytes)
    tap_bytes = gap * pixel_bytes * (g.x_size[2] if axis == ALONG_H else 1)
    layer = Candidate(problem, taps, pixel_bytes, _sets(tap_bytes), could_walk)
    if gap > 1 and (axis == ALONG_H or (for_weights and taps > 3) or (gap > 3 and pixel_bytes < 2 * LINE_BYTES)):
        pixels = NO_RUNS  # a dilation shortens the rows of runs, which then don't repay their start
    elif not has_narrow_tiles(cpu) and not (for_weights and rates.sums_weights_across and _lacks_long_sums(layer)):
        pixels = NO_RUNS if for_weights or axis == ALONG_H or gap > 1 else _run_of_wide_vectors(layer, rates)
    elif axis == ALONG_H:
        axis, pixels = _column_weights_run(layer) if for_weights else _column_image_run(layer)
    else:
        pixels = _weights_run(layer) if for_weights else _image_run(layer)
    return (AcrossWeights if for_weights else AcrossImage)(problem, cpu, axis, pixels) if pixels else None


def _sets(step_bytes: int) -> int:
    return lines_reached(step_bytes) // L1_WAYS


def _lacks_long_sums(layer: Candidate) -> bool:
    """Whether no other kernel of backward-weights would keep its sums in the registers for long."""
    g = layer.problem.geometry
    has_long_lines = (3 < g.taps[2] < g.tap_count or layer.pixel_bytes < 4 * LINE_BYTES) and g.x_size[2] > 2 * L1_WAYS
    is_usual = g.taps[1:] == (3, 3) and max(g.dilation) == 1
    return not (is_usual or (has_long_lines and g.stride[2] == 1) or g.taps[0] > 1)


def _image_run(layer: Candidate) -> int:
    """The results in a run of forward or backward-data."""
    problem, taps, pixel_bytes, sets, could_walk = layer
    g = problem.geometry
    is_halving = g.stride[2] == 2 and not problem.has_phases
    if taps == 3:
        # Walks suit pixels of few channels.
        least_bytes = 4 * LINE_BYTES if problem.has_phases else LINE_BYTES if is_halving else 2 * LINE_BYTES
        is_crowded = sets == 1 and g.stride[2] == 1 and g.tap_count > taps and g.x_size[2] > 2 * L1_WAYS
        if is_crowded or (could_walk and pixel_bytes < least_bytes):
            return NO_RUNS
        return STRIDED_RUN if is_halving and sets <= 2 else HALF_RUN
    if is_halving:
        return HALF_RUN if sets > 4 else NO_RUNS
    # Where pixels reach few sets, sliding runs over a copy win: soonest under several lines, and on long rows.
    if g.tap_count == taps:
        wins = sets > 1
    elif taps > SIZES["kMostShortTaps"]:
        wins = sets > 1 and g.x_size[2] <= L1_WAYS * (2 if sets >= 16 else 1)
    else:
        wins = sets >= (4 if g.x_size[2] <= 2 * L1_WAYS else 16)
    return USUAL_RUN if wins or problem.has_phases else NO_RUNS


def _weights_run(layer: Candidate) -> int:
    problem, taps, pixel_bytes, sets, could_walk = layer
    is_halving = problem.geometry.stride[2] == 2
    # At a stride of 1, a walk keeps its sums in the registers for longer, and loses only where its lines crowd L1.
    crowds = sets <= 4 or (pixel_bytes > LINE_BYTES and L1_WAY_BYTES % pixel_bytes == 0)
    if (could_walk and not is_halving and not crowds) or (taps > 3 and sets <= (4 if is_halving else 1)):
        return NO_RUNS
    return STRIDED_RUN if taps == 3 and is_halving and sets <= 2 else HALF_RUN


def _column_image_run(layer: Candidate) -> tuple[int, int]:
    """The axis and the results, under a filter of one column. Runs along h share their loads, and those along w don't.

    But the former have little to do in a pixel of few channels, and their rows may evict one another.
    """
    _, taps, pixel_bytes, sets, _ = layer
    if taps == 3:
        return ALONG_W if pixel_bytes < 16 * LINE_BYTES else ALONG_H, HALF_RUN
    if taps <= 9 and sets <= 4 and _sets(pixel_bytes) > 2:
        return ALONG_W, HALF_RUN
    return ALONG_H, USUAL_RUN if sets > 1 and pixel_bytes * taps >= 8 * LINE_BYTES else NO_RUNS


def _column_weights_run(layer: Candidate) -> tuple[int, int]:
    _, taps, pixel_bytes, sets, _ = layer
    if taps <= 7 and pixel_bytes <= 4 * LINE_BYTES:
        return ALONG_W, HALF_RUN
    return ALONG_H, HALF_RUN if pixel_bytes >= 2 * LINE_BYTES and (sets > 1 or taps <= 9) else NO_RUNS


def _run_of_wide_vectors(layer: Candidate, rates: Rates) -> int:
    """The results in a run where a vector is a cache line. Walks are harder to beat there."""
    problem, taps, pixel_bytes, sets, could_walk = layer
    g = problem.geometry
    is_small = taps == 3 and g.tap_count <= 9
    if taps > SIZES["kMostShortTaps"] or (problem.has_phases and is_small) or (g.taps[0] > 1 and sets <= 4):
        return NO_RUNS
    if problem.has_phases:
        return USUAL_RUN
    if g.stride[2] == 2:
        has_whole_lines = pixel_bytes >= 4 * LINE_BYTES and pixel_bytes % LINE_BYTES == 0
        return HALF_RUN if not is_small else STRIDED_RUN if has_whole_lines and rates.halves_across else NO_RUNS
    if could_walk and (g.x_size[2] > L1_WAYS or (is_small and sets > L1_WAYS and pixel_bytes < 12 * LINE_BYTES)):
        return NO_RUNS
    return HALF_RUN if is_small and sets < L1_WAYS else USUAL_RUN


class Across(PanelMethod):
    kernel = "depthwise"  # the tasks that they share with walks
    takes_strips = False

    def __init__(self, problem: Problem, cpu: Cpu, run_axis: int, run_pixels: int) -> None:
        self.run_axis, self.run_pixels = run_axis, run_pixels
        super().__init__(problem, cpu, "lanewise")
        if problem.channels_last and (run_axis == ALONG_W or run_pixels == HALF_RUN):
            # Threads that share a pixel also share the cache lines at its seams, so tasks divide the pixels first.
            self.columns = min(self.outputs, cpu.l2_bytes // 4 // (self.g.tap_count * self.itemsize))
            self.pixel_cost = self.rates.across_task_pixels[self.for_weights]
            self.column_cost = self.rates.across_task_columns

    def _panel_vectors(self) -> int:
        """As `panel_vectors` in across.h."""
        is_short = self.g.taps[self.run_axis] <= 3 and self.run_pixels <= HALF_RUN
        return 2 if is_short and self.vector_bytes < LINE_BYTES else 1

    def plan(self, limit: int | None) -> ConvBoxedConf:
        conf = super().plan(limit)
        reads_in_order = self.run_axis == ALONG_W and conf.cut.outputs == self.outputs
        return replace(conf, looks_ahead=reads_in_order and self.problem.image_bytes > self.rates.depthwise_near_bytes)


class AcrossImage(Across, DirectImage):
    pass


class AcrossWeights(Across, DirectWeights):
    carried_pixels = 512  # since each pixel goes straight into the buffer's sums

    def __init__(self, problem: Problem, cpu: Cpu, run_axis: int, run_pixels: int) -> None:
        super().__init__(problem, cpu, run_axis, run_pixels)
        self.pixels = min(self.pixels, self.carried_pixels)

    def _reads_in_place(self) -> tuple[bool, bool]:
        return True, True
