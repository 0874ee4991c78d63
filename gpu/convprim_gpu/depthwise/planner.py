"""Plans `cuda:depthwise`, for depthwise layers whose filters fit in a thread's registers."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from convprim_conf.planning import Declined, Gpu, require
from convprim_conf.problem import FLOAT32, HALVES, Problem, ceil_div, nbytes, round_up
from convprim_gpu.common.limits import CACHE_LINE_BYTES, resident_by_memory
from convprim_gpu.common.weights import by_taps
from convprim_gpu.hopper.boxes import HEADER_BYTES, MAX_SPAN, STAGES, Boxes, ConvBoxesConf, Layout

MAX_TAPS = 81
MOST_PAIRED_TAPS = 25
MAX_UNROLLED = 2400  # instructions
FEW_TAPS = 9  # that a thread fetches quickly enough from unpacked weights
JOBS = ((1, 7, 4), (1, 7, 2), (1, 4, 4), (1, 2, 4), (1, 1, 2))
LINE_JOBS = ((1, 1, 15), (1, 1, 7), (1, 1, 2))
MAX_JOB_BYTES = 256  # of a stage, for each thread. Few taps wait on memory, and do better with half.
SPARE_REGISTERS = 36
RESIDENT_THREADS = {80: 768, 128: 512, 168: 384, 248: 256}  # by a thread's registers


@dataclass(frozen=True, kw_only=True)
class ConvDepthwiseConf(ConvBoxesConf):
    resident_threads: int


class Work(NamedTuple):
    """One thread's, for one box."""

    job: tuple[int, ...]
    vector: int
    resident_threads: int
    instructions: float


class DepthwiseBoxes(Boxes):
    def work(self, job: tuple[int, ...]) -> Work | None:
        """None if the job is too large."""
        g, (_, down, across) = self.g, self.windows
        rows, is_half = job[1] * job[2], self.itemsize == 2
        # Pairs of halves fill a word, but their filters take twice the registers.
        vector = 2 if is_half and g.tap_count <= (FEW_TAPS if self.for_weights else MOST_PAIRED_TAPS) else 1
        height, width = (job[1] - 1) * down.step + down.reach + 1, (job[2] - 1) * across.step + across.reach + 1
        if self.for_weights:
            held = min(g.taps[1] * g.dilation[1], height) * width + job[2]
            finishing = rows * (3.0 + vector * is_half)
        else:
            held = min(job[1], down.reach // down.step + 1) * job[2] * self.phases + width
            finishing = rows * self.phases * (5 + vector * (0.5 + 6 * len(self.problem.epilogue)))
        registers = (g.tap_count + held) * vector + SPARE_REGISTERS
        threads = max((count for most, count in RESIDENT_THREADS.items() if registers <= most), default=0)
        instructions = rows * g.tap_count * vector + height * width * (1 + vector * is_half) + finishing + 90
        job_bytes = rows * (down.step * across.step + self.for_weights) * vector * self.itemsize
        is_large = instructions > MAX_UNROLLED or job_bytes > MAX_JOB_BYTES // (2 if g.tap_count <= FEW_TAPS else 1)
        return Work(job, vector, threads, instructions) if threads and not (is_large and rows > 2) else None

    def instructions(self, work: Work) -> float:
        """For one sample and channel."""
        jobs = math.prod(ceil_div(own.rows, side) for own, side in zip(self.windows, work.job, strict=True))
        return jobs * work.instructions / work.vector

    def layouts(self, work: Work) -> Iterator[Layout]:
        """Slices are whole pixels, whole cache lines, or a warp wide."""
        widths = {min(self.g.groups, count) for count in (CACHE_LINE_BYTES // self.itemsize, 32 * work.vector)}
        widths |= {self.g.groups} if self.g.groups <= MAX_SPAN else set()
        job_pixels = work.instructions * self.rates.instruction_cycles / (work.vector * self.itemsize)
        for channels, most_threads in itertools.product(sorted(widths), (128, 256)):
            lanes = channels // work.vector
            if cut := self.cut(work.job, most_threads // lanes, job_pixels, trims=False):
                loads = self.image_load(cut.box, channels, channels, 1), self.y_load(cut.box, channels, channels)
                layout = Layout(work.job, cut, *loads, round_up(cut.jobs * lanes, 32), 1, STAGES, 1)
                by_memory = resident_by_memory(self.gpu, self.shared_bytes(layout))
                if resident := min(by_memory, work.resident_threads // layout.threads):
                    yield layout._replace(resident=resident)

    def shared_bytes(self, layout: Layout) -> int:
        sums = layout.cut.jobs * layout.image_load.slice_channels * (self.g.tap_count | 1) * 4 * self.for_weights
        return HEADER_BYTES + max(layout.stages * layout.stage_bytes, sums)

    def weigh(self, layout: Layout, work: Work) -> float:
        # The fullest of the four schedulers sets the pace.
        warps = round_up(layout.resident * layout.threads // 32, 4) / layout.resident
        busy = warps * work.instructions * self.rates.instruction_cycles
        return self.seconds(layout, busy, max(busy, work.instructions * self.rates.depthwise_own_instruction_cycles))


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvDepthwiseConf:
    g = problem.geometry
    require(g.is_depthwise and problem.rank < 3, "is for 1D and 2D layers with one channel in each group")
    require(problem.src.dtype in (FLOAT32, *HALVES), f"takes float32 and 16-bit floats, not {problem.src.dtype}")
    require(g.tap_count <= MAX_TAPS, f"takes filters of up to {MAX_TAPS} taps")
    boxes = DepthwiseBoxes(problem, gpu, limit)
    works = filter(None, map(boxes.work, JOBS if boxes.windows[1].rows > 1 else LINE_JOBS))
    work = min(works, key=boxes.instructions, default=None)
    choices = [(boxes.weigh(layout, work), layout) for layout in boxes.layouts(work)] if work else []
    if work is None or not choices:
        raise Declined("the filter's window is too large for the registers or for shared memory")
    seconds, layout = gpu.pick(choices)
    packed_format, packed_strides = by_taps(problem, "XIO")
    copies_weights = not boxes.for_weights and g.tap_count > FEW_TAPS
    scratch = boxes.scratch(layout, {"weights": nbytes(problem.weights) * copies_weights})
    if limit is not None and scratch.nbytes > limit:
        scratch = boxes.scratch(layout, {})
    return ConvDepthwiseConf(
        seconds=seconds,
        scratch=scratch,
        packed_format=None if boxes.for_weights else packed_format,
        shared_bytes=boxes.shared_bytes(layout),
        out_vector=work.vector,
        resident_threads=work.resident_threads,
        packed_strides=packed_strides,
        **boxes.fields(layout),
    )
