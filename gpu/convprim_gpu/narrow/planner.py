"""Plans `cuda:narrow`, for 16-bit layers with up to 64 channels in a group."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from convprim_conf.planning import Gpu, require
from convprim_conf.problem import HALVES, Problem, ceil_div, even_block, round_up
from convprim_conf.runtime import sizes_in
from convprim_gpu.common.weights import plain_format, plain_strides, with_derived
from convprim_gpu.hopper.boxes import HEADER_BYTES, STAGES, Boxes, ConvBoxesConf, Layout
from convprim_gpu.hopper.tma import WARPGROUP
from convprim_gpu.rates import Rates, rates_of

SLICE_CHANNELS = 64
STEP_CHANNELS = 16  # of one instruction
_HEADER = sizes_in("convprim_gpu/narrow/params.h")
MAX_TAPS, MAX_PHASES, MAX_TEAMS = _HEADER["kMostTaps"], _HEADER["kMostPhases"], _HEADER["kMostTeams"]
QUICK_STORE_BYTES = 8  # of which a pixel should be a multiple
FEW_TAPS = 9  # up to which quicker stores repay the products of padded columns
JOB = (1, 8, 8)
MAX_WARP_SUMS = 144  # for each lane


class Bundles(NamedTuple):
    """Narrow groups join in a bundle, with zeros between them."""

    groups: int
    inputs: int
    outputs: int
    columns: int  # the outputs, padded
    in_slice: int

    @property
    def steps(self) -> int:
        return ceil_div(self.inputs, STEP_CHANNELS)


@dataclass(frozen=True, kw_only=True)
class ConvNarrowConf(ConvBoxesConf):
    bundles: Bundles
    # Backward-weights only.
    column_tiles: int | None = None
    column_warps: int | None = None
    resident_threads: int | None = None


def _line_channels(channels: int) -> int:
    return SLICE_CHANNELS if 2 * channels > SLICE_CHANNELS else SLICE_CHANNELS // 2


def _wgmma_cycles(columns: int, rates: Rates) -> float:
    """It reads both of its operands from shared memory."""
    once, each = rates.narrow_wgmma_cycles
    return once + each * columns


def _bundles(problem: Problem) -> Bundles:
    groups, (inputs, outputs) = problem.groups, problem.gemm_channels
    # TMA starts a slice on a multiple of eight channels.
    aligned = math.gcd(inputs, outputs) if problem.pass_ == "backward_weights" else inputs
    count = STEP_CHANNELS // inputs if STEP_CHANNELS % inputs == 0 else 1
    count = min(groups, math.lcm(count, 8 // math.gcd(8, aligned)))
    widest = count * max(inputs, outputs)
    require(widest <= SLICE_CHANNELS, f"is for groups that fit, in whole eights of channels, into {SLICE_CHANNELS}")
    most = SLICE_CHANNELS // round_up(widest, STEP_CHANNELS) if count * inputs % STEP_CHANNELS == 0 else 1
    columns = round_up(count * outputs, 8)
    return Bundles(count, count * inputs, count * outputs, columns, even_block(ceil_div(groups, count), most))


class ImageBoxes(Boxes):
    def __init__(self, problem: Problem, gpu: Gpu, limit: int | None, bundles: Bundles) -> None:
        super().__init__(problem, gpu, limit)
        g, self.bundles, self.inputs = self.g, bundles, bundles.in_slice * bundles.inputs
        fits_table = g.tap_count <= MAX_TAPS and self.phases <= MAX_PHASES
        require(fits_table, f"takes up to {MAX_TAPS} taps and {MAX_PHASES} phases")
        self.line_channels = _line_channels(self.inputs)
        self.weight_bytes = g.tap_count * bundles.columns * self.line_channels * 2
        self.job_cycles = g.tap_count * bundles.in_slice * bundles.steps * _wgmma_cycles(bundles.columns, self.rates)

    def layouts(self) -> Iterator[Layout]:
        cuts = {self.cut(JOB, jobs, self.job_cycles * 16 / self.line_channels, trims=True) for jobs in (1, 2, 4)}
        for cut in filter(None, cuts):
            load = self.image_load(cut.box, self.inputs, self.line_channels, self.windows[2].step)
            layout = Layout(JOB, cut, load, None, 0, 0, 0, 1)
            room = (self.gpu.shared_bytes - self.shared_bytes(layout)) // layout.stage_bytes
            if (teams := min(room, MAX_TEAMS)) > 0:
                yield layout._replace(threads=WARPGROUP * teams, teams=teams, stages=min(STAGES, room // teams))

    def shared_bytes(self, layout: Layout) -> int:
        """A job at the edge of a box reads on beyond its stage, into what must still be shared memory."""
        width = layout.image_load.extents[2]
        beyond = (-layout.cut.box[2] % 8 * self.windows[1].step * width + 8) * self.line_channels * 2
        return HEADER_BYTES + layout.teams * layout.stages * layout.stage_bytes + max(self.weight_bytes, beyond)

    @property
    def out_vector(self) -> int:
        outputs, bundles = self.g.groups * self.problem.gemm_channels[1], self.bundles
        return math.gcd(16 // self.problem.result.dtype.itemsize, bundles.outputs, outputs, bundles.columns // 4)

    def weigh(self, layout: Layout) -> float:
        once, each = self.rates.narrow_finishing_cycles
        finishing = self.phases * (once + each * self.bundles.in_slice * self.bundles.columns)
        if self.g.groups * self.problem.gemm_channels[1] * self.problem.result.dtype.itemsize % QUICK_STORE_BYTES:
            stores = self.phases * math.prod(JOB) * self.bundles.in_slice * self.bundles.outputs / self.out_vector
            finishing += stores * self.rates.narrow_store_cycles
        # The phases along w write every other pixel, and so each cache line several times.
        finishing += self.phases * (self.g.stride[2] > 1 and self.phases > 1) * self.rates.narrow_phase_cycles
        filling = layout.stage_bytes / self.rates.shared_bytes_per_cycle
        busy = layout.cut.jobs * math.hypot(self.job_cycles, finishing) + filling + self.rates.narrow_box_cycles
        return self.seconds(layout, busy, layout.cut.jobs * (self.job_cycles + 4 * finishing))

    def conf(self, layout: Layout) -> ConvNarrowConf:
        problem, bundles = self.problem, self.bundles
        derived_bytes = self.slices(layout) * self.weight_bytes
        shifts = [pad % stride for pad, stride in zip(self.g.pad, self.g.stride, strict=True)]
        phase_order = (shifts, problem.stride, problem.dilation)
        name = f"{problem.kernel_pass} bundles {bundles, self.out_vector, phase_order if self.phases > 1 else None}"
        packed_format, derived_offset = with_derived(problem, plain_format(problem), name, derived_bytes)
        return ConvNarrowConf(
            seconds=self.weigh(layout),
            scratch=self.scratch(layout, {"derived": derived_bytes}),
            packed_format=packed_format,
            shared_bytes=self.shared_bytes(layout),
            out_vector=self.out_vector,
            packed_strides=plain_strides(problem),
            bundles=bundles,
            derived_offset=derived_offset,
            **self.fields(layout),
        )


class WeightsBoxes(Boxes):
    def __init__(self, problem: Problem, gpu: Gpu, limit: int | None, bundles: Bundles) -> None:
        super().__init__(problem, gpu, limit)
        self.bundles, self.taps = bundles, self.g.taps[1] * self.g.taps[2]
        tiles = bundles.columns // 8
        self.column_tiles = even_block(tiles, min(4, MAX_WARP_SUMS // (4 * self.taps)))
        self.column_warps = ceil_div(tiles, self.column_tiles)
        self.sharer_warps = bundles.in_slice * bundles.steps * self.column_warps
        sums = 4 * self.taps * self.column_tiles
        self.resident_threads = 512 if sums <= 72 else 384 if sums <= 112 else 256
        fits = sums <= MAX_WARP_SUMS and 32 * self.sharer_warps <= self.resident_threads
        require(fits, "the sums for its filters are too many for the registers")
        mmas, reads = self.taps * self.column_tiles, 4 * self.taps + 2 * self.column_tiles
        self.step_cycles = self.sharer_warps * math.hypot(mmas * self.rates.mma_cycles, reads)

    def layouts(self) -> Iterator[Layout]:
        inputs, outputs = (self.bundles.in_slice * count for count in (self.bundles.inputs, self.bundles.outputs))
        threads = self.resident_threads // (32 * self.sharer_warps) * 32 * self.sharer_warps
        sharers = threads // (32 * self.sharer_warps)
        for cut in filter(None, {self.cut(JOB, turns * sharers, self.step_cycles, trims=True) for turns in (1, 2, 4)}):
            image_load = self.image_load(cut.box, inputs, _line_channels(inputs), self.windows[2].step)
            y_load = self.y_load(cut.box, outputs, _line_channels(outputs))
            layout = Layout(JOB, cut, image_load, y_load, threads, 1, 0, 1)
            room = (self.gpu.shared_bytes - 2 * HEADER_BYTES) // layout.stage_bytes
            layout = layout._replace(stages=min(STAGES, room))
            if room and self.shared_bytes(layout) <= self.gpu.shared_bytes:
                yield layout

    def sharers(self, layout: Layout) -> int:
        return layout.threads // (32 * self.sharer_warps)

    def shared_bytes(self, layout: Layout) -> int:
        """The last columns of a bundle may read on into the next line, so there is one to spare."""
        filters = self.sharers(layout) * self.bundles.in_slice * self.bundles.outputs
        sums = filters * (self.taps * self.g.x_channels + 4) * 4
        return HEADER_BYTES + max(layout.stages * layout.stage_bytes + 2 * SLICE_CHANNELS, sums)

    def weigh(self, layout: Layout) -> float:
        steps = ceil_div(min(layout.job[1], layout.cut.box[2]), 2) + 0.3
        busy = round_up(layout.cut.jobs, self.sharers(layout)) * steps * self.step_cycles + self.rates.narrow_box_cycles
        return self.seconds(layout, busy, busy)

    def conf(self, layout: Layout) -> ConvNarrowConf:
        return ConvNarrowConf(
            seconds=self.weigh(layout),
            scratch=self.scratch(layout, {}),
            packed_format=None,
            shared_bytes=self.shared_bytes(layout),
            out_vector=1,
            packed_strides=plain_strides(self.problem),
            bundles=self.bundles,
            column_tiles=self.column_tiles,
            column_warps=self.column_warps,
            resident_threads=self.resident_threads,
            **self.fields(layout),
        )


def least_seconds(problem: Problem, gpu: Gpu) -> float:
    """No plan beats this, which is much quicker to find. It is 0 where the planner may have a reason to give."""
    g, (inputs, outputs) = problem.geometry, problem.gemm_channels
    if problem.src.dtype not in HALVES or max(inputs, outputs) > SLICE_CHANNELS:
        return 0.0
    steps = problem.least_flops / (2 * g.groups * inputs * outputs) * max(1, g.groups * inputs // STEP_CHANNELS)
    rates = rates_of(gpu)
    cycles = steps / 16 * 4 if problem.pass_ == "backward_weights" else steps / 64 * _wgmma_cycles(outputs, rates)
    return rates.boxes_start_seconds + cycles / (gpu.multiprocessors * gpu.clock_hz)


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvNarrowConf:
    require(problem.src.dtype in HALVES, f"takes 16-bit floats, not {problem.src.dtype}")
    kind = WeightsBoxes if problem.pass_ == "backward_weights" else ImageBoxes
    boxes = kind(problem, gpu, limit, _bundles(problem))
    layouts = list(boxes.layouts())
    require(bool(layouts), "the filter's patch is too large for shared memory")
    layout, bundles = gpu.pick(layouts, boxes.weigh), boxes.bundles
    # A thread holds a quarter of the columns, so with an odd number of eights it stores only pairs.
    stores_pairs = kind is ImageBoxes and bundles.columns > 8 and bundles.columns % 16 and bundles.outputs % 4 == 0
    if stores_pairs and limit is None and problem.geometry.tap_count <= FEW_TAPS * boxes.phases:
        wider = kind(problem, gpu, limit, bundles._replace(columns=bundles.columns + 8))
        boxes = wider if wider.shared_bytes(layout) <= gpu.shared_bytes else boxes
    return boxes.conf(layout)
