"""What the CPU's tuned implementations share: tasks that each take a box of pixels and a block of channels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from convprim_conf.planning import Conf, Cpu, OverLimit, PackedFormat, require
from convprim_conf.problem import BYTES, HALVES, Box, Problem, Spec, ceil_div, nbytes, round_up
from convprim_conf.runtime import WORKING_BYTES, Copies, Scratch, book, sizes_in
from convprim_cpu.isa import LINE_BYTES, TRANSPOSED_SIDE, isa_constant
from convprim_cpu.rates import rates_of
from convprim_cpu.tasks.bias_gradient import plan_bias_gradient
from convprim_cpu.tasks.cuts import LEAN_LEVELS_WITH_PARTS, Cut, Search
from convprim_cpu.tasks.long_sums import CARRIED_PIXELS, totals_bytes
from convprim_cpu.tasks.thread_buffers import for_threads

Form: TypeAlias = Literal["broadcast", "lanewise", "dot", "shuffled", "repeated"]  # see micro/microkernel.h
# Whether a task reads the image where it is, or copies what it needs without or with the padding.
Copy: TypeAlias = Literal["in_place", "clipped", "padded"]

NO_STRIPS = (False, False, False)
REQUANTISER_WORDS = sizes_in("convprim_cpu/epilogue/requantise.h")["kRequantiserWords"]


@dataclass(frozen=True, kw_only=True)
class ConvBoxedConf(Conf):
    isa: str
    threads: int
    form: Form
    copy: Copy
    cut: Cut
    tasks: int
    imbalance: float  # the busiest thread's work over the mean of all that were offered, at worst
    method: "Method" = field(repr=False, compare=False)
    bias_parts: int | None = field(repr=False)
    patch_pitch: int = field(default=0, repr=False)
    staged_pitch: int = field(default=0, repr=False)
    staged_panels: int = field(default=0, repr=False)  # that pass through a buffer together; cpu:rows counts channels
    looks_ahead: bool = field(default=False, repr=False)
    sums_squares: bool = field(default=False, repr=False)  # of taps, in backward-weights of cpu:rows
    piece: tuple[int, int] = field(default=(0, 0), repr=False)  # rows and columns, whose bytes are woven together
    inner_panels: int = field(default=0, repr=False)  # that take turns on one tile of pixels


class Buffers(NamedTuple):
    values: dict[str, int]  # of the type that sums run in, for each thread
    fields: dict[str, Any]  # of the conf, where they depend on the cut


class Method(ABC):
    """One way to run a pass. Subclasses say what size of task suits them, and what it needs and costs."""

    kernel = "direct"  # the CP_KERNEL that runs it, less "_image" or "_weights"
    form: Form = "broadcast"
    copy: Copy = "padded"
    y_in_place = False  # backward-weights spares the copy of a y that suits it
    skips_padding = False  # each tap of that pass does, even in a patch that holds it
    bfloat16_in_place = False  # with no buffer of floats between: results, and for walks the inputs too
    copies_last_box = False  # of an image that is otherwise read in place; see has_whole_vectors in patch.h
    word_values = 1
    tile_unit: str | None = None
    sample_unit = 1  # a box's samples are a multiple of this
    walk_rows = 1  # that one vector of a depthwise walk takes before the next
    run_pixels = 0  # that go across the channels together, in place of a walk
    run_axis = 2  # on which those are adjacent
    line_taps = 1  # see depthwise/bytes.h
    halo_rows = 0  # see depthwise/flat.h
    sections = 1  # of the inputs, that pass over a box one after the other
    input_unit = 1  # a task's inputs are a multiple of this
    unit: tuple[int, ...] = (1, 1, 1)  # a box's sides are multiples of these
    joins_samples = joins_groups = takes_strips = splits_inputs = carries_sums = True
    carried_pixels = CARRIED_PIXELS  # that backward-weights sums before it carries into float64
    packed_format: PackedFormat | None = None
    leaner: "Callable[[], Method] | None" = None  # a slower one, whose least scratch may be smaller
    # The largest task that is wanted. `columns` counts outputs through the groups.
    pixels = columns = 1
    # What a task does just once costs as much as this many of its pixels, columns or inputs.
    pixel_cost = column_cost = input_cost = 0.0
    box_cost = 0.0  # the same in pixels for each box, of which a task of backward-weights has several
    task_cost = 0.0  # and in results, whatever its shape
    cycles = 0.0  # for one thread

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        self.problem, self.cpu, self.rates = problem, cpu, rates_of(cpu)
        self.g = g = problem.geometry
        self.backward, self.for_weights = problem.kernel_pass == "backward_data", problem.pass_ == "backward_weights"
        require(not self.backward or g.padding_mode == "zeros", "takes backward-data only with zero padding")
        self.itemsize, self.vector_bytes = problem.wide.itemsize, isa_constant(cpu, "kVectorBytes")
        self.lanes = self.vector_bytes // self.itemsize
        self.width = isa_constant(cpu, "kTileVectors") * self.lanes  # of a panel
        self.groups, (self.inputs, self.outputs) = g.groups, problem.gemm_channels
        self.image, self.out = (problem.y, problem.x) if self.backward else (problem.x, problem.y)
        self.image_size, self.size = problem.image_sizes
        self.steps: tuple[int, ...] = (1, 1, 1) if self.backward else g.stride
        self.phases = problem.phases
        self.all_pixels = g.batch * math.prod(self.size)
        self.most_inputs = self.inputs
        widens_bias = problem.pass_ == "forward" and problem.bias is not None and problem.bias.dtype in HALVES
        self.table_bytes = widens_bias * self.groups * self.outputs * self.itemsize  # that all threads share
        if self.out.dtype in BYTES:
            self.table_bytes = REQUANTISER_WORDS * (self.groups * self.outputs + self.lanes) * self.itemsize

    @abstractmethod
    def buffers(self, cut: Cut) -> Buffers: ...

    @property
    def copies_patches(self) -> bool:
        return self.copy != "in_place"

    def has_strips(self, box: Box) -> tuple[bool, ...]:
        """Whether a strip for each tap makes a shorter patch. One with strips always holds its padding."""
        if not self.takes_strips:
            return NO_STRIPS
        axes = zip(box[1:], self.g.taps, self.steps, self.phases, self.g.reach, strict=True)
        strips = tuple(phases == 1 and n * taps <= (n - 1) * step + reach for n, taps, step, phases, reach in axes)
        clips = self.copy != "padded"
        if clips and any(strips) and 2 * self._patch_pixels(box, strips) > self._patch_pixels(box, NO_STRIPS):
            return NO_STRIPS
        return strips

    def patch_pixels(self, box: Box) -> int:
        return self._patch_pixels(box, self.has_strips(box))

    def _patch_pixels(self, box: Box, strips: tuple[bool, ...]) -> int:
        pixels, clips = box[0], self.copy != "padded" and not any(strips)
        for axis, side in enumerate(box[1:]):
            extent = ((side - 1) * self.steps[axis] + self.g.reach[axis]) // self.phases[axis] + 1
            extent = min(extent, self.image_size[axis]) if clips else extent
            pixels *= side * self.g.taps[axis] if strips[axis] else extent
        return pixels

    def _halo_cycles(self, box: Box) -> float:
        """For copies beyond the overlap of plain filters, which `cycles` allows for."""
        if not self.copies_patches or max(self.g.dilation) == 1:
            return 0
        copies = self.boxes(box) * self.patch_pixels(box) / max(1, self.g.batch * math.prod(self.image_size))
        return max(0, copies - 1) * self.image_copy_cycles()

    def slab_values(self, pixels: int, channels: int, width: int) -> int:
        """See Slabs in patch.h."""
        line = LINE_BYTES // self.itemsize
        return ceil_div(channels, width) * (ceil_div(pixels * width, line) | 1) * line

    def image_copy_cycles(self) -> float:
        return self._copy_cycles(self.image, self.g.groups * self.inputs)

    def out_copy_cycles(self) -> float:
        return self._copy_cycles(self.out, self.groups * self.outputs)

    def _copy_cycles(self, image: Spec, channels: int) -> float:
        """To copy the image to or from channels last."""
        values, rates = math.prod(image.shape), self.rates
        if self.problem.channels_last or channels == 1:
            return values * self.itemsize * rates.copy_byte_cycles
        if channels < TRANSPOSED_SIDE:
            return values * rates.strided_value_cycles
        return values * rates.transpose_value_cycles / (rates.byte_transpose_speedup if image.dtype in BYTES else 1)

    def unskipped_share(self) -> float:
        """Of the time for all products, where a kernel skips those of the padding."""
        return min(1, self.g.share_inside / self.rates.usual_share_inside)

    def memory_cycles(self) -> float:
        return (self.problem.image_bytes + nbytes(self.problem.weights)) * self.rates.memory_byte_cycles

    def least_seconds(self) -> float:
        """No cut beats this, which needs no search."""
        return self.cycles / self.rates.clock_hz / self._useful_threads()

    def _useful_threads(self) -> int:
        return self.rates.useful_threads(self.cpu, self.cycles / self.rates.clock_hz)

    def plan(self, limit: int | None) -> ConvBoxedConf:
        """Shrinks the tasks, and then sheds threads, until the scratch fits."""
        usual = WORKING_BYTES + (self.packed_format.nbytes if self.packed_format else 0)
        threads, lean = self._useful_threads(), self.cpu.runner_up  # whose tasks are smaller
        while True:
            conf = self._conf(threads, lean, limit)
            fits_by_default = conf.scratch.strided_bytes <= usual + nbytes(self.image)
            if fits_by_default and conf.scratch.nbytes <= (usual if limit is None else limit):
                return conf
            largest_side = max(self.pixels >> 2 * lean, self.columns >> lean, self.most_inputs >> lean)
            if largest_side > 1 or lean <= LEAN_LEVELS_WITH_PARTS:
                lean += 1
            elif threads > 1:
                threads //= 2
            elif limit is not None and conf.scratch.nbytes <= limit:
                return conf
            elif self.for_weights and self.carries_sums:
                self.carries_sums = False
            elif self.table_bytes and self.out.dtype in BYTES:
                self.table_bytes = 0  # the general epilogue gives the same levels
            else:
                return self._leaner_plan(limit, conf.scratch.nbytes)

    def _leaner_plan(self, limit: int | None, least_bytes: int) -> ConvBoxedConf:
        try:
            if self.leaner:
                return self.leaner().plan(limit)
        except OverLimit as least:
            least_bytes = min(least_bytes, least.nbytes)
        raise OverLimit(least_bytes)

    def _conf(self, threads: int, lean: int, limit: int | None) -> ConvBoxedConf:
        slowdown, cut, tasks, imbalance, *_ = Search(self, threads).best(lean)
        offered, threads, buffers = threads, max(1, min(threads, tasks)), self.buffers(cut)
        if offered > self.rates.fitted_threads:
            slowdown *= threads / offered  # the imbalance has already counted those that get no task
        bias_parts, bias_bytes = plan_bias_gradient(self.problem, threads)
        return ConvBoxedConf(
            seconds=(self.cycles + self._halo_cycles(cut.box)) / self.rates.clock_hz * slowdown / threads,
            scratch=self._book(cut, buffers, for_threads(self.problem, threads, limit), tasks, bias_bytes),
            packed_format=self.packed_format,
            isa=self.cpu.isa,
            threads=threads,
            form=self.form,
            copy=self.copy,
            cut=cut,
            tasks=tasks,
            imbalance=round(imbalance, 3),
            method=self,
            bias_parts=bias_parts,
            **buffers.fields,
        )

    def _book(self, cut: Cut, buffers: Buffers, each: Copies, tasks: int, bias_bytes: int) -> Scratch:
        always = {name: each.of(count * self.itemsize) for name, count in buffers.values.items()}
        strided = {"patch": always.pop("patch")} if self.copy == "in_place" and not self.copies_last_box else {}
        always["tables"] = self.table_bytes
        if self.for_weights:
            sums = cut.groups * round_up(cut.outputs, self.width) * self.g.tap_count * cut.inputs * self.itemsize
            pixels = self.all_pixels // max(cut.parts, 1)
            totals = self.carries_sums * totals_bytes(self.problem, pixels, sums, self.carried_pixels)
            always |= {
                "sums": (Copies(tasks) if cut.parts > 1 and tasks != each.number else each).of(sums),
                "totals": each.of(totals),
                "bias_sums": bias_bytes,
            }
        unpacked = {"weights": self.packed_format.nbytes} if self.packed_format else {}
        return book(always, unpacked=unpacked, strided=strided)

    def once_costs(self, pixels: int, columns: int, inputs: int) -> tuple[float, float, float]:
        return self.pixel_cost / pixels, self.column_cost / columns, self.input_cost / inputs

    def overhead(self, box: Box, pixels: int, columns: int, inputs: int) -> float:
        """The share that such a task adds to its work, beyond what the largest one would."""
        most_columns = self.outputs * (self.groups if self.joins_groups else 1)
        unavoidable = sum(self.once_costs(max(self.all_pixels, 1), most_columns, self.inputs))
        own, wanted = (max(1, count) for count in (math.prod(box), min(self.pixels, self.all_pixels)))
        for_boxes = self.box_cost * max(0, 1 / own - 1 / wanted)
        for_task = self.task_cost * (1 / (pixels * columns) - 1 / max(self.all_pixels * self.groups * self.outputs, 1))
        return sum(self.once_costs(pixels, columns, inputs)) - unavoidable + for_boxes + for_task

    def boxes(self, box: Box) -> int:
        return math.prod(map(ceil_div, (self.g.batch, *self.size), box))
