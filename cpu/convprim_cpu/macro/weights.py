"""Backward-weights of `cpu:direct` and `cpu:depthwise`, as in weights.cpp."""

import math

from convprim_conf.planning import Cpu
from convprim_conf.problem import Box, Problem, ceil_div, round_up
from convprim_cpu.isa import L1_WAY_BYTES, LINE_BYTES
from convprim_cpu.macro.panels import UNIT_ROWS, PanelMethod
from convprim_cpu.micro.tiles import ROW_BYTES, TILE_ROWS
from convprim_cpu.tasks.cuts import Cut
from convprim_cpu.tasks.long_sums import CARRIED_PIXELS
from convprim_cpu.tasks.method import Buffers, Form

LEAST_SKIPPING_INPUTS = 12  # with fewer, a tile must mix taps to fill its rows
LEAST_BOX_PIXELS = 128  # since each box loads and stores all of a task's sums
BLOCK_CHANNELS = 256
THIN_SLICE_BYTES = 2048


class DirectWeights(PanelMethod):
    def __init__(self, problem: Problem, cpu: Cpu, form: Form, on_unit: bool = False) -> None:
        super().__init__(problem, cpu, form, on_unit)
        self.sample_unit = self.word_values
        g, rates = self.g, self.rates
        self.pixel_cost = rates.weights_task_pixels
        self.width = min(self.width, round_up(self.outputs, self.lanes))
        # A tile unit reads each channel's pixels side by side.
        self.slab_width = self.width if self.is_thin else 1 if on_unit else LINE_BYTES // self.itemsize
        self.joins_groups = self.outputs % self.width == 0
        may_skip = g.tap_count > 1 and g.padding_mode == "zeros" and not self.is_thin and not on_unit
        self.skips_padding = may_skip and (self.inputs >= LEAST_SKIPPING_INPUTS or problem.is_swapped)
        x_in_place, self.y_in_place = self._reads_in_place()
        may_clip = self.skips_padding or (not self.lists_rows and g.padding_mode == "zeros")
        self.copy = "in_place" if x_in_place else "clipped" if may_clip else "padded"
        read = min(g.tap_count, math.prod(self.steps))
        if self.is_thin:
            copies = self.inputs if self.replicates else 1
            self.columns = THIN_SLICE_BYTES // self.itemsize // copies // ceil_div(max(g.taps), 8) ** 2
            self.columns = max(self.width, self.columns * (problem.channels_last or form != "lanewise"))
            pixel_bytes = min(self.columns, self.outputs) * self.itemsize * (1 + copies * read)
            self.pixels = min(max(96, cpu.l2_bytes // 2 // pixel_bytes), CARRIED_PIXELS)
            self.column_cost = rates.thin_task_columns / g.tap_count
        else:
            least = rates.pointwise_block_channels * (g.tap_count == 1)
            self.most_inputs = max(least, BLOCK_CHANNELS * (2 if x_in_place else 1))
            self.columns = max(least, BLOCK_CHANNELS * (1 if self.inputs > 32 else 4))
            self.columns = min(
                self.columns, max(self.width, cpu.l2_bytes // self.itemsize // (g.tap_count * min(self.inputs, 8)))
            )
            self.pixels = max(self._box_pixels(read), LEAST_BOX_PIXELS) * self.word_values
            columns, for_groups = rates.weights_task_columns
            self.column_cost = self.input_cost = columns / g.tap_count + for_groups * (g.groups > 1)
            self.column_cost = max(self.column_cost, self.y_in_place * rates.sliced_y_task_columns / g.columns)
            self.box_cost = rates.weights_box_pixels

        words = ceil_div(g.batch, self.word_values) / max(g.batch, 1)
        self.cycles = self.product_cycles(self.inputs) * words * self.unit_slowdown(self.size[2], self.inputs)
        if self.skips_padding and self.inputs < TILE_ROWS:  # a short tile waits for its sums
            sums = self.inputs * self.width / self.lanes
            self.cycles *= max(1, rates.sum_latency_cycles * rates.products_per_cycle / sums)
        self.cycles *= self.unskipped_share() if may_clip else 1
        self.cycles += self.replication_cycles() + self.memory_cycles()
        self.cycles += rates.weight_cycles[problem.weights_layout.startswith("X")] * g.weight_count
        lone_groups = 1 if self.joins_groups else self.groups  # which each copy every pixel
        self.cycles += (lone_groups - 1) * rates.group_cycles
        if not x_in_place:
            self.cycles += self.image_copy_cycles() + rates.copy_pixel_cycles * g.x_pixels * lone_groups
        if not self.y_in_place:
            self.cycles += self.out_copy_cycles() + rates.copy_pixel_cycles * g.y_pixels * lone_groups

    def _box_pixels(self, read: int) -> int:
        """A box's panel of y and slab of x stay close to L1, but a filter's halo wants a larger box."""
        g, rates, l2_bytes, x_in_place = self.g, self.rates, self.cpu.l2_bytes, self.copy == "in_place"
        pixel_bytes = (self.width + min(self.slab_width, self.inputs) * read) * self.itemsize
        l1s = rates.filter_box_l1s[not self.skips_padding]
        if g.tap_count == 1:
            l1s = rates.pointwise_box_l1s[not x_in_place]
        l1s = max(l1s, rates.transposed_box_l1s * (not self.problem.channels_last and not self.skips_padding))
        box_bytes = max(rates.l1_bytes * l1s, (g.tap_count > 1) * int(l2_bytes * rates.filter_box_l2_share))
        pixels = box_bytes * (2 if g.taps[0] > 1 else 1) // pixel_bytes
        if x_in_place and not self.skips_padding:
            # Pixels that are a power of two apart have only a few of L2's sets.
            uncrowded = max(l2_bytes // 2 // math.gcd(self._step_bytes, L1_WAY_BYTES), 2 * LEAST_BOX_PIXELS)
            pixels = min(pixels, uncrowded) if g.y_pixels > 2 * uncrowded else pixels
        if self.y_in_place:  # all panels of this box and of the next, which it fetches, must fit in L2
            pixels = min(pixels, l2_bytes // 2 // (min(self.columns, self.outputs) * self.itemsize))
        return pixels

    def has_strips(self, box: Box) -> tuple[bool, ...]:
        *outer, across = super().has_strips(box)
        return *outer, across or (bool(self.tile_unit) and self.steps[2] > 1)

    @property
    def _step_bytes(self) -> int:
        """From one window of x to the next."""
        return self.g.stride[2] * self.g.groups * self.inputs * self.itemsize

    def _edge_cycles(self) -> float:
        """Of the pixels whose windows meet the padding, if they go tap by tap in tiles of only the inputs."""
        g = self.g
        if g.padding_mode != "zeros":
            return math.inf
        inside = math.prod(
            max(0, size - reach) / step for size, reach, step in zip(g.kept_size, g.reach, g.stride, strict=True)
        )
        share = max(0, 1 - inside / max(math.prod(self.size), 1))
        return share * self.product_cycles(max(self.inputs, TILE_ROWS * self.input_unit))

    def _reads_in_place(self) -> tuple[bool, bool]:
        """For x and y. Pixels that are far apart crowd into a few sets of L1, so each use fetches them from L2."""
        problem, g, rates = self.problem, self.g, self.rates
        if self.is_thin or not problem.channels_last or self.image.dtype != problem.wide or self.word_values > 1:
            return False, False
        step_bytes = self._step_bytes
        has_few_uses = g.is_pointwise and g.groups == 1 and self.outputs <= rates.narrow_side_channels
        is_near = step_bytes <= rates.near_pixel_bytes[g.tap_count == 1] or (
            has_few_uses and step_bytes % L1_WAY_BYTES > 0
        )
        needs_padding = problem.is_padded and not self.skips_padding and self._edge_cycles() > self.image_copy_cycles()
        is_lone = self.groups * self.outputs <= self.width
        y_bytes = self.outputs * self.itemsize
        is_round = g.groups == 1 and y_bytes % (4 * LINE_BYTES) == 0 and y_bytes < L1_WAY_BYTES // 2
        is_cached = problem.image_bytes <= rates.round_pixel_image_bytes
        few_rows = max(rates.few_rows[is_lone], (is_round and is_cached) * rates.round_pixel_rows)
        is_reused = g.columns > few_rows and not (is_lone and self.form == "repeated")
        return is_near and not needs_padding, self.outputs >= self.lanes and not is_reused

    def buffers(self, cut: Cut) -> Buffers:
        patch_pixels, columns = self.patch_pixels(cut.box), cut.groups * cut.outputs
        inputs = columns if self.is_thin else cut.groups * cut.inputs
        pitch = self.slab_width if self.is_thin else min(self.slab_width, inputs)
        values = {"y_patch": self.slab_values(math.prod(cut.box), columns, self.width)}
        if self.lists_rows:
            values["rows"] = (1 if self.skips_padding else self.g.tap_count) * cut.inputs * ROW_BYTES // self.itemsize
        if self.replicates:
            inputs = pitch = self.replicated_inputs(columns)
            values["replicas"] = self.inputs * self.slab_values(patch_pixels, columns, self.width)
        values["patch"] = (
            self.slab_values(patch_pixels, inputs + bool(self.tile_unit) * UNIT_ROWS, pitch)
            + self.replicates * self.lanes
        )
        return Buffers(values, {"patch_pitch": pitch})
