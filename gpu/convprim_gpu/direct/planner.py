"""Plans `cuda:direct`, for depthwise layers, filters and few channels: a thread's pixels and channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from convprim_conf.planning import Gpu, require
from convprim_conf.problem import FLOATS, Problem, ceil_div
from convprim_conf.runtime import book, sizes_in, working_room
from convprim_gpu.common.conf import CudaConf
from convprim_gpu.common.limits import MAX_UNROLLED_PRODUCTS, SECTOR_BYTES, has_narrow_coordinates
from convprim_gpu.common.waves import splits_to_fill
from convprim_gpu.common.weights import by_taps
from convprim_gpu.rates import rates_of
from convprim_gpu.reductions.bias_gradient import plan_bias_gradient

THREADS = sizes_in("convprim_gpu/direct/params.h")["kDirectThreads"]
FEW_CHANNELS = 32
MAX_WEIGHTS = 2**28
MAX_THREADS = 2**37
MAX_REGISTERS = 136  # for values; addresses need the rest
RUNS = (2, 4, 7, 8, 14, 16, 28)
VECTORS = (1, 2, 4)
WEIGHTS_THREADS = (256, 512, 1024)  # that backward-weights may start, for each multiprocessor


class Block(NamedTuple):
    """What one thread computes."""

    run: int
    in_vector: int
    out_vector: int
    lanewise: bool


class Grid(NamedTuple):
    threads: int
    parts: int  # of the sums of backward-weights


@dataclass(frozen=True)
class ConvCudaDirectConf(CudaConf):
    block: Block
    run_axis: int
    runs: tuple[int, ...]
    run_shift: int
    near_blocks: int  # blocks of channels that neighbouring lanes take
    all_threads: int
    parts: int | None


class _Walk:
    """A pass as the kernels see it: runs along one axis of the output, or of y for backward-weights."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.g = problem, problem.geometry
        g = self.g
        self.backward, self.for_weights = problem.kernel_pass == "backward_data", problem.pass_ == "backward_weights"
        self.inputs, self.outputs = problem.gemm_channels
        self.size = problem.image_sizes[1]
        # Runs go down the columns, which leaves the rows to a warp's lanes.
        self.axis = 1 if self.size[1] > 1 else 2
        self.taps, self.stride = g.taps[self.axis], g.stride[self.axis]
        self.reach = g.reach[self.axis]
        self.shift = g.pad[self.axis] % self.stride if self.backward else 0

    def blocks(self) -> Iterator[Block]:
        lanewise = self.inputs == self.outputs == 1
        vectors = VECTORS if self.problem.channels_last else (1,)
        if lanewise:
            # A short filter waits on memory, and gains more from many light warps than from wide loads.
            widest = 2 if self.taps <= 5 and not self.for_weights else 4
            pairs = [(size, size) for size in vectors if self.g.groups % size == 0 and size <= widest]
        else:
            pairs = [(i, o) for i in vectors if self.inputs % i == 0 for o in VECTORS if self.outputs % o == 0]
        # The longest run leaves no registers for vectors, which the weights of a depthwise layer need more.
        runs = RUNS if self.for_weights or self.g.groups == 1 else RUNS[:-1]
        for run in {run * (self.stride if self.backward and run % self.stride else 1) for run in runs}:
            for block in (Block(run, *pair, lanewise) for pair in pairs):
                products = run * self.taps * self.pairs(block)
                if self.registers(block) <= MAX_REGISTERS and products <= MAX_UNROLLED_PRODUCTS:
                    yield block

    def pairs(self, block: Block) -> int:
        return block.out_vector * (1 if block.lanewise else block.in_vector)

    def window(self, block: Block) -> int:
        if self.backward:
            return self.reach // self.stride + block.run // self.stride
        return (block.run - 1) * self.stride + self.reach + 1

    def registers(self, block: Block) -> int:
        held = self.window(block) * block.in_vector + block.run * block.out_vector
        return (held + self.for_weights * self.taps * self.pairs(block)) * self.problem.wide.itemsize // 4

    def runs(self, block: Block) -> tuple[int, ...]:
        return tuple(ceil_div(n + self.shift, block.run) if i == self.axis else n for i, n in enumerate(self.size))

    def out_blocks(self, block: Block) -> int:
        return self.g.groups * self.outputs // block.out_vector

    def lines(self, block: Block) -> int:
        """How many lines of taps and input blocks a run meets."""
        return self.g.tap_count // self.taps * (1 if block.lanewise else self.inputs // block.in_vector)

    def near_blocks(self, block: Block) -> int:
        """Enough to fill cache lines, and few enough that a thread block spans several pixels."""
        if not self.problem.channels_last:
            return 1
        out_blocks = self.out_blocks(block)
        near = max(count for count in range(1, 64 // block.out_vector + 1) if out_blocks % count == 0)
        return near if near * block.out_vector >= 16 else out_blocks

    def grids(self, block: Block, gpu: Gpu, room: int) -> set[Grid]:
        runs, out_blocks = self.g.batch * math.prod(self.runs(block)), self.out_blocks(block)
        if not self.for_weights:
            return {Grid(runs * out_blocks, 0)}
        lanes = 32 if self.near_blocks(block) == 1 else 1
        part_threads = out_blocks * self.lines(block) * lanes
        most = min(runs // lanes, room // self.problem.wide_weight_bytes)
        parts = (splits_to_fill(threads, part_threads, most, gpu, overfills=True) for threads in WEIGHTS_THREADS)
        return {Grid(count * part_threads, count) for count in parts}

    def seconds(self, block: Block, grid: Grid, gpu: Gpu) -> float:
        rates = rates_of(gpu)
        run_count = self.g.batch * math.prod(self.runs(block)) * self.out_blocks(block)
        stalling = math.hypot(1, rates.direct_busy_threads * gpu.multiprocessors / max(grid.threads, 1))
        cycles = max(self.issuing_cycles(block, gpu) * stalling, self.storing_cycles(block, gpu))
        # A thread waits for the loads of one line after another.
        waiting = run_count * self.lines(block) / max(grid.threads, 1) * rates.direct_line_cycles
        computing = math.hypot(run_count * cycles / gpu.multiprocessors, waiting) / gpu.clock_hz
        partial_bytes = grid.parts * self.problem.wide_weight_bytes
        reducing = rates.direct_partial_sum_passes * partial_bytes / gpu.bytes_per_second
        return _seconds(self.problem, gpu, computing) + reducing + grid.parts * rates.direct_part_seconds

    def issuing_cycles(self, block: Block, gpu: Gpu) -> float:
        """Of one run, on a busy multiprocessor."""
        issue_rate = rates_of(gpu).direct_instructions_per_cycle
        widening = self.problem.src.dtype.itemsize == 2
        products = block.run * self.taps * self.pairs(block) * rates_of(gpu).product_slots(self.problem)
        # With few blocks of outputs, the lanes take separate pixels, and a load takes a cycle for each cache line.
        pixel_bytes = self.g.groups * self.inputs * self.problem.src.dtype.itemsize if self.problem.channels_last else 4
        cache_lines = min(32, pixel_bytes // 4) // (1 if self.out_blocks(block) <= 2 else self.out_blocks(block))
        loading = self.window(block) * max(5 + widening * block.in_vector, cache_lines * issue_rate // 32)
        lines: float = self.lines(block)
        if self.for_weights:
            instructions = lines * (products + loading + block.run * (5 + widening * block.out_vector) + 90)
        else:
            loading += self.taps * self.pairs(block) // block.out_vector * (4 + widening * block.out_vector)
            if self.backward:
                products, lines = products // self.stride, lines * self.stride / math.prod(self.g.stride)
            instructions = lines * (products + loading + 25) + 120 + block.run * (8 + 2 * block.out_vector)
        # Threads that hold more leave fewer warps to hide each load.
        free, doubling = rates_of(gpu).direct_free_registers
        crowding = 1 + max(0, self.registers(block) - free) / doubling
        return instructions * crowding / issue_rate

    def storing_cycles(self, block: Block, gpu: Gpu) -> float:
        """Of one run. Where runs follow the memory, neighbouring lanes store a run apart."""
        if self.for_weights or self.axis == 1 or (self.problem.channels_last and self.g.groups * self.outputs > 1):
            return 0
        sectors = min(1, block.run * self.problem.src.dtype.itemsize / SECTOR_BYTES)
        return block.run * block.out_vector * sectors * rates_of(gpu).scattered_store_cycles


def plan(problem: Problem, gpu: Gpu, limit: int | None) -> ConvCudaDirectConf:
    g, walk = problem.geometry, _Walk(problem)
    require(problem.src.dtype in FLOATS, f"takes real floats, not {problem.src.dtype}")
    if g.padding_mode != "zeros":
        require(not walk.backward, "pads only with zeros in backward-data")
        kept = g.kept_size[-problem.rank :]
        is_nearby = all(max(pads) < size for pads, size in zip(problem.padding, kept, strict=True))
        require(is_nearby, "repeats pixels only where the padding is shorter than the image")
    require(min(problem.gemm_channels) <= FEW_CHANNELS, f"is for groups with up to {FEW_CHANNELS} channels on a side")
    require(has_narrow_coordinates(g) and g.weight_count <= MAX_WEIGHTS, "indexes with 32 bits")
    bias_parts, bias_bytes = plan_bias_gradient(problem, gpu, working_room(limit))
    room = working_room(limit) - bias_bytes
    ways = [(block, grid) for block in walk.blocks() for grid in walk.grids(block, gpu, room)]
    require(bool(ways) and max(g.stride) <= 16, "the filter's window, or its stride, is too long for the registers")
    seconds, block, grid = gpu.pick([(walk.seconds(*way, gpu), *way) for way in ways])
    require(grid.threads <= MAX_THREADS, "needs more thread blocks than CUDA can launch")

    packed_format, packed_strides = by_taps(problem, "XOGI" if walk.backward else "XIO")
    if walk.for_weights:
        scratch = book({"partials": grid.parts * problem.wide_weight_bytes, "bias_sums": bias_bytes})
    else:
        scratch = book({}, unpacked={"weights": packed_format.nbytes})
    return ConvCudaDirectConf(
        seconds=seconds,
        scratch=scratch,
        packed_format=None if walk.for_weights else packed_format,
        block=block,
        run_axis=walk.axis,
        runs=walk.runs(block),
        run_shift=walk.shift,
        near_blocks=walk.near_blocks(block),
        blocks=ceil_div(grid.threads, THREADS),
        threads=THREADS,
        all_threads=grid.threads,
        parts=grid.parts or None,
        packed_strides=packed_strides,
        bias_parts=bias_parts,
    )


def least_seconds(problem: Problem, gpu: Gpu) -> float:
    """No plan beats this, which is much quicker to find."""
    issue_rate = rates_of(gpu).direct_instructions_per_cycle
    multiplying = problem.least_flops / 2 / (issue_rate * gpu.multiprocessors * gpu.clock_hz)
    return _seconds(problem, gpu, multiplying * (0.5 if problem.has_phases else 1))


def _seconds(problem: Problem, gpu: Gpu, computing: float) -> float:
    g, rates, for_weights = problem.geometry, rates_of(gpu), problem.pass_ == "backward_weights"
    lanewise = rates.direct_one_filter_slowdown if g.groups == 1 else 1
    by_channels = rates.direct_channels_slowdown if g.x_channels * g.y_channels > 1 else lanewise
    computing *= rates.direct_slowdowns[problem.kernel_pass] * by_channels
    computing *= 1 if g.padding_mode == "zeros" else rates.direct_padding_mode_slowdown
    computing = max(computing, problem.least_flops / 2 / (rates.lanes(problem) * gpu.multiprocessors * gpu.clock_hz))
    moving = problem.image_bytes / gpu.bytes_per_second * rates.direct_memory_slowdown
    # It needs a second launch, to pack the weights or to reduce, and leased scratch for either.
    return rates.direct_start_launches[for_weights] * rates.launch_seconds + math.hypot(computing, moving)
