"""Plans `cpu:direct` and `cpu:depthwise`, which run the microkernel straight over the pixels."""

import math

from convprim.conf.cpu_boxes import Buffers, ConvBoxedConf, Cut, Method
from convprim.conf.cpu_tiles import (
    CLASS_BYTES,
    DOT_VECTORS,
    L1_BYTES,
    LINE_BYTES,
    ROW_BYTES,
    SHORT_RUN,
    TILE_CYCLES,
    TILE_ROWS,
    Form,
    step_cycles,
)
from convprim.conf.dtypes import BYTES, COMPLEX, INT8, UINT8
from convprim.conf.geometry import ceil_div, round_up
from convprim.conf.machine import Cpu
from convprim.conf.plan import PackedFormat, require
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import WORKING_BYTES
from convprim.conf.spec import nbytes

MAX_SPREAD_INPUTS = 8  # of a group, for cpu:depthwise
MAX_INNER_PANELS = 64
STAGED_CHANNELS = 64
SMALL_FILTER_TAPS = 9  # that don't repay an aligned copy
LEAST_SKIPPING_INPUTS = 12
T = dict(p=1.0, inner=2e6, w=2.0, s=3, sc=512, sp=1.0, sl=10, al=512, lw=1, lc=2048, a=1)


class Direct(Method):
    def __init__(self, problem: Problem, cpu: Cpu, form: Form) -> None:
        super().__init__(problem, cpu)
        self.form = form
        self.spreads = form == "lanewise" and self.inputs * self.outputs > 1
        if form == "lanewise":
            self.groups, self.outputs = 1, self.groups * self.outputs
        self.vector_outputs = 1 if form == "dot" else self.lanes
        self.width = DOT_VECTORS[cpu.isa] if form == "dot" else self.width

    def product_cycles(self, steps: int) -> float:
        """With this many steps for each tap."""
        whole, rest = divmod(ceil_div(self.outputs, self.vector_outputs), self.width // self.vector_outputs)
        row = whole * step_cycles(self.form, self.width // self.vector_outputs) + (rest > 0) * step_cycles(
            self.form, rest
        )
        return self.g.y_pixels * self.g.tap_count * self.groups * steps * row

    def panels_format(self, tap_steps: int) -> PackedFormat:
        g, problem = self.g, self.problem
        size = self.groups * ceil_div(self.outputs, self.vector_outputs) * self.cpu.vector_bytes * g.tap_count * tap_steps
        require(
            size <= g.weight_count * self.itemsize + WORKING_BYTES // 2,
            "padding these narrow groups to whole vectors would take too much memory",
        )
        sum_bytes = (self.word_values == 4) * g.groups * self.outputs * 4
        name = f"cpu:{problem.kernel_pass} {self.form} {self.cpu.isa} panels of {self.word_values}"
        return PackedFormat(name + problem.weights_adjustment, size + sum_bytes, holds_zero_point=self.word_values < 4)

    def staging_cycles(self) -> float:
        if self.problem.channels_last and self.out.dtype == self.problem.wide and self.outputs % self.lanes == 0:
            return 0
        return self.copy_cycles(nbytes(self.out), self.groups * self.outputs) + self.all_pixels * 3

    def spread_cycles(self) -> float:
        pixels = nbytes(self.image) // (self.image.dtype.itemsize * self.g.groups * self.inputs)
        by_vector = self.cpu.isa != "generic" and self.itemsize == 4 and self.inputs <= self.problem.gemm_channels[1]
        return self.spreads * pixels * self.inputs * self.outputs * (3 / self.lanes if by_vector else 1.5)

    def spread_inputs(self, outputs: int) -> int:
        """The most that so many lanes read."""
        in_group = self.problem.gemm_channels[1]
        return min(self.g.groups, ceil_div(outputs, in_group) + (self.lanes % in_group > 0)) * self.inputs


class DirectImage(Direct):
    def __init__(self, problem: Problem, cpu: Cpu, form: Form) -> None:
        super().__init__(problem, cpu, form)
        g = self.g
        self.word_values = _word_values(problem, cpu) if form == "broadcast" else 1
        self.step_inputs = self.lanes if form == "dot" else self.word_values
        self.tap_steps = ceil_div(self.inputs, self.step_inputs)
        self.joins_groups = self.inputs % self.step_inputs == 0
        self.unit = self.phases
        self._choose_copy()

        self.packed_format = self.panels_format(self.tap_steps)
        self._choose_task(self.packed_format.nbytes)

        tiles = self.all_pixels * self.groups * ceil_div(self.outputs, self.width) / TILE_ROWS
        self.cycles = self.product_cycles(self.tap_steps) + self.spread_cycles() + self.memory_cycles()
        self.cycles += tiles * TILE_CYCLES + (form == "dot") * self.all_pixels * self.groups * self.outputs * 4
        if self.copy != "in_place":
            self.cycles += self.copy_cycles(nbytes(self.image), g.groups * self.inputs)
        self.cycles += self.staging_cycles()

    def _choose_copy(self) -> None:
        g, problem = self.g, self.problem
        has_rows = problem.channels_last or g.groups * self.inputs == 1
        is_readable = self.image.dtype == (UINT8 if self.word_values == 4 else problem.wide) and self.word_values != 2
        has_padding = any(max(pad) > 0 for pad in problem.padding)
        wants_lines = self.form == "lanewise" and (
            self.spreads or self.outputs % self.lanes > 0 or g.tap_count > SMALL_FILTER_TAPS
        )
        if g.padding_mode != "zeros" or (self.word_values == 4 and has_padding):
            self.copy = "padded"
        elif has_rows and is_readable and self.joins_groups and not wants_lines:
            self.copy = "in_place"
        else:
            # A large filter would cut the border into many small classes. A stride may leave most pixels unread.
            is_large = max(g.taps) > TILE_ROWS + 1 and self.form == "lanewise" and max(self.phases) == 1
            skips = not self.backward and any(step > taps for step, taps in zip(self.steps, g.taps, strict=True))
            self.copy = "padded" if is_large or skips else "clipped"

    def _choose_task(self, weight_bytes: int) -> None:
        g, cache = self.g, self.cpu.l2_bytes
        read = min(g.tap_count, 2 * math.prod(self.steps)) / math.prod(self.phases)
        self.columns = self.groups * self.outputs
        if self.form == "lanewise":
            if self.copy != "in_place":
                self.columns = max(self.width, 512 // self.itemsize // self.inputs // ceil_div(max(g.taps), 8))
            self.columns = min(self.columns, MAX_INNER_PANELS * self.width)
            pixel_bytes = min(self.columns, self.outputs) * self.itemsize * (self.inputs * read + 1)
            self.pixels = int(cache / pixel_bytes * T["p"])
        else:
            # A box's pixels stay in L2 while the panels pass over them. Weights that don't fit there want large boxes.
            self.columns = min(self.columns, max(self.outputs, 4 * STAGED_CHANNELS))
            channels = self.tap_steps * (self.lanes if self.form == "dot" else 1) * (self.columns // self.outputs)
            pixel_bytes = channels * self.itemsize * read + 2 * ROW_BYTES + min(self.columns, STAGED_CHANNELS)
            self.pixels = int(cache / (4 if weight_bytes <= cache // 2 else 1.5) / pixel_bytes * T["p"])
        self.pixels = max(self.pixels, 16 * TILE_ROWS * math.prod(self.phases))
        self.pixel_cost = TILE_ROWS * math.prod(self.phases)
        self.column_cost = (300 if self.form == "lanewise" else 16 if self.copy == "in_place" else 48) / g.tap_count
        is_thin = self.form == "lanewise" and self.copy == "in_place"
        self.inner_panels = (
            MAX_INNER_PANELS
            if is_thin or (T["inner"] and weight_bytes <= T["inner"] and self.word_values < 4 and self.form != "dot")
            else 1
        )

    def buffers(self, cut: Cut) -> Buffers:
        pixels, columns, patch_pixels = math.prod(cut.box), cut.groups * cut.outputs, self.patch_pixels(cut.box)
        panels = cut.groups * ceil_div(cut.outputs, self.width)
        inner_panels = min(self.inner_panels, panels)
        staged_panels = min(panels, round_up(ceil_div(STAGED_CHANNELS, self.width), inner_panels))
        staged_pitch = min(
            staged_panels * self.width, columns + (self.groups > 1) * (-self.outputs % self.vector_outputs)
        )
        staged_pitch = round_up(staged_pitch, self.vector_outputs)
        classes = math.prod(
            min(side, phases * (2 * taps + 1))
            for side, phases, taps in zip(cut.box[1:], self.phases, self.g.taps, strict=True)
        )
        always = {
            "classes": classes * CLASS_BYTES,
            "rows": pixels * ROW_BYTES,
            "staged": pixels * staged_pitch * self.itemsize,
        }
        if self.spreads:
            pitch = self.spread_inputs(columns)
            always["spread"] = patch_pixels * self.inputs * round_up(columns, self.lanes) * self.itemsize
        elif self.form == "lanewise":
            pitch = round_up(columns, self.lanes)
        else:
            pitch = cut.groups * self.tap_steps * (self.lanes if self.form == "dot" else 1)
        patch = {"patch": (patch_pixels * pitch + self.spreads * self.lanes) * self.itemsize}
        fields = {
            "patch_pitch": pitch,
            "staged_pitch": staged_pitch,
            "staged_panels": staged_panels,
            "inner_panels": inner_panels, "streams": T["s"] * (inner_panels == panels and self.inner_panels > 1),
        }
        return Buffers(always, patch, fields) if self.copy == "in_place" else Buffers(always | patch, {}, fields)


class DirectWeights(Direct):
    def __init__(self, problem: Problem, cpu: Cpu, form: Form) -> None:
        super().__init__(problem, cpu, form)
        g = self.g
        self.width = min(self.width, round_up(self.outputs, self.lanes))
        self.joins_groups = self.outputs % self.width == 0
        # With "clipped" the patch is padded all the same, but each tap skips the padding.
        skips = form == "broadcast" and g.padding_mode == "zeros" and self.inputs >= LEAST_SKIPPING_INPUTS
        self.copy = "clipped" if skips else "padded"
        # A box's panel of y and slab of x stay in L1.
        self.slab_width = self.width if form == "lanewise" else LINE_BYTES // self.itemsize
        pixel_bytes = (
            self.width + min(self.slab_width, self.inputs * self.width) * min(g.tap_count, 1.5 * math.prod(self.steps))
        ) * self.itemsize
        self.pixels = int(L1_BYTES / pixel_bytes * T["w"] * (4 if form == "lanewise" or not skips else 1))
        if form == "lanewise":
            self.columns = max(self.width, T["lc"] // self.itemsize // self.inputs // ceil_div(max(g.taps), 8) ** 2)
            self.pixels = max(96, int(T["lw"] * cpu.l2_bytes / 2 / (min(self.columns, self.outputs) * self.itemsize * (1 + self.inputs * math.prod(self.steps)))))
            self.column_cost = 300 / g.tap_count
        else:
            self.most_inputs = self.columns = 256
            self.column_cost = self.input_cost = 16 / g.tap_count
        self.pixel_cost = 40

        self.cycles = (
            self.product_cycles(self.inputs) + self.spread_cycles() + self.memory_cycles() + g.weight_count * 2
        )
        self.cycles += self.copy_cycles(nbytes(self.image), g.groups * self.inputs) + g.x_pixels * 3
        self.cycles += self.copy_cycles(nbytes(self.out), self.groups * self.outputs) + g.y_pixels * 3

    def buffers(self, cut: Cut) -> Buffers:
        patch_pixels, columns = self.patch_pixels(cut.box), cut.groups * cut.outputs
        inputs = columns if self.form == "lanewise" else cut.groups * cut.inputs
        pitch = self.slab_width if self.form == "lanewise" else min(self.slab_width, inputs)
        values = {"y_patch": self.slab_values(math.prod(cut.box), columns, self.width)}
        if self.spreads:
            inputs = pitch = self.spread_inputs(columns)
            values["spread"] = self.inputs * self.slab_values(patch_pixels, columns, self.width)
        values["patch"] = self.slab_values(patch_pixels, inputs, pitch) + self.spreads * self.lanes
        always = {name: count * self.itemsize for name, count in values.items()}
        return Buffers(always, {}, {"patch_pitch": pitch, "staged_pitch": self.width, "streams": T["a"]})


class SlidingImage(Direct):
    """See cpu/src/kernels/sliding_image.cpp."""

    takes_strips = False

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        super().__init__(problem, cpu, "lanewise")
        g = self.g
        self.slab_width = min(LINE_BYTES // self.itemsize, self.width)
        self.packed_format = self.panels_format(self.inputs)
        self.unit = (1, 2, SHORT_RUN)
        self.columns = max(self.width, T["sc"] // self.itemsize)
        # One slab of the patch stays in L1, and all of them in L2.
        halo = 1 + self.reach[1] / 8
        self.pixels = int(max(T["sp"] * L1_BYTES / (LINE_BYTES * self.inputs), 128 * halo))
        self.pixel_cost, self.column_cost = 4 * self.reach[1] * 28 / g.tap_count + 2, 300 / g.tap_count
        runs = self.all_pixels / self.size[2] * round_up(self.size[2], self.unit[2])
        self.cycles = runs * ceil_div(self.outputs, self.lanes) * (g.tap_count * self.inputs * 0.62 + 3)
        self.cycles += self.spread_cycles() + self.memory_cycles() + self.staging_cycles()
        self.cycles += 1.5 * self.copy_cycles(nbytes(self.image), g.groups * self.inputs)

    def buffers(self, cut: Cut) -> Buffers:
        patch_pixels, spare = self.patch_pixels(cut.box), SHORT_RUN * self.slab_width
        inputs = self.spread_inputs(cut.outputs) if self.spreads else cut.outputs
        # Slabs keep the source of each spread together, where no group straddles two.
        is_aligned = self.inputs == self.problem.gemm_channels[1] and self.lanes % self.inputs == 0
        pitch, staged_pitch = self.slab_width if is_aligned else inputs, round_up(cut.outputs, self.lanes)
        values = {
            "patch": self.slab_values(patch_pixels, inputs, pitch) + spare,
            "spread": self.spreads * (self.inputs * self.slab_values(patch_pixels, 1, self.slab_width) + spare),
            "staged": math.prod(cut.box) * staged_pitch,
        }
        always = {name: count * self.itemsize for name, count in values.items()}
        return Buffers(always, {}, {"patch_pitch": pitch, "staged_pitch": staged_pitch, "slides": True})


def plan(problem: Problem, cpu: Cpu, limit: int | None) -> ConvBoxedConf:
    require(problem.wide not in COMPLEX, "takes no complex numbers")
    if problem.pass_ == "backward_weights":
        return DirectWeights(problem, cpu, "broadcast").plan(limit)
    inputs, outputs = problem.gemm_channels
    lanes = cpu.vector_bytes // problem.wide.itemsize
    # Few outputs leave most lanes idle, unless the lanes take the inputs.
    dots = ceil_div(inputs, lanes) * outputs * 1.3 < inputs * max(ceil_div(outputs, lanes), 1.5)
    return DirectImage(
        problem, cpu, "dot" if dots and outputs < lanes and problem.src.dtype not in BYTES else "broadcast"
    ).plan(limit)


def plan_depthwise(problem: Problem, cpu: Cpu, limit: int | None) -> ConvBoxedConf:
    require(problem.wide not in COMPLEX, "takes no complex numbers")
    require(problem.gemm_channels[0] <= MAX_SPREAD_INPUTS, f"sums up to {MAX_SPREAD_INPUTS} channels of a group")
    if problem.pass_ == "backward_weights":
        return DirectWeights(problem, cpu, "lanewise").plan(limit)
    g = problem.geometry
    has_adjacent_taps = g.stride[2] == 1 and not problem.has_phases
    is_compact = all(gap <= 4 for gap in g.dilation) and problem.src.dtype not in BYTES
    if has_adjacent_taps and is_compact and g.tap_count * problem.gemm_channels[0] >= T["sl"]:
        return SlidingImage(problem, cpu).plan(limit)
    return DirectImage(problem, cpu, "lanewise").plan(limit)


def _word_values(problem: Problem, cpu: Cpu) -> int:
    """8-bit values are multiplied four at a time by VNNI, or else widened and multiplied in pairs, which is exact."""
    if problem.src.dtype not in BYTES or cpu.isa == "generic":
        return 1
    has_plain_weights = problem.weights.dtype == INT8 and not problem.weights_adjustment
    return 4 if cpu.has_vnni and has_plain_weights and not problem.transposed else 2
