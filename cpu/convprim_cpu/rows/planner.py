"""Plans `cpu:rows`, whose vectors run along the rows of single channels."""

import math

from convprim_conf.planning import Cpu, PackedFormat, require
from convprim_conf.problem import FLOATS, Box, Problem, round_up
from convprim_conf.runtime import sizes_in
from convprim_cpu.isa import TRANSPOSED_SIDE
from convprim_cpu.micro.tiles import SHORT_RUN
from convprim_cpu.tasks.method import Buffers, Cut, Method

MAX_CHANNELS = 8  # in a group, on the side that has fewer
MOST_RUN_ROWS = sizes_in("convprim_cpu/micro/runs.h")["kMostRunRows"]
STAGED_PIXELS = sizes_in("convprim_cpu/rows/planes.h")["kStagedPixels"]
LEAST_SQUARE_VECTORS = sizes_in("convprim_cpu/rows/planes.h")["kLeastSquareVectors"]


class Rows(Method):
    kernel = "rows"
    joins_samples = joins_groups = False

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        super().__init__(problem, cpu)
        g, rates, run = self.g, self.rates, SHORT_RUN * self.lanes
        self.pixel_cost = rates.rows_task_pixels[self.for_weights]
        self.unit = (1, 1 if self.for_weights else 2, run)
        if self.for_weights:
            self.width, self.columns, self.column_cost, self.input_cost = 1, self.outputs, 1, 1
            # See weights.cpp. Squares of taps load little, so their boxes may fill much of L2.
            has_squares = min(g.taps[1:]) >= 3 and self.steps[1] == g.dilation[1]
            self.pixels = (cpu.l2_bytes // 5 if has_squares else 2 * rates.l1_bytes) // self.itemsize
            is_by_squares = has_squares and math.prod(self.size) >= LEAST_SQUARE_VECTORS * self.lanes
            vector_cycles = rates.rows_weights_product_cycles[not is_by_squares]
        else:
            self.width = self.columns = self.outputs
            self.pixels = cpu.l2_bytes // (4 * self.itemsize * self.inputs)
            self.packed_format = PackedFormat(f"cpu:{problem.kernel_pass} rows", problem.wide_weight_bytes)
            vector_cycles = rates.rows_product_cycles[self.size[1] == 1 or self.steps[1] != g.dilation[1]]
        rows, vectors = self.all_pixels // self.size[2], round_up(self.size[2], run) // self.lanes
        # A short row leaves too few sums to keep the multipliers busy.
        products = g.weight_count * rows * max(vectors * vector_cycles, rates.rows_least_tap_cycles)
        is_strided = problem.channels_last and g.groups * max(self.inputs, self.outputs) > 1
        byte_cycles = rates.strided_value_cycles / self.image.dtype.itemsize if is_strided else rates.copy_byte_cycles
        self.cycles = products + problem.image_bytes * byte_cycles + self.memory_cycles()
        self.cycles += rows * g.groups * (self.inputs + self.outputs) * rates.row_cycles

    def has_strips(self, box: Box) -> tuple[bool, ...]:
        return super().has_strips(self._widened(box))

    def _widened(self, box: Box) -> Box:
        return *box[:3], round_up(box[3], self.unit[2])

    def buffers(self, cut: Cut) -> Buffers:
        box = self._widened(cut.box)
        values = {"patch": self.slab_values(self.patch_pixels(box), cut.inputs, 1)}
        channels = min(cut.outputs, TRANSPOSED_SIDE) if self.problem.channels_last else 1
        pitch = min(box[3], STAGED_PIXELS)
        if self.for_weights:
            values["y_patch"] = self.slab_values(math.prod(box), channels, 1)
        else:
            values["staged"] = MOST_RUN_ROWS * channels * pitch
        return Buffers(values, {"staged_panels": channels, "staged_pitch": pitch})


def method(problem: Problem, cpu: Cpu) -> Method:
    g = problem.geometry
    require(problem.src.dtype in FLOATS, f"takes real floats, not {problem.src.dtype}")
    require(min(problem.gemm_channels) <= MAX_CHANNELS, f"is for groups with up to {MAX_CHANNELS} channels on a side")
    require(g.stride[2] == 1 and not problem.has_phases, "takes no stride along the rows, nor any in backward-data")
    return Rows(problem, cpu)
