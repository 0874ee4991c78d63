"""Plans `cpu:rows`, whose vectors run along the rows of single channels."""

import math

from convprim_conf.planning import Cpu, PackedFormat, require
from convprim_conf.problem import BYTES, Box, Problem, ceil_div, nbytes, round_up
from convprim_conf.runtime import sizes_in
from convprim_cpu.isa import TRANSPOSED_SIDE, isa_constant
from convprim_cpu.micro.tiles import SHORT_RUN
from convprim_cpu.tasks.cuts import Cut
from convprim_cpu.tasks.method import Buffers, Method

MAX_CHANNELS = 8  # in a group, on the side that has fewer
STAGED_PIXELS = sizes_in("convprim_cpu/rows/planes.h")["kStagedPixels"]
LEAST_SQUARE_VECTORS = 256  # in a box, that repay the edges of squares of taps


class Rows(Method):
    kernel = "rows"
    joins_samples = joins_groups = has_squares = False

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        super().__init__(problem, cpu)
        g, rates, run = self.g, self.rates, SHORT_RUN * self.lanes
        self.pixel_cost = rates.rows_task_pixels[self.for_weights]
        self.unit = (1, 1 if self.for_weights else 2 * self.phases[1], run * self.phases[2])
        if self.for_weights:
            self.width, self.columns, self.column_cost, self.input_cost = 1, self.outputs, 1, 1
            # See weights.cpp. Squares of taps load little, so their boxes may fill much of L2.
            shares_rows = self.steps[1] % g.dilation[1] == 0 and self.steps[1] <= g.reach[1]
            self.has_squares = shares_rows and min(g.taps[1:]) >= 3
            box_bytes = (cpu.l2_bytes // 5 if self.has_squares else 2 * rates.l1_bytes) // self.steps[1]
            self.pixels = box_bytes // self.itemsize
            depth, height, width = self.size
            vector_cycles = rates.rows_weights_product_cycles[not self._sums_squares((1, depth, height, width))]
        else:
            self.width = self.columns = self.outputs
            self.pixels = cpu.l2_bytes // (4 * self.itemsize * self.inputs * math.prod(self.steps[1:]))
            name = f"cpu:{problem.kernel_pass} {cpu.isa} rows{problem.weights_adjustment}"
            self.packed_format = PackedFormat(name, problem.wide_weight_bytes, holds_zero_point=True)
            shares_loads = self.size[1] > 1 and g.stride[1] == g.dilation[1] and g.dilation[2] % self.steps[2] == 0
            vector_cycles = rates.rows_product_cycles[not shares_loads or g.tap_count == 1]
        rows, vectors = self.all_pixels // self.size[2], round_up(self.size[2], self.unit[2]) // self.lanes
        # A short row leaves too few sums to keep the multipliers busy, unless a run takes several.
        least_cycles = rates.rows_least_tap_cycles[self.size[1] > 1 and not self.for_weights]
        tap_cycles = max(vectors * vector_cycles / self.phases[2], least_cycles)
        products = g.weight_count * rows * tap_cycles / math.prod(self.phases[:2])
        if max(g.stride) > 1 and (self.for_weights or not g.is_depthwise):
            products *= rates.rows_strided_slowdown
            products *= rates.rows_many_outputs_slowdown if self.for_weights and self.outputs > MAX_CHANNELS else 1
        is_strided = g.stride[2] * (g.groups * max(self.inputs, self.outputs) if problem.channels_last else 1) > 2
        byte_cycles = rates.strided_value_cycles / self.image.dtype.itemsize if is_strided else rates.copy_byte_cycles
        self.cycles = products + problem.image_bytes * byte_cycles + self.memory_cycles()
        if self.phases[2] > 2:  # each block looks for the taps of every phase, and interleaves the results
            most_rows = isa_constant(cpu, "kRunRows") * max(1, STAGED_PIXELS // self.size[2])
            blocks = (
                rows / min(most_rows, ceil_div(self.size[1], self.phases[1])) * ceil_div(self.size[2], STAGED_PIXELS)
            )
            self.cycles += blocks * g.groups * self.outputs * self.phases[2] ** 2 * rates.rows_phase_cycles
            self.cycles += nbytes(self.out) * rates.copy_byte_cycles
        is_scaled = self.image.dtype in BYTES and self.out.dtype != problem.wide
        self.cycles += is_scaled * math.prod(self.out.shape) * rates.rows_quantised_cycles
        each_row = rates.rows_row_cycles[self.for_weights] + (self.inputs + self.outputs) * rates.rows_channel_cycles
        self.cycles += rows * g.groups * each_row
        self.cycles += self.for_weights * g.batch * g.weight_count * rates.rows_weight_cycles

    def _sums_squares(self, box: Box) -> bool:
        return self.has_squares and math.prod(box) >= LEAST_SQUARE_VECTORS * self.lanes and not self.has_strips(box)[1]

    def has_strips(self, box: Box) -> tuple[bool, ...]:
        return super().has_strips(self._widened(box))

    def _widened(self, box: Box) -> Box:
        return *box[:3], round_up(box[3], self.unit[2])

    def buffers(self, cut: Cut) -> Buffers:
        box = self._widened(cut.box)
        # Strips of a stride may each be as long as the longest, and a phase's last run reads on beyond its patch.
        beyond = (self.g.stride[2] > 1) * (self.unit[2] if self.backward else 1)
        wider = (*box[:3], box[3] + beyond + self.lanes * self.phases[2])  # each row or strip is whole vectors
        values = {"patch": self.slab_values(self._patch_pixels(wider, self.has_strips(box)), cut.inputs, 1)}
        channels = min(cut.outputs, TRANSPOSED_SIDE) if self.problem.channels_last else 1
        pitch = min(box[3], STAGED_PIXELS)
        if self.for_weights:
            values["y_patch"] = self.slab_values(math.prod(box), channels, 1)
        else:
            rows = min(box[2], isa_constant(self.cpu, "kRunRows") * (STAGED_PIXELS // pitch))
            values["staged"] = rows * channels * pitch
        fields = {"looks_ahead": self._looks_ahead(cut.box), "sums_squares": self._sums_squares(cut.box)}
        return Buffers(values, fields | {"staged_panels": channels, "staged_pitch": pitch})

    def _looks_ahead(self, box: Box) -> bool:
        """Whether the next box is a distant run of memory, and reads most of that."""
        problem, width = self.problem, self.size[2]
        has_planes = self.g.is_depthwise and not problem.channels_last and problem.rank < 3 and not self.for_weights
        is_dense = box[3] == width and self.steps[1] <= 2 and self.image_size[2] <= 4 * width
        return has_planes and is_dense and problem.image_bytes > self.rates.depthwise_near_bytes


def method(problem: Problem, cpu: Cpu) -> Method:
    require(min(problem.gemm_channels) <= MAX_CHANNELS, f"is for groups with up to {MAX_CHANNELS} channels on a side")
    return Rows(problem, cpu)
