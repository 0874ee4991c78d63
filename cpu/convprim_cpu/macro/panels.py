"""How the microkernel's panels cover a problem's outputs, as in micro/panels.h."""

from convprim_conf.planning.machine import Cpu
from convprim_conf.planning.plan import PackedFormat, require
from convprim_conf.problem.dtypes import FLOATS
from convprim_conf.problem.geometry import ceil_div, round_up
from convprim_conf.problem.problem import Problem
from convprim_conf.problem.spec import nbytes
from convprim_conf.runtime.scratchpad import WORKING_BYTES
from convprim_cpu.micro.tiles import DOT_VECTORS, Form, step_cycles
from convprim_cpu.tasks.method import Method

CROSSED_CYCLES = 0.72  # for one product
THIN_COLUMN_COST = 300  # a slice of each pixel is slow to fetch


class PanelMethod(Method):
    def __init__(self, problem: Problem, cpu: Cpu, form: Form) -> None:
        super().__init__(problem, cpu)
        self.form = form
        # Whether each input of a group is copied out to the lanes of its outputs.
        self.spreads = form == "lanewise" and self.inputs * self.outputs > 1
        self.is_thin = form in ("lanewise", "crossed")
        self.has_nine_taps = form == "lanewise" and not self.spreads and _has_nine_taps(problem)
        self.takes_strips &= not self.has_nine_taps
        if self.is_thin:
            self.groups, self.outputs, self.splits_inputs = 1, self.groups * self.outputs, False
        self.vector_outputs = 1 if form == "dot" else self.lanes
        self.width = {"dot": DOT_VECTORS[cpu.isa], "crossed": self.lanes}.get(form, self.width)
        if form == "repeated":
            self.input_unit = self.width // round_up(self.outputs, self.lanes)
            self.width //= self.input_unit

    def panels_format(self, tap_steps: int, sections: int = 1) -> PackedFormat:
        g, problem = self.g, self.problem
        vectors = self.groups * ceil_div(self.outputs, self.vector_outputs) * g.tap_count * tap_steps
        size = vectors * self.cpu.vector_bytes
        require(
            size <= problem.wide_weight_bytes + WORKING_BYTES // 2,
            "padding these narrow groups to whole vectors would take too much memory",
        )
        sum_bytes = (self.word_values == 4) * g.groups * self.outputs * 4
        name = f"cpu:{problem.kernel_pass} {self.form} {self.cpu.isa} panels of {self.word_values}"
        if sections > 1:
            name += f" in {sections} sections"
        return PackedFormat(name + problem.weights_adjustment, size + sum_bytes, holds_zero_point=self.word_values < 4)

    def spread_inputs(self, outputs: int) -> int:
        """The most that so many lanes read."""
        in_group = self.problem.gemm_channels[1]
        return min(self.g.groups, ceil_div(outputs, in_group) + (self.lanes % in_group > 0)) * self.inputs

    def product_cycles(self, tap_steps: int) -> float:
        vectors, in_panel = ceil_div(self.outputs, self.vector_outputs), self.width // self.vector_outputs
        whole, rest = divmod(vectors, in_panel)
        row = whole * step_cycles(self.form, in_panel) + (rest > 0) * step_cycles(self.form, rest)
        if self.form == "crossed":
            row = vectors * CROSSED_CYCLES
        if self.form == "repeated":
            row = step_cycles(self.form, vectors * self.input_unit) / self.input_unit
        return self.g.y_pixels * self.g.tap_count * self.groups * tap_steps * row

    def staging_cycles(self) -> float:
        if self.problem.channels_last and self.out.dtype == self.problem.wide and self.outputs % self.lanes == 0:
            return 0
        return self.copy_cycles(nbytes(self.out), self.groups * self.outputs) + self.all_pixels * 3

    def spread_cycles(self) -> float:
        pixels = nbytes(self.image) // (self.image.dtype.itemsize * self.g.groups * self.inputs)
        by_vector = self.cpu.isa != "generic" and self.itemsize == 4 and self.inputs <= self.problem.gemm_channels[1]
        return (
            self.spreads
            * pixels
            * self.inputs
            * self.outputs
            * (6 / self.lanes if by_vector else 1.5)
            * (1 + self.for_weights)
        )


def _has_nine_taps(problem: Problem) -> bool:
    """Whether depthwise/nine_taps.h takes this depthwise layer."""
    g = problem.geometry
    is_plain = len(problem.src.shape) == 4 and g.taps == (1, 3, 3) and g.dilation == (1, 1, 1)
    return is_plain and g.stride[2] <= 2 and not problem.has_phases and problem.src.dtype in FLOATS
