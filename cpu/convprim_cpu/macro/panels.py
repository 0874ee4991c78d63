"""How the microkernel's panels cover a problem's outputs, as in micro/panels.h."""

from convprim_conf.planning import Cpu, PackedFormat, require
from convprim_conf.problem import BFLOAT16, BYTES, FLOAT32, INT8, Problem, ceil_div, even_block, nbytes, round_up
from convprim_conf.runtime import WORKING_BYTES, sizes_in
from convprim_cpu.isa import isa_constant
from convprim_cpu.micro.tiles import TILE_ROWS, step_cycles
from convprim_cpu.tasks.method import Form, Method

UNIT_ROWS, UNIT_DEPTH = (sizes_in("convprim_cpu/isa/amx.h")[name] for name in ("kUnitRows", "kUnitDepth"))
SLICE_BYTES = 512  # of each pixel, that a task copies for thin groups


def word_values(problem: Problem, cpu: Cpu, on_unit: bool) -> int:
    """How many values a lane multiplies at once. Bytes go in fours by VNNI or a tile unit, or else widened in pairs."""
    if problem.src.dtype not in BYTES:
        dtypes = {slot.spec.dtype for slot in problem.slots[:3] if not slot.written}
        may_round = dtypes == {BFLOAT16} or (problem.fpmath == "bf16" and problem.wide == FLOAT32)
        has_pairs = (
            on_unit or (problem.geometry.batch if problem.pass_ == "backward_weights" else problem.gemm_channels[0]) > 1
        )
        return 2 if may_round and has_pairs and (on_unit or cpu.has_bfloat16_dots) else 1
    has_plain_weights = problem.weights.dtype == INT8 and not problem.weights_adjustment and not problem.transposed
    if has_plain_weights and (on_unit or cpu.has_vnni):
        return 4
    return min(2, isa_constant(cpu, "kMostWordValues"))


class PanelMethod(Method):
    def __init__(self, problem: Problem, cpu: Cpu, form: Form, on_unit: bool = False) -> None:
        super().__init__(problem, cpu)
        self.lists_rows = self.kernel == "direct"  # other kernels find their own, and the padding around them
        self.form, self.tile_unit = form, cpu.tile_unit if on_unit else None
        self.word_values = word_values(problem, cpu, on_unit) if form == "broadcast" else 1
        # Whether each input of a group is copied out to the lanes of its outputs.
        self.replicates = form == "lanewise" and self.inputs * self.outputs > 1
        self.is_thin = form in ("lanewise", "shuffled")
        if self.is_thin:
            self.groups, self.outputs, self.splits_inputs = 1, self.groups * self.outputs, False
        self.vector_outputs = 1 if form == "dot" else self.lanes
        self.width = self._panel_vectors() * self.vector_outputs
        if form == "repeated":
            self.input_unit = self.width // round_up(self.outputs, self.lanes)
            self.width //= self.input_unit

    def _panel_vectors(self) -> int:
        usual, wide = (isa_constant(self.cpu, name) for name in ("kTileVectors", "kWideVectors"))
        if self.form == "dot":
            return even_block(self.outputs, wide)
        if self.form != "broadcast" or self.word_values > 1 or self.problem.src.dtype in BYTES:
            return 1 if self.form == "shuffled" else usual
        # A wider tile is shorter, but spares a last panel of one vector, which waits for its loads.
        vectors = ceil_div(self.outputs, self.lanes)
        has_fewer_sums = TILE_ROWS * usual % wide > 0  # then it pays only as one of at most two panels
        suits = vectors in (wide, wide + usual) if has_fewer_sums else vectors % wide == 0 or vectors % usual == 1
        return wide if vectors >= wide and suits and self.rates.takes_wide_panels else usual

    def panels_format(self, tap_steps: int, sections: int = 1) -> PackedFormat:
        g, problem = self.g, self.problem
        vectors = self.groups * ceil_div(self.outputs, self.vector_outputs) * g.tap_count * tap_steps
        sum_bytes = (self.word_values == 4) * g.tap_count * g.groups * self.outputs * 4
        size = vectors * self.vector_bytes + sum_bytes
        fits = size <= problem.wide_weight_bytes + WORKING_BYTES // 2
        require(fits, "padding these narrow groups to whole vectors would take too much memory")
        name = f"cpu:{problem.kernel_pass} {self.form} {self.cpu.isa} panels of {self.width} x {self.word_values}"
        if sections > 1:
            name += f" in {sections} sections"
        return PackedFormat(name + problem.weights_adjustment, size, holds_zero_point=self.word_values < 4)

    def replicated_inputs(self, outputs: int) -> int:
        """The most that so many lanes read."""
        in_group = self.problem.gemm_channels[1]
        return min(self.g.groups, ceil_div(outputs, in_group) + (self.lanes % in_group > 0)) * self.inputs

    def product_cycles(self, tap_steps: int) -> float:
        vectors, in_panel = ceil_div(self.outputs, self.vector_outputs), self.width // self.vector_outputs
        whole, rest = divmod(vectors, in_panel)
        rates = self.rates
        row = whole * step_cycles(self.form, in_panel, rates) + (rest > 0) * step_cycles(self.form, rest, rates)
        if self.form == "shuffled":
            row = vectors * rates.shuffled_product_cycles
        if self.form == "repeated":
            row = step_cycles(self.form, vectors * self.input_unit, rates) / self.input_unit
        if self.tile_unit:
            row = vectors * rates.unit_step_cycles
        return self.g.y_pixels * self.g.tap_count * self.groups * tap_steps * row

    def unit_slowdown(self, steps: int, rows: int) -> float:
        """A tile takes a number of steps that divides a run of them, and as long for a few rows as for all."""
        if not self.tile_unit:
            return 1
        depth = max(count for count in range(1, UNIT_DEPTH + 1) if steps % count == 0)
        return UNIT_DEPTH / depth * round_up(rows, UNIT_ROWS) / rows

    def staging_cycles(self) -> float:
        if (
            self.problem.channels_last
            and (self.out.dtype == self.problem.wide or self.bfloat16_in_place)
            and self.form != "dot"
        ):
            return 0
        return self.out_copy_cycles() + self.all_pixels * self.rates.copy_pixel_cycles

    def replication_cycles(self) -> float:
        pixels = nbytes(self.image) // (self.image.dtype.itemsize * self.g.groups * self.inputs)
        permutes = isa_constant(self.cpu, "kMostShuffled") > 1
        by_vector = permutes and self.itemsize == 4 and self.inputs <= self.problem.gemm_channels[1]
        each = self.rates.replication_cycles[0] / self.lanes if by_vector else self.rates.replication_cycles[1]
        return self.replicates * pixels * self.inputs * self.outputs * each * (1 + self.for_weights)
