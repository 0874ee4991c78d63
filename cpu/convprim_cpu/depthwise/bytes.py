"""Plans 8-bit depthwise layers, as in bytes.cpp."""

import math

from convprim_conf.planning import Cpu, PackedFormat
from convprim_conf.problem import BYTES, FLOATS, Problem, ceil_div, even_block, round_up
from convprim_conf.runtime import sizes_in
from convprim_cpu.isa import LINE_BYTES, spread
from convprim_cpu.macro.image import DirectImage
from convprim_cpu.macro.panels import PanelMethod, word_values
from convprim_cpu.micro.tiles import ROW_BYTES, TILE_ROWS
from convprim_cpu.tasks.cuts import Cut
from convprim_cpu.tasks.method import Buffers

MOST_LINES = sizes_in("convprim_cpu/depthwise/bytes.h")["kMostLines"]
MOST_WINDOW_PIXELS = 4096  # since a patch holds all of a dilated window
MOST_STRIDE = 4  # since the columns between windows are woven too
MOST_COLUMNS = 2048
LEAST_SHARE_INSIDE = 0.2  # of the products, below which skipping the padding wins


def takes_woven_bytes(problem: Problem, cpu: Cpu) -> bool:
    g = problem.geometry
    fits = g.tap_count <= MOST_LINES and math.prod(reach + 1 for reach in g.reach) <= MOST_WINDOW_PIXELS
    is_dense = max(g.stride) <= MOST_STRIDE and g.share_inside >= LEAST_SHARE_INSIDE
    has_words = problem.src.dtype in BYTES and word_values(problem, cpu, on_unit=False) > 1
    return has_words and g.is_depthwise and not problem.has_phases and fits and is_dense


class WovenBytes(PanelMethod):
    kernel = "bytes"
    takes_strips = False

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        super().__init__(problem, cpu, "lanewise")
        g, rates = self.g, self.rates
        self.leaner = lambda: DirectImage(problem, cpu, "lanewise")  # whose patch leaves out the padding
        self.word_values = word_values(problem, cpu, on_unit=False)
        self.line_taps = min((ceil_div(g.taps[2], pieces) for pieces in (1, 2, 3, 4)), key=self._vector_cycles)
        # A call's own zero point turns words of four into pairs.
        self.most_bundles = self._bundles(self.line_taps, 2)
        vectors = ceil_div(self.outputs, self.lanes)
        name = f"cpu:{problem.kernel_pass} {cpu.isa} lines of {self.line_taps} x {self.word_values}"
        size = vectors * (self.most_bundles * self.line_taps + 1) * self.vector_bytes
        self.packed_format = PackedFormat(name + problem.weights_adjustment, size, holds_zero_point=True)

        self.columns = min(self.outputs, MOST_COLUMNS)
        pixel_bytes = self.columns * (math.prod(self.steps) + self.out.dtype.itemsize)
        self.pixels = max(cpu.l2_bytes // 4 // pixel_bytes, 16 * TILE_ROWS)
        self.pixel_cost, self.column_cost = 4 * TILE_ROWS, rates.thin_task_columns / g.tap_count
        self.cycles = self.all_pixels * vectors * self._vector_cycles(self.line_taps) + self.memory_cycles()
        self.cycles += (self.out.dtype in FLOATS) * self.all_pixels * vectors * rates.dequantising_cycles
        if not problem.channels_last:
            self.cycles += self.image_copy_cycles() + self.staging_cycles()

    def _bundles(self, line_taps: int, word_values: int) -> int:
        return ceil_div(self.g.taps[0] * self.g.taps[1] * ceil_div(self.g.taps[2], line_taps), word_values)

    def _vector_cycles(self, line_taps: int) -> float:
        weaving, product, result = self.rates.woven_cycles
        bundles = self._bundles(line_taps, self.word_values)
        return bundles * (weaving * self.steps[2] + product * line_taps) + result

    def buffers(self, cut: Cut) -> Buffers:
        step, halo = self.steps[2], (self.line_taps - 1) * self.g.dilation[2] + 1
        pitch, staged_pitch = spread(cut.outputs), round_up(cut.outputs, self.lanes)
        word_pitch, bundles = min(pitch, self.width), self._bundles(self.line_taps, self.word_values)
        # So many columns keep a piece's words in L1.
        room = self.rates.l1_bytes // 2 // (bundles * word_pitch * self.itemsize)
        most = max((room - halo) // step + 1, 2 * TILE_ROWS)
        width = cut.box[3] if cut.box[3] <= most else most // TILE_ROWS * TILE_ROWS
        columns = (width - 1) * step + halo
        height = even_block(cut.box[2], room // columns) if width == cut.box[3] else 1
        beyond = (round_up(self.g.taps[2], self.line_taps) - self.g.taps[2]) * self.g.dilation[2]
        values = {
            "patch": ceil_div((self.patch_pixels(cut.box) + beyond) * pitch + LINE_BYTES, self.itemsize),
            "transformed": self.most_bundles * height * round_up(columns * word_pitch, self.width) + self.lanes,
            "rows": height * width * ROW_BYTES // self.itemsize,
            "staged": math.prod(cut.box) * staged_pitch,
        }
        return Buffers(values, {"patch_pitch": pitch, "staged_pitch": staged_pitch, "piece": (height, width)})
