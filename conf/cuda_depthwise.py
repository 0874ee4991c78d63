"""Plans `cuda:depthwise`, for depthwise layers whose filters fit in a thread's registers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from convprim.conf.dtypes import FLOAT32, HALVES
from convprim.conf.geometry import even_block, round_up
from convprim.conf.machine import Gpu
from convprim.conf.plan import PackedFormat, require
from convprim.conf.problem import Problem
from convprim.conf.spec import nbytes
from convprim.conf.tma_boxes import HEADER_BYTES, RESERVED_BYTES, Boxes, ConvBoxesConf, Layout

MAX_TAPS = 81
MAX_UNROLLED = 3700  # instructions
FEW_TAPS = 9  # that a thread fetches quickly enough from unpacked weights
JOBS = ((1, 2, 4), (1, 4, 4), (1, 2, 7), (1, 4, 7), (1, 7, 4), (1, 7, 7), (1, 7, 2))
LINE_JOBS = ((1, 1, 4), (1, 1, 15))
SPARE_REGISTERS = 36
RESIDENT_THREADS = {80: 768, 128: 512, 168: 384, 248: 256}  # by a thread's registers
INSTRUCTION_CYCLES = 0.3  # for a warp, on a busy multiprocessor
OWN_INSTRUCTION_CYCLES = 2.5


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
    def works(self) -> Iterator[Work]:
        g, (_, down, across) = self.g, self.windows
        phases = g.stride if self.problem.kernel_pass == "backward_data" else (1, 1, 1)
        for vector in (1, 2, 4) if self.itemsize == 2 else (1, 2):
            for job in JOBS if down.rows > 1 else LINE_JOBS:
                rows = job[1] * job[2]
                height, width = (
                    (side - 1) * own.step + own.reach + 1 for side, own in zip(job[1:], (down, across), strict=True)
                )
                if self.for_weights:
                    held = (down.reach + 1) * width + job[2]
                    finishing: float = rows * (3 + vector * (self.itemsize == 2))
                else:
                    held = min(job[1], down.reach // down.step + 1) * job[2] * math.prod(phases) + width
                    finishing = rows * math.prod(phases) * (5 + vector * (0.5 + 6 * len(self.problem.epilogue)))
                registers = (g.tap_count + held) * vector + SPARE_REGISTERS
                instructions = (
                    rows * g.tap_count * vector + height * width * (1 + vector * (self.itemsize == 2)) + finishing + 90
                )
                threads = max((count for most, count in RESIDENT_THREADS.items() if registers <= most), default=0)
                if threads and (instructions <= MAX_UNROLLED or (vector == 1 and job in (JOBS[0], LINE_JOBS[0]))):
                    yield Work(job, vector, threads, instructions)

    def slice_widths(self) -> set[int]:
        sector = 32 // self.itemsize
        return {
            min(self.g.groups, round_up(even_block(self.g.groups, most // self.itemsize), sector))
            for most in (64, 128, 320)
        }

    def layouts(self) -> Iterator[tuple[Layout, Work]]:
        for work in self.works():
            for channels in self.slice_widths():
                lanes = channels // work.vector
                for most_threads in (128, 256):
                    job_pixels = work.instructions * INSTRUCTION_CYCLES / (work.vector * self.itemsize)
                    cut = self.cut(work.job, most_threads // lanes, job_pixels, trims=False)
                    if cut is None:
                        continue
                    loads = self.image_load(cut.box, channels, channels, 1), self.y_load(cut.box, channels, channels)
                    threads = round_up(cut.jobs * lanes, 32)
                    for stages in (1, 2, 3):
                        layout = Layout(work.job, cut, *loads, threads, 1, stages, 1)
                        by_memory = (self.gpu.shared_bytes + RESERVED_BYTES) // (
                            self.shared_bytes(layout) + RESERVED_BYTES
                        )
                        if resident := min(by_memory, work.resident_threads // threads):
                            yield layout._replace(resident=resident), work

    def shared_bytes(self, layout: Layout) -> int:
        sums = layout.cut.jobs * layout.image_load.slice_channels * (self.g.tap_count | 1) * 4 * self.for_weights
        return HEADER_BYTES + max(layout.stages * layout.stage_bytes, sums)

    def weigh(self, layout: Layout, work: Work) -> float:
        busy = layout.threads // 32 * work.instructions * INSTRUCTION_CYCLES
        return self.seconds(layout, busy, max(busy, work.instructions * OWN_INSTRUCTION_CYCLES))


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvDepthwiseConf:
    g = problem.geometry
    require(
        g.x_channels == g.y_channels == 1 and problem.rank < 3, "is for 1D and 2D layers with one channel in each group"
    )
    require(problem.src.dtype in (FLOAT32, *HALVES), f"takes float32 and 16-bit floats, not {problem.src.dtype}")
    require(g.tap_count <= MAX_TAPS, f"takes filters of up to {MAX_TAPS} taps")
    boxes = DepthwiseBoxes(problem, gpu, limit)
    choices = [(boxes.weigh(layout, work), layout, work) for layout, work in boxes.layouts()]
    require(bool(choices), "the filter's window is too large for the registers")
    seconds, layout, work = min(choices, key=lambda choice: choice[0])
    packed_format = None if boxes.for_weights else PackedFormat("cuda:XIO", nbytes(problem.weights))
    return ConvDepthwiseConf(
        seconds=seconds,
        scratch=boxes.scratch(
            layout, {"weights": packed_format.nbytes} if packed_format and g.tap_count > FEW_TAPS else {}
        ),
        packed_format=packed_format,
        shared_bytes=boxes.shared_bytes(layout),
        out_vector=work.vector,
        resident_threads=work.resident_threads,
        packed_strides=(1, 1, g.groups, g.tap_count * g.groups, g.taps[2] * g.groups, g.groups),
        **boxes.fields(layout),
    )
