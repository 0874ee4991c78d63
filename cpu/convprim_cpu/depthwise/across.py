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
SHORT_TAPS = range(3, SIZES["kMostShortTaps"] + 1, 2)
MOST_LINE_TAPS = 64  # since each run reads the filters of all its channels again
MOST_RUN_ROWS = 32  # that a box keeps together; more would swell its scratch, and lengthen its float32 sums
ALONG_H, ALONG_W = 1, 2
NO_RUNS = 0


class Candidate(NamedTuple):
    """What the choice of a run depends on."""

    problem: Problem
    axis: int  # w, or h if w has one tap
    taps: int  # along it
    pixel_bytes: int
    sets: int  # of L1, that the pixels under those taps can reach
    could_walk: bool

    @property
    def side(self) -> int:
        return self.problem.geometry.x_size[self.axis]

    @property
    def is_line(self) -> bool:
        return self.problem.geometry.tap_count == self.taps

    @property
    def skips_much(self) -> bool:
        """Whether the filter is longer than the image. Kernels on a padded copy then multiply many zeros."""
        is_longer = self.taps > 3 and self.problem.geometry.reach[self.axis] >= self.side
        is_crowded = not self.is_line and self.sets <= 2 and self.side > L1_WAYS
        return is_longer and is_in_place(self.problem) and not is_crowded

    @property
    def has_room(self) -> bool:
        """Whether L1 holds the pixels under several lines. If not, a copy wins, and soonest on long rows."""
        return self.sets >= (4 if self.side <= 2 * L1_WAYS else 16)


def method(problem: Problem, cpu: Cpu, could_walk: bool) -> Method | None:
    """None where the runs don't take this layer, or another kernel is quicker."""
    g, rates, for_weights = problem.geometry, rates_of(cpu), problem.pass_ == "backward_weights"
    axis = ALONG_W if g.taps[2] > 1 else ALONG_H
    taps, gap, pixel_bytes = g.taps[axis], g.dilation[axis], depthwise_pixel_bytes(problem)
    is_plain, is_narrow = g.is_depthwise and problem.src.dtype in FLOATS, has_narrow_tiles(cpu)
    fits = 3 <= taps <= MOST_LINE_TAPS and g.tap_count // g.taps[2] <= SIZES["kMostLines"]
    is_built = max(g.stride) <= (2 if axis == ALONG_W and taps in SHORT_TAPS and gap == 1 else 1)
    is_readable = is_in_place(problem) or (is_narrow and not for_weights)
    fills_lanes = pixel_bytes >= (LINE_BYTES if is_narrow or taps == 3 or max(g.stride) > 1 else LINE_BYTES // 2)
    if not (rates.goes_across and is_plain and fits and is_built and is_readable and fills_lanes):
        return None
    pixel_bytes = pixel_bytes if is_in_place(problem) else spread(pixel_bytes)
    tap_bytes = gap * pixel_bytes * (g.x_size[2] if axis == ALONG_H else 1)
    layer = Candidate(problem, axis, taps, pixel_bytes, _sets(tap_bytes), could_walk)
    if not is_narrow:
        axis, pixels = _wide_weights_run(layer, rates) if for_weights else (axis, _wide_image_run(layer, rates))
    elif for_weights and layer.skips_much and max(g.stride) == 1:
        pixels = HALF_RUN
    elif gap > 1 and (axis == ALONG_H or (for_weights and taps > 3) or (gap > 3 and pixel_bytes < 2 * LINE_BYTES)):
        pixels = NO_RUNS  # a dilation shortens the rows of runs, which then don't repay their start
    elif axis == ALONG_H:
        axis, pixels = _column_weights_run(layer) if for_weights else _column_image_run(layer)
    else:
        pixels = _weights_run(layer) if for_weights else _image_run(layer)
    return (AcrossWeights if for_weights else AcrossImage)(problem, cpu, axis, pixels) if pixels else None


def _sets(step_bytes: int) -> int:
    return lines_reached(step_bytes) // L1_WAYS


def _beats_sliding(layer: Candidate) -> bool:
    """In forward and backward-data along w, with over three taps at a stride of 1."""
    if layer.skips_much:
        return layer.side >= HALF_RUN * layer.problem.geometry.dilation[2]
    if layer.is_line:
        return layer.sets > 1
    if layer.taps > SHORT_TAPS[-1]:
        return layer.sets > 1 and layer.side <= L1_WAYS * (2 if layer.sets >= 16 else 1)
    return layer.has_room


def _image_run(layer: Candidate) -> int:
    """The results in a run of forward or backward-data."""
    problem, _, taps, pixel_bytes, sets, could_walk = layer
    g = problem.geometry
    is_halving = g.stride[2] == 2 and not problem.has_phases
    if taps == 3:
        # Walks suit pixels of few channels.
        least_bytes = 4 * LINE_BYTES if problem.has_phases else LINE_BYTES if is_halving else 2 * LINE_BYTES
        is_crowded = sets == 1 and g.stride[2] == 1 and not layer.is_line and layer.side > 2 * L1_WAYS
        if is_crowded or (could_walk and pixel_bytes < least_bytes):
            return NO_RUNS
        return STRIDED_RUN if is_halving and sets <= 2 else HALF_RUN
    if is_halving:
        return HALF_RUN if sets > 4 else NO_RUNS
    return USUAL_RUN if problem.has_phases or _beats_sliding(layer) else NO_RUNS


def _weights_run(layer: Candidate) -> int:
    problem, _, taps, pixel_bytes, sets, could_walk = layer
    is_halving = problem.geometry.stride[2] == 2
    # At a stride of 1, a walk keeps its sums in the registers for longer, and loses only where its lines crowd L1.
    crowds = sets <= 4 or (pixel_bytes > LINE_BYTES and L1_WAY_BYTES % pixel_bytes == 0)
    if (could_walk and not is_halving and not crowds) or (taps > 3 and sets <= (4 if is_halving else 1)):
        return NO_RUNS
    if taps > SIZES["kMostTaps"] and problem.geometry.tap_count > MOST_LINE_TAPS // 2:
        return NO_RUNS
    return STRIDED_RUN if taps == 3 and is_halving and sets <= 2 else HALF_RUN


def _column_image_run(layer: Candidate) -> tuple[int, int]:
    """The axis and the results, under a filter of one column. Runs along h share their loads, and those along w don't.

    But the former have little to do in a pixel of few channels, and their rows may evict one another.
    """
    _, _, taps, pixel_bytes, sets, _ = layer
    if taps == 3:
        return ALONG_W if pixel_bytes < 16 * LINE_BYTES else ALONG_H, HALF_RUN
    if taps <= 9 and sets <= 4 and _sets(pixel_bytes) > 2:
        return ALONG_W, HALF_RUN
    return ALONG_H, USUAL_RUN if (sets > 1 or layer.skips_much) and pixel_bytes * taps >= 8 * LINE_BYTES else NO_RUNS


def _column_weights_run(layer: Candidate) -> tuple[int, int]:
    _, _, taps, pixel_bytes, sets, _ = layer
    if taps <= 7 and pixel_bytes <= 4 * LINE_BYTES:
        return ALONG_W, HALF_RUN
    return ALONG_H, HALF_RUN if pixel_bytes >= 2 * LINE_BYTES and (sets > 1 or taps <= 9) else NO_RUNS


def _wide_image_run(layer: Candidate, rates: Rates) -> int:
    """The results in a run where a vector is a cache line. Walks are harder to beat there."""
    problem, axis, taps, pixel_bytes, sets, could_walk = layer
    g = problem.geometry
    is_small, gap = taps == 3 and g.tap_count <= 9, g.dilation[axis]
    if (problem.has_phases and is_small) or (g.taps[0] > 1 and sets <= 4):
        return NO_RUNS
    if gap > 1 and (taps == 3 or layer.side < HALF_RUN * gap):
        return NO_RUNS
    if problem.has_phases:
        return USUAL_RUN
    if g.stride[2] == 2:
        has_whole_lines = pixel_bytes >= 4 * LINE_BYTES and pixel_bytes % LINE_BYTES == 0
        return HALF_RUN if not is_small else STRIDED_RUN if has_whole_lines and rates.halves_across else NO_RUNS
    if axis == ALONG_H:
        stays_near = layer.side <= 4 * L1_WAYS or (sets > 1 and taps <= L1_WAYS * sets)
        wins = taps > 3 and stays_near and pixel_bytes * taps > 8 * LINE_BYTES
    elif could_walk:
        wins = layer.side <= L1_WAYS and not (is_small and sets > L1_WAYS and pixel_bytes < 12 * LINE_BYTES)
    else:
        wins = layer.is_line or (taps in SHORT_TAPS and gap == 1) or _beats_sliding(layer)
    return NO_RUNS if not wins else HALF_RUN if is_small and sets < L1_WAYS else USUAL_RUN


def _wide_weights_run(layer: Candidate, rates: Rates) -> tuple[int, int]:
    problem, axis, taps, pixel_bytes, sets, _ = layer
    g = problem.geometry
    walks_well = g.taps[1:] == (3, 3) and max(g.dilation) == 1 and sets > 2
    if not rates.sums_weights_across or g.taps[0] > 1 or walks_well:
        return axis, NO_RUNS
    if g.stride[2] == 2:
        return axis, _weights_run(layer)
    if axis == ALONG_W:
        wins = taps == 3 or layer.is_line or layer.has_room or layer.skips_much
    elif pixel_bytes < 2 * LINE_BYTES:
        return ALONG_W, HALF_RUN if taps <= SHORT_TAPS[-1] else NO_RUNS
    else:
        wins = taps <= 9 or (sets > 1 and layer.side <= 8 * L1_WAYS) or layer.skips_much
    return axis, NO_RUNS if not wins else HALF_RUN if taps == 3 else USUAL_RUN


class Across(PanelMethod):
    kernel = "depthwise"  # the tasks that they share with walks
    takes_strips = False

    def __init__(self, problem: Problem, cpu: Cpu, run_axis: int, run_pixels: int) -> None:
        self.run_axis, self.run_pixels = run_axis, run_pixels
        super().__init__(problem, cpu, "lanewise")
        if run_axis == ALONG_H and problem.channels_last and (rows := run_pixels * self.g.dilation[1]) <= MOST_RUN_ROWS:
            self.unit = (1, rows, 1)
        if problem.channels_last and (run_axis == ALONG_W or run_pixels == HALF_RUN or self.for_weights):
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
