"""Plans `cpu:depthwise` by choosing among its kernels."""

import math
from dataclasses import replace

from convprim_conf.planning import Cpu, require
from convprim_conf.problem import BFLOAT16, BYTES, FLOATS, Problem, ceil_div, round_up
from convprim_conf.runtime import sizes_in
from convprim_cpu.depthwise import across
from convprim_cpu.depthwise.access import depthwise_pixel_bytes, has_narrow_tiles, is_in_place, lines_reached
from convprim_cpu.depthwise.bytes import WovenBytes, takes_woven_bytes
from convprim_cpu.depthwise.flat import FlatPlanes, has_flat_planes, may_meet_zeros
from convprim_cpu.isa import L1_WAY_BYTES, L1_WAYS, LINE_BYTES, isa_constant
from convprim_cpu.macro.image import DirectImage
from convprim_cpu.macro.panels import SLICE_BYTES, PanelMethod
from convprim_cpu.macro.weights import DirectWeights
from convprim_cpu.micro.tiles import SHORT_RUN
from convprim_cpu.rates import rates_of
from convprim_cpu.tasks.cuts import Cut
from convprim_cpu.tasks.method import Buffers, ConvBoxedConf, Method

MAX_INPUTS = 8  # of a group
FEW_TAPS = 9  # that wait on memory, and don't repay a copy
FEW_CHANNELS_TAPS = 24  # the same where a pixel has under two cache lines
MAX_SLIDING_DILATION = 4
WALK_PIXELS = 56
ROOMY_TILE_VECTORS = sizes_in("convprim_cpu/depthwise/walk.h")["kRoomyTileVectors"]


def method(problem: Problem, cpu: Cpu) -> Method:
    require(problem.gemm_channels[0] <= MAX_INPUTS, f"sums up to {MAX_INPUTS} channels of a group")
    by_lanes = _with_channels_in_lanes(problem, cpu)
    if not has_flat_planes(problem):
        return by_lanes
    flat, rates = FlatPlanes(problem, cpu), by_lanes.rates
    # A transposing copy reads a little of many large planes at once, which the processor can't foresee.
    plane_bytes = math.prod(problem.geometry.x_size) * by_lanes.itemsize
    is_far = plane_bytes > rates.near_plane_bytes and problem.image_bytes > 2 * cpu.l2_bytes
    is_far &= not isinstance(by_lanes, SlidingImage)  # whose boxes are larger
    waiting = is_far * (rates.far_planes_slowdown - 1) * (by_lanes.image_copy_cycles() + by_lanes.out_copy_cycles())
    return flat if flat.cycles < by_lanes.cycles + waiting else by_lanes


def _with_channels_in_lanes(problem: Problem, cpu: Cpu) -> Method:
    g = problem.geometry
    if takes_woven_bytes(problem, cpu):
        return WovenBytes(problem, cpu)
    takes_walks = _takes_walks(problem, cpu)
    if runs := across.method(problem, cpu, takes_walks):
        return runs
    if takes_walks:
        return (WalkWeights if problem.pass_ == "backward_weights" else WalkImage)(problem, cpu)
    if problem.pass_ == "backward_weights":
        return DirectWeights(problem, cpu, "lanewise")
    is_compact = g.stride[2] == 1 and not problem.has_phases and max(g.dilation) <= MAX_SLIDING_DILATION
    if is_compact and problem.src.dtype not in BYTES and may_meet_zeros(problem) and _repays_a_copy(problem, cpu):
        return SlidingImage(problem, cpu)
    return DirectImage(problem, cpu, "lanewise")


def _repays_a_copy(problem: Problem, cpu: Cpu) -> bool:
    """Whether sliding runs over a padded patch beat the microkernel."""
    g, inputs = problem.geometry, problem.gemm_channels[0]
    is_plain = is_in_place(problem) and g.is_depthwise
    if is_plain and problem.rank == 2 and max(g.taps) == g.tap_count <= rates_of(cpu).thin_filter_taps:
        return False
    if is_plain and (max(g.dilation) > 1 or g.taps[2] == 1) and g.share_inside < 0.5:  # which the microkernel skips
        return False
    if not (has_narrow_tiles(cpu) and is_plain):
        return g.tap_count * inputs > FEW_TAPS
    pixel_bytes = depthwise_pixel_bytes(problem)
    if pixel_bytes % (L1_WAY_BYTES // 2) == 0 and g.x_size[2] > L1_WAYS // 2:  # a tile's pixels evict one another
        return g.tap_count >= FEW_TAPS
    return g.tap_count > (FEW_CHANNELS_TAPS if pixel_bytes < 2 * LINE_BYTES and problem.rank == 2 else FEW_TAPS)


def _takes_walks(problem: Problem, cpu: Cpu) -> bool:
    """Whether the kernels of walk.h take this layer, and are the quickest with channels in the lanes."""
    g = problem.geometry
    is_plain = problem.rank == 2 and g.taps[1] == g.taps[2] and g.dilation == (1, 1, 1) and problem.src.dtype in FLOATS
    if not (is_plain and g.is_depthwise and may_meet_zeros(problem)):
        return False
    if g.taps[2] == 3:
        return (g.stride[1:] == (2, 2) if problem.has_phases else g.stride[2] <= 2) and not _crowds_l1(problem, cpu)
    fills_lanes = problem.channels_last and depthwise_pixel_bytes(problem) >= isa_constant(cpu, "kVectorBytes")
    sides = (5, 7) if isa_constant(cpu, "kTileVectors") >= ROOMY_TILE_VECTORS else (5,)
    return g.taps[2] in sides and fills_lanes and max(g.stride) == 1 and problem.pass_ != "backward_weights"


def _crowds_l1(problem: Problem, cpu: Cpu) -> bool:
    """Whether one vector's walk along a row, read in place, would meet only a few of L1's sets."""
    g, is_narrow = problem.geometry, has_narrow_tiles(cpu)
    pixel_bytes = depthwise_pixel_bytes(problem)
    step_bytes = pixel_bytes * (1 if problem.has_phases else g.stride[2])
    crowds = g.x_size[2] > L1_WAYS and lines_reached(step_bytes) <= 2 * min(g.x_size[2], 2 * L1_WAYS)
    if problem.pass_ == "backward_weights":  # whose other kernel must copy
        crowds &= (is_narrow or g.stride[2] == 1) and pixel_bytes % (L1_WAY_BYTES // (1 + is_narrow)) == 0
    else:
        crowds |= is_narrow and step_bytes % L1_WAY_BYTES == 0 and g.x_size[2] > L1_WAYS // 2
    return crowds and is_in_place(problem)


class Walking(PanelMethod):
    kernel = "depthwise"
    takes_strips = False

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        g = problem.geometry
        is_plain = problem.channels_last and g.padding_mode == "zeros" and g.groups % 2 == 0
        # Pixels that are a large power of two apart crowd L1, and had better be copied.
        crowds = lines_reached(g.groups * BFLOAT16.itemsize) <= L1_WAYS * (
            2 if problem.pass_ == "backward_weights" else 4
        )
        self.bfloat16_in_place = is_plain and not crowds and problem.x.dtype == problem.y.dtype == BFLOAT16
        super().__init__(problem, cpu, "lanewise")
        # Short rows make one walk, up to half of the lines that they reach.
        pixels = min(WALK_PIXELS, lines_reached(self.outputs * self.itemsize) // 2)
        self.walk_rows = max(1, pixels // max(self.g.x_size[2] * self.phases[1], 1))

    def plan(self, limit: int | None) -> ConvBoxedConf:
        is_distant = self.g.taps[2] > 3 or self.problem.image_bytes > self.rates.walk_near_bytes
        return replace(super().plan(limit), looks_ahead=is_distant)


class WalkImage(Walking, DirectImage):
    pass


class WalkWeights(Walking, DirectWeights):
    pass


class SlidingImage(PanelMethod):
    """See sliding.cpp."""

    kernel = "sliding"
    takes_strips = False
    unit = (1, 2, SHORT_RUN)

    def __init__(self, problem: Problem, cpu: Cpu) -> None:
        super().__init__(problem, cpu, "lanewise")
        g, rates = self.g, self.rates
        self.slab_width = min(LINE_BYTES // self.itemsize, self.width)
        self.packed_format = self.panels_format(self.inputs)
        # One slab of the patch stays in L1, and all of them in L2.
        self.columns = max(self.width, SLICE_BYTES // self.itemsize)
        self.pixels = max(rates.l1_bytes // (LINE_BYTES * self.inputs), 16 * (8 + g.reach[1]))
        (once, each_row), (product, result) = rates.sliding_task_pixels, rates.sliding_cycles
        self.pixel_cost = once + each_row * (self.size[1] > 1) * g.reach[1] / g.tap_count
        self.column_cost = rates.thin_task_columns / g.tap_count
        vectors = self.all_pixels * ceil_div(self.outputs, self.lanes)
        self.cycles = vectors * (g.tap_count * self.inputs * product + result)
        self.cycles += self.replication_cycles() + self.memory_cycles() + self.staging_cycles()
        self.cycles += rates.halo_slowdown * self.image_copy_cycles() * (1 + self.replicates)

    def buffers(self, cut: Cut) -> Buffers:
        patch_pixels, spare = self.patch_pixels(cut.box), SHORT_RUN * self.slab_width
        inputs = self.replicated_inputs(cut.outputs) if self.replicates else cut.outputs
        # Slabs keep together the inputs that one vector replicates, where no group straddles two.
        is_aligned = self.inputs == self.problem.gemm_channels[1] and self.lanes % self.inputs == 0
        pitch, staged_pitch = self.slab_width if is_aligned else inputs, round_up(cut.outputs, self.lanes)
        values = {
            "patch": self.slab_values(patch_pixels, inputs, pitch) + spare,
            "replicas": self.replicates * (self.inputs * self.slab_values(patch_pixels, 1, self.slab_width) + spare),
            "staged": math.prod(cut.box) * staged_pitch,
        }
        return Buffers(values, {"patch_pitch": pitch, "staged_pitch": staged_pitch})
