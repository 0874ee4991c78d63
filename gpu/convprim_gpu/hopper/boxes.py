"""What `cuda:depthwise` and `cuda:narrow` share: boxes of rows, whose patches TMA loads whole.

A row is a pixel of y. For backward-data it is one pixel of x for each phase of the stride. A box is cut into jobs.
A patch lies in shared memory as [strip][sample][d][h][w][channel]. Tensor cores want neighbouring rows to start at
neighbouring entries, so for them a stride along w deals the pixels out among that many strips.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convprim_conf.planning import HOPPER, Gpu, require
from convprim_conf.problem import Box, Problem, ceil_div, even_block, nbytes, round_up
from convprim_conf.runtime import Scratch, book, sizes_in, working_room
from convprim_gpu.common import limits
from convprim_gpu.common.conf import CudaConf
from convprim_gpu.common.waves import reducing_seconds, splits_to_fill, waves_of
from convprim_gpu.common.weights import part_bytes
from convprim_gpu.hopper.tma import LINE_ALIGNMENT, padded_image_bytes, require_tma_strides
from convprim_gpu.rates import rates_of
from convprim_gpu.reductions.bias_gradient import plan_bias_gradient

MAX_SPAN = 256  # of a TMA box, on any axis
STAGES = 2  # more let the blocks drift apart, and so share less in L2
_HEADER = sizes_in("convprim_gpu/hopper/box_params.h")
STAGE_ALIGNMENT, HEADER_BYTES = _HEADER["kStageAlignment"], _HEADER["kHeaderBytes"]


class Window(NamedTuple):
    """Along one axis, row i reads from pixel i * step + first to `reach` beyond."""

    rows: int
    step: int
    first: int
    reach: int


class Load(NamedTuple):
    slice_channels: int
    line_channels: int  # which may go beyond the slice
    strips: int
    extents: tuple[int, ...]  # of one strip of one sample
    strip_bytes: int


class Cut(NamedTuple):
    box: Box
    boxes: int
    jobs: int  # in one box


class Layout(NamedTuple):
    job: tuple[int, ...]
    cut: Cut
    image_load: Load
    y_load: Load | None
    threads: int
    teams: int  # in a block
    stages: int  # of each team
    resident: int  # blocks on a multiprocessor

    @property
    def stage_bytes(self) -> int:
        return self.image_load.strips * self.image_load.strip_bytes + (self.y_load.strip_bytes if self.y_load else 0)


@dataclass(frozen=True, kw_only=True)
class ConvBoxesConf(CudaConf):
    layout: Layout
    slices: int
    splits: int
    out_vector: int
    depth_taps: int = field(repr=False)
    windows: tuple[Window, ...] = field(repr=False)


class Boxes:
    """The ways to cut one problem into boxes."""

    def __init__(self, problem: Problem, gpu: Gpu, limit: int | None) -> None:
        self.problem, self.gpu, self.rates = problem, gpu, rates_of(gpu)
        self.g = g = problem.geometry
        self.itemsize, self.for_weights = problem.src.dtype.itemsize, problem.pass_ == "backward_weights"
        HOPPER.require(gpu)
        limits.require_one_operand_type(problem)
        require(problem.channels_last, "needs the channels last")
        require(g.padding_mode == "zeros", "pads only with zeros")
        require(g.batch > 0, "TMA can't describe an empty batch")
        require_tma_strides(g)
        inputs, outputs = problem.gemm_channels
        whole = LINE_ALIGNMENT // self.itemsize
        is_aligned = g.groups * inputs % whole == g.groups * outputs * self.for_weights % whole == 0
        require(is_aligned, f"TMA needs a multiple of {whole} channels")
        counts = (g.x_pixels, g.y_pixels, g.weight_count, nbytes(problem.x) >> 11, nbytes(problem.y) >> 11)
        require(limits.has_narrow_coordinates(g, *counts), "indexes with 32 bits")
        self.windows = tuple(map(self._window, range(3)))
        self.phases = math.prod(problem.phases)
        self._pixel_bytes = g.groups * inputs * self.itemsize
        self.depth_taps = g.taps[0] if self.for_weights else 1
        room = working_room(limit)
        self.bias_parts, self.bias_bytes = plan_bias_gradient(problem, gpu, room)
        self.part_bytes = part_bytes(g) * self.for_weights
        self.most_splits = (room - self.bias_bytes) // self.part_bytes if self.for_weights else limits.MAX_BLOCKS
        require(self.most_splits > 0 or limit is not None, limits.TOO_MANY_PARTS)
        self._moving = problem.image_bytes / gpu.bytes_per_second * self.rates.boxes_memory_slowdowns[self.for_weights]

    def _window(self, axis: int) -> Window:
        g = self.g
        stride, pad, reach = g.stride[axis], g.pad[axis], g.reach[axis]
        if self.problem.kernel_pass == "backward_data":
            first = ceil_div(pad - reach, stride)
            return Window(ceil_div(g.x_size[axis], stride), 1, first, ceil_div(pad, stride) - first)
        # Each tap along the depth of backward-weights has blocks of its own.
        return Window(g.y_size[axis], stride, -pad, 0 if self.for_weights and axis == 0 else reach)

    def cut(self, job: tuple[int, ...], most_jobs: int, job_pixels: float, *, trims: bool) -> Cut | None:
        """The cheapest, where a job costs as much as loading `job_pixels`. With `trims`, a box may end inside a job."""
        depth, down, across = self.windows
        best, least = None, math.inf
        for w, w_jobs, w_boxes, w_extent in _sides(across, job[2], most_jobs, trims, every=True):
            for d, d_jobs, d_boxes, d_extent in _sides(depth, 1, most_jobs // w_jobs, trims, every=depth.reach > 0):
                for h, h_jobs, h_boxes, h_extent in _sides(down, job[1], most_jobs // (w_jobs * d_jobs), trims):
                    jobs = w_jobs * h_jobs * d_jobs
                    samples = even_block(self.g.batch, min(most_jobs // jobs, MAX_SPAN))
                    boxes = ceil_div(self.g.batch, samples) * d_boxes * h_boxes * w_boxes
                    pixels = samples * d_extent * h_extent * w_extent
                    cost = boxes * (job_pixels * (samples * jobs + most_jobs) / 2 + pixels)
                    if cost < least:
                        best, least = Cut((samples, d, h, w), boxes, samples * jobs), cost
        return best

    def image_load(self, box: Box, slice_channels: int, line_channels: int, strips: int) -> Load:
        d, h, w = ((side - 1) * own.step + own.reach for side, own in zip(box[1:], self.windows, strict=True))
        return self._load(box, slice_channels, line_channels, strips, (d + 1, h + 1, w // strips + 1))

    def y_load(self, box: Box, slice_channels: int, line_channels: int) -> Load | None:
        return self._load(box, slice_channels, line_channels, 1, box[1:]) if self.for_weights else None

    def _load(self, box: Box, slice_channels: int, line_channels: int, strips: int, extents: tuple[int, ...]) -> Load:
        size = box[0] * math.prod(extents) * line_channels * self.itemsize
        return Load(slice_channels, line_channels, strips, extents, round_up(size, STAGE_ALIGNMENT))

    def slices(self, layout: Layout) -> int:
        return ceil_div(self.g.groups * self.problem.gemm_channels[0], layout.image_load.slice_channels)

    def splits(self, layout: Layout) -> int:
        """How many blocks share out the boxes of a slice."""
        most = min(layout.cut.boxes, self.most_splits)
        return splits_to_fill(layout.resident, self.slices(layout) * self.depth_taps, most, self.gpu)

    def _issuing_cycles(self, layout: Layout) -> float:
        """TMA takes its time over each line of a box, and longer over one that starts in mid-sector."""
        cycles = 0.0
        for load in filter(None, (layout.image_load, layout.y_load)):
            lines = layout.cut.box[0] * math.prod(load.extents) * load.strips
            is_split = (load.slice_channels * self.itemsize) % limits.SECTOR_BYTES > 0
            cycles += lines * self.rates.boxes_line_cycles[is_split]
        return cycles

    def seconds(self, layout: Layout, busy_cycles: float, own_cycles: float) -> float:
        """For each box, a multiprocessor is busy for `busy_cycles`, and a team that has it alone for `own_cycles`."""
        splits, rates = self.splits(layout), self.rates
        blocks = waves_of(splits * self.slices(layout) * self.depth_taps, self.gpu)
        boxes = ceil_div(layout.cut.boxes, splits)
        loading = max(layout.stage_bytes / rates.boxes_load_bytes_per_cycle, self._issuing_cycles(layout))
        turns = ceil_div(blocks, layout.resident) * ceil_div(boxes, layout.teams)
        waiting = turns * max(own_cycles, (own_cycles + loading + rates.boxes_load_cycles) / layout.stages)
        slice_bytes = layout.image_load.slice_channels * self.itemsize
        shares_lines = slice_bytes < self._pixel_bytes and (slice_bytes | self._pixel_bytes) % limits.CACHE_LINE_BYTES
        # The more blocks a multiprocessor holds, the further those that share a line drift apart.
        drifting = rates.boxes_shared_line_share[0] + layout.resident * rates.boxes_shared_line_share[1]
        moving = self._moving * self.gpu.clock_hz * (1 + drifting * bool(shares_lines))
        cycles = (blocks * boxes * busy_cycles, blocks * boxes * loading, waiting, moving)
        overlapped = math.sqrt(math.sqrt(sum(own**4 for own in cycles)))
        reducing = self.for_weights * reducing_seconds(splits * self.part_bytes, self.gpu)
        return rates.boxes_start_seconds + (overlapped + own_cycles) / self.gpu.clock_hz + reducing

    def scratch(self, layout: Layout, unpacked: dict[str, int]) -> Scratch:
        always = {"partials": self.splits(layout) * self.part_bytes, "bias_sums": self.bias_bytes}
        return book(always, unpacked=unpacked, strided=padded_image_bytes(self.problem))

    def fields(self, layout: Layout) -> dict[str, Any]:
        slices, splits = self.slices(layout), self.splits(layout)
        grid = {"slices": slices, "splits": splits, "blocks": slices * self.depth_taps * splits}
        own = {"depth_taps": self.depth_taps, "windows": self.windows, "bias_parts": self.bias_parts}
        return {"layout": layout, "threads": layout.threads, **grid, **own}


def _sides(
    window: Window, job: int, most_jobs: int, trims: bool, *, every: bool = False
) -> list[tuple[int, int, int, int]]:
    """Sides that cut the axis evenly, each with its jobs, the boxes along the axis and the patch's extent."""
    all_jobs = ceil_div(window.rows, job)
    most_jobs = min(most_jobs, all_jobs, (MAX_SPAN - window.reach - window.step + 1) // (job * window.step))
    found = []
    while most_jobs > 0:
        boxes = ceil_div(all_jobs, most_jobs)
        jobs = ceil_div(all_jobs, boxes)
        side = ceil_div(window.rows, boxes) if trims else jobs * job
        found.append((side, jobs, boxes, (side - 1) * window.step + window.reach + 1))
        most_jobs = jobs * 2 // 3 * every
    return found
