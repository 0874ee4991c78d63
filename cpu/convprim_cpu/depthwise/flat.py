"""Plans the kernels of flat.h."""

from convprim_conf.planning import Cpu
from convprim_conf.problem import FLOATS, Problem, ceil_div, round_up
from convprim_conf.runtime import sizes_in
from convprim_cpu.macro.panels import PanelMethod
from convprim_cpu.tasks.cuts import Cut
from convprim_cpu.tasks.method import Buffers

MAX_TAPS = sizes_in("convprim_cpu/depthwise/flat.h")["kMostFlatTaps"]
MAX_STRIDE, MAX_LONE_WIDTH = 2, 128
PLANES_BYTES = 20 << 10  # of one image, that are in L1 at once
MAX_ROW_BYTES = 16 << 10


def may_meet_zeros(problem: Problem) -> bool:
    """In a transposed forward pass, an infinite weight would turn zeros around src into NaN."""
    return not (problem.transposed and problem.pass_ == "forward")


def has_flat_planes(problem: Problem) -> bool:
    g = problem.geometry
    is_depthwise = g.is_depthwise and problem.src.dtype in FLOATS
    is_plain = problem.rank < 3 and g.padding_mode == "zeros" and may_meet_zeros(problem)
    # `cpu:rows` is quicker on one channel's long rows, unless it must interleave phases.
    is_wanted = not problem.channels_last if g.groups > 1 else problem.has_phases or g.x_size[2] <= MAX_LONE_WIDTH
    row_bytes = (max(g.x_size[2], g.y_size[2]) + g.reach[2] + abs(g.pad[2])) * problem.wide.itemsize
    is_small = g.tap_count <= MAX_TAPS and row_bytes <= MAX_ROW_BYTES and g.reach[1] + abs(g.pad[1]) <= MAX_TAPS
    return is_depthwise and is_plain and is_wanted and is_small and max(g.stride) <= MAX_STRIDE


class FlatPlanes(PanelMethod):
    kernel = "flat"
    takes_strips = False

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        super().__init__(problem, cpu, "lanewise")
        g, rates = self.g, self.rates
        self.packed_format = None if self.for_weights else self.panels_format(1)
        self.unit = (1, self.phases[1], max(self.size[2], 1))
        (_, self.halo_rows), (margin, halo) = self._margin_and_halo(1), self._margin_and_halo(2)
        results, step = ceil_div(self.size[2], self.phases[2]), self.steps[2]
        # A row's right padding is the next row's left.
        self.row_pitch = max(results, ceil_div(margin + self.image_size[2], step), results + halo - margin // step)
        self.spare = halo + ceil_div(margin, step) + 2 * self.lanes  # the last row is cleared from its margin on

        spread, phases = self.steps[1] * step, self.phases[1] * self.phases[2]
        rows = max(PLANES_BYTES // (self.itemsize * spread * self.row_pitch), 2 * self.halo_rows, 1) * self.phases[1]
        self.pixels, self.columns = rows * self.size[2], self.outputs
        self.pixel_cost, self.column_cost = self.halo_rows * self.size[2] / 4, rates.flat_task_columns
        self.box_cost = self.for_weights * (2 * self.pixel_cost + rates.flat_box_pixels)
        bands = ceil_div(self.size[1], rows)
        height = ceil_div(self.size[1], self.phases[1])
        vectors = ceil_div(height * self.row_pitch, self.lanes)
        read_rows = (height + bands * self.halo_rows) * self.steps[1]
        copies = read_rows * ceil_div(self.image_size[2], self.lanes) + self.size[1] * ceil_div(
            self.size[2], self.lanes
        )
        copies += vectors * (spread * (step > 1) + phases * (self.phases[2] > 1))
        product, (copy, row, plane) = rates.flat_product_cycles[self.for_weights], rates.flat_cycles
        each = vectors * g.tap_count * product + copies * copy + (read_rows + self.size[1]) * row
        is_usual = len(problem.slots) == 3 + (problem.bias is not None) and len(problem.post_ops) <= 1
        copies_rows = not is_usual and not self.for_weights and self.size[2] % self.lanes > 0  # in the epilogue
        each += bands * phases * plane + copies_rows * self.size[1] * rates.ragged_row_cycles
        self.cycles = g.batch * self.outputs * each + self.memory_cycles()
        self.cycles *= rates.flat_slowdown

    def _margin_and_halo(self, axis: int) -> tuple[int, int]:
        """The zeros before the image, and how many more entries of a strip the taps reach than there are results."""
        reach, phases = self.g.reach[axis], self.phases[axis]
        pad = reach - self.g.pad[axis] if self.backward else self.g.pad[axis]
        margin = ceil_div(max(pad, 0), phases)
        return margin, (margin * phases + phases - 1 - pad + reach) // phases // self.steps[axis]

    def buffers(self, cut: Cut) -> Buffers:
        rows = self.steps[1] * (ceil_div(cut.box[2], self.phases[1]) + self.halo_rows)
        pitch = round_up(rows * self.row_pitch + self.spare, self.lanes)
        planes = max(1, min(cut.outputs, PLANES_BYTES // (self.itemsize * self.steps[2] * pitch)))
        size, step, phases = planes * pitch, self.steps[2], self.phases[2]
        values = {"patch": step * size, "replicas": (step > 1) * step * size}
        if self.for_weights:
            values["y_patch"] = size
        else:
            values |= {"staged": phases * size, "products": (phases > 1) * phases * size}
        return Buffers(values, {"patch_pitch": self.row_pitch, "staged_pitch": pitch, "staged_panels": planes})
