"""Forward and backward-data of `cpu:direct` and `cpu:depthwise`."""

import math

from convprim_conf.planning import Cpu
from convprim_conf.problem import BFLOAT16, BYTES, UINT8, Problem, ceil_div, round_up
from convprim_conf.runtime import sizes_in
from convprim_cpu.isa import spread
from convprim_cpu.macro.panels import SLICE_BYTES, UNIT_DEPTH, UNIT_ROWS, PanelMethod
from convprim_cpu.micro.tiles import ROW_BYTES, STAGED_CHANNELS, TILE_ROWS
from convprim_cpu.tasks.cuts import Cut
from convprim_cpu.tasks.method import Buffers, Form

MAX_INNER_PANELS = sizes_in("convprim_cpu/macro/lookahead.h")["kMostInnerPanels"]
LONG_SIGNAL = 256  # pixels, from which a box seldom holds several samples
CLASS_BYTES = sizes_in("convprim_cpu/macro/segments.h")["kClassBytes"]


class DirectImage(PanelMethod):
    """See image.cpp."""

    def __init__(self, problem: Problem, cpu: Cpu, form: Form, on_unit: bool = False) -> None:
        super().__init__(problem, cpu, form, on_unit)
        self.step_words = self.lanes if form == "dot" else 1
        self.tap_steps = ceil_div(self.inputs, self.step_words * self.word_values)
        self.joins_groups = self.inputs % (self.step_words * self.word_values) == 0
        self.unit = self.phases
        self.sections = self._count_sections()
        self.packed_format = self.panels_format(self.tap_steps, self.sections)
        self.bfloat16_in_place |= (
            form == "broadcast" and self.sections == 1 and self.outputs % 2 == 0 and self.out.dtype == BFLOAT16
        )
        self._choose_copy()
        self._choose_task(self.packed_format.nbytes)

        tiles = self.all_pixels * self.groups * ceil_div(self.outputs, self.width) / TILE_ROWS
        self.cycles = self.product_cycles(self.tap_steps) * self.unit_slowdown(
            self.tap_steps // self.sections, UNIT_ROWS
        )
        if self.copy != "padded":  # where most taps meet padding, a tile's rows are one pixel of each sample
            rows = min(TILE_ROWS, max(self.g.batch, 1)) if self.lists_rows else TILE_ROWS
            self.cycles *= min(1, self.unskipped_share() * TILE_ROWS / rows)
        if self.groups >= self.lanes and self.g.is_depthwise:  # each value then comes from a line of its own
            pixels = min(self.g.batch * math.prod(self.image_size), self.all_pixels * self.g.tap_count)
            self.cycles = max(self.cycles, pixels * self.groups * self.rates.lone_value_cycles)
        self.cycles += self.replication_cycles() + self.memory_cycles()
        dots = (form == "dot") * self.all_pixels * self.groups * self.outputs
        self.cycles += tiles * self.rates.tile_cycles + dots * self.rates.dot_output_cycles
        self.cycles += self.staging_cycles()
        if self.copies_patches:
            self.cycles += self.image_copy_cycles()
        results_per_cycle = self.all_pixels * self.groups * self.outputs / max(self.cycles, 1)
        # Threads that divide the channels of small planes disturb each other, so their boxes had better stay small.
        has_small_planes = math.prod(self.size) * self.itemsize <= self.rates.near_plane_bytes
        if problem.channels_last or not (self.is_thin and has_small_planes):
            self.task_cost = self.rates.task_cycles * results_per_cycle
        self.column_cost += problem.channels_last * self.rates.seam_cycles * results_per_cycle

    def _count_sections(self) -> int:
        """A panel that outgrows L2 would be fetched again for each tile of pixels, so its inputs are divided."""
        if self.form != "broadcast" or self.problem.src.dtype in BYTES:
            return 1
        panel_bytes = self.g.tap_count * self.tap_steps * min(self.width, self.outputs) * self.itemsize
        wanted = ceil_div(panel_bytes, int(self.cpu.l2_bytes * self.rates.section_l2_share))
        runs = self.tap_steps // math.gcd(self.tap_steps, UNIT_DEPTH if self.tile_unit else 1)  # which stay as deep
        return next((count for count in range(wanted, 2 * wanted) if runs % count == 0), 1)

    def _choose_copy(self) -> None:
        g, problem = self.g, self.problem
        has_rows = problem.channels_last or g.groups * self.inputs == 1
        is_readable = self.image.dtype == {1: problem.wide, 2: BFLOAT16, 4: UINT8}[self.word_values]
        fills_lanes = self.outputs >= self.lanes or not self.lists_rows  # since walks can load part of a vector
        suits_lanes = not self.is_thin or (not self.replicates and fills_lanes)
        self.copies_last_box = self.is_thin and self.lists_rows and self.outputs % self.lanes > 0
        if g.padding_mode != "zeros" or self.tile_unit or self._lone_edge_cycles() > self.image_copy_cycles():
            self.copy = "padded"
        elif has_rows and is_readable and self.joins_groups and suits_lanes:
            self.copy = "in_place"
        else:
            skips_pixels = any(step > taps for step, taps in zip(self.steps, g.taps, strict=True))
            is_tiny = not self.backward and self.product_cycles(self.tap_steps) < self.rates.clipping_cycles
            self.copy = "padded" if skips_pixels or is_tiny else "clipped"

    def _lone_edge_cycles(self) -> float:
        """What skipping the padding adds along a signal, where each pixel near an end has a tile to itself."""
        g = self.g
        if math.prod(self.size[:2]) > 1 or self.is_thin or (g.batch >= TILE_ROWS and self.size[2] < LONG_SIGNAL):
            return 0
        padding = sum(max(0, g.reach[2] - side if self.backward else side) for side in self.problem.padding[-1])
        edges = g.batch * min(self.size[2], padding / self.steps[2])
        steps = g.tap_count / self.phases[2] * self.tap_steps * self.groups * ceil_div(self.outputs, self.width)
        return edges * steps * self.rates.lone_row_cycles

    def _choose_task(self, weight_bytes: int) -> None:
        g, rates, cache, phases = self.g, self.rates, self.cpu.l2_bytes, math.prod(self.phases)
        read = min(g.tap_count, 2 * math.prod(self.steps)) / phases
        self.columns = self.groups * self.outputs
        if self.is_thin:
            # A transposing copy wants long rows, so its boxes stay as large as a slice allows.
            # Runs across want whole pixels, where those are adjacent.
            if self.copies_patches and not (self.run_pixels and self.problem.channels_last):
                self.columns = max(self.width, SLICE_BYTES // self.itemsize // (self.inputs if self.replicates else 1))
            self.columns = min(self.columns, self.outputs, MAX_INNER_PANELS * self.width)
            pixels = cache / (self.columns * self.itemsize * ((self.inputs if self.replicates else 1) * read + 1))
            takes_turns = not self.replicates
        else:
            # A box's pixels stay in L2 while the panels pass over them. Each box fetches the weights again.
            self.columns = min(self.columns, max(self.outputs, 4 * STAGED_CHANNELS))
            words = self.tap_steps * self.step_words * (self.columns // self.outputs)
            takes_turns = weight_bytes <= rates.turn_taking_bytes[self.groups > 1] and self.form != "dot"
            # A panel's spare lanes lie over the next group, so its last section must end before that group begins.
            takes_turns &= self.sections == 1
            staged = self.columns if takes_turns and self.staging_cycles() else STAGED_CHANNELS / 4
            pixel_bytes = (words * read + staged) * self.itemsize + 2 * ROW_BYTES
            box_share = rates.box_l2_shares[(weight_bytes > cache // 2) + (weight_bytes > cache)]
            pixels = cache * box_share / pixel_bytes
        self.pixels = max(int(pixels), 16 * TILE_ROWS * phases)
        self.pixel_cost = (TILE_ROWS if weight_bytes <= cache else rates.distant_weights_pixels) * phases
        column_cost = rates.thin_task_columns if self.is_thin else rates.image_task_columns[self.copies_patches]
        self.column_cost = column_cost / g.tap_count
        self.inner_panels = MAX_INNER_PANELS if takes_turns else 1

    def _spread(self, pitch: int) -> int:
        """Thin groups read a little of many pixels in turn, which must not crowd into a few of L1's sets."""
        return spread(pitch * self.itemsize) // self.itemsize if self.is_thin else pitch

    def buffers(self, cut: Cut) -> Buffers:
        pixels, columns, patch_pixels = math.prod(cut.box), cut.groups * cut.outputs, self.patch_pixels(cut.box)
        panels = cut.groups * ceil_div(cut.outputs, self.width)
        inner_panels = min(self.inner_panels, panels)
        staged_panels = min(panels, round_up(ceil_div(STAGED_CHANNELS, self.width), inner_panels))
        # The last vector's spare lanes are stored too.
        spare = (self.groups > 1) * (-self.outputs % self.vector_outputs)
        staged_pitch = self._spread(round_up(min(staged_panels * self.width, columns + spare), self.vector_outputs))
        values = {}
        if self.lists_rows:
            sides = zip(cut.box[1:], self.phases, self.g.taps, strict=True)
            classes = math.prod(min(side, phases * (2 * taps + 1)) for side, phases, taps in sides)
            values = {"classes": classes * CLASS_BYTES // self.itemsize, "rows": pixels * ROW_BYTES // self.itemsize}
        values["staged"] = pixels * staged_pitch
        if self.replicates:
            pitch = self.replicated_inputs(columns)
            values["replicas"] = patch_pixels * self.inputs * round_up(columns, self.lanes)
        else:
            pitch = round_up(columns, self.lanes) if self.is_thin else cut.groups * self.tap_steps * self.step_words
            pitch = self._spread(pitch)
        widening = self.word_values if self.image.dtype.kind == "f" else 1  # floats are paired after they are gathered
        beyond = bool(self.tile_unit) * UNIT_ROWS * (1 if self.has_strips(cut.box)[2] else self.steps[2])
        values["patch"] = (patch_pixels * widening + beyond) * pitch + self.replicates * self.lanes
        is_distant = self.problem.image_bytes > self.rates.near_image_l2s * self.cpu.l2_bytes
        looks_ahead = inner_panels == panels and self.inner_panels > 1 and is_distant
        fields = {"patch_pitch": pitch, "staged_pitch": staged_pitch, "staged_panels": staged_panels}
        return Buffers(values, fields | {"inner_panels": inner_panels, "looks_ahead": looks_ahead})
