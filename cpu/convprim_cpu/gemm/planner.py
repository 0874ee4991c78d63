"""Plans `cpu:gemm` and `cpu:im2col`: blocked im2col and col2im around BLAS, or around the microkernel."""

import math
from dataclasses import replace

from convprim_conf.planning import Cpu, PackedFormat, require_within
from convprim_conf.problem import SRC, Geometry, Problem, ceil_div, even_block, round_up
from convprim_conf.runtime import WORKING_BYTES, Copies, Scratch, Size, book, sizes_in
from convprim_cpu.gemm.balance import Balance, balance
from convprim_cpu.gemm.conf import Blocks, ConvGemmConf, multiplies_planes
from convprim_cpu.gemm.cost import seconds_of, serial_seconds
from convprim_cpu.rates import rates_of
from convprim_cpu.tasks.bias_gradient import plan_bias_gradient
from convprim_cpu.tasks.cuts import WORST_BALANCE
from convprim_cpu.tasks.long_sums import CARRIED_PIXELS, totals_bytes
from convprim_cpu.tasks.thread_buffers import for_threads

BLOCK_ELEMENTS = 1 << 18  # in one buffer: enough for BLAS to reach its speed, and still close to the core
# A lean plan does without, and reads the operand in place.
A_BLOCK_BYTES = sizes_in("convprim_cpu/gemm/gemm.h")["kABlockBytes"]
MIN_PIXELS = 96  # below this, BLAS spends much of its time repacking the weights
MIN_CHANNELS = 32  # and below this, repacking the pixels
MIN_COLUMNS = 16  # of a thread in backward-weights, whose other choice is a whole copy of the sums


def plan(problem: Problem, cpu: Cpu, limit: int | None) -> ConvGemmConf:
    """Shrinks the blocks, then copies the weights by block, then sheds threads, until the scratch fits."""
    weight_bytes = problem.wide_weight_bytes
    bound = WORKING_BYTES + weight_bytes if limit is None else limit
    copy_weights = problem.pass_ != "backward_weights" and weight_bytes <= bound * 0.9
    threads = rates_of(cpu).useful_threads(cpu, serial_seconds(problem, cpu))
    elements = BLOCK_ELEMENTS
    while True:
        conf = _plan_with(problem, cpu, threads, elements, copy_weights, limit)
        if conf.scratch.nbytes <= bound:
            return conf
        if elements > 4096 or (elements > 1 and threads == 1 and not copy_weights):
            elements //= 4
        elif copy_weights:
            copy_weights, elements = False, BLOCK_ELEMENTS
        elif threads > 1:
            threads //= 2
        else:
            require_within(conf.scratch, limit)
            return conf


def least_seconds(problem: Problem, cpu: Cpu) -> float:
    return serial_seconds(problem, cpu) / cpu.threads


def _plan_with(
    problem: Problem, cpu: Cpu, threads: int, elements: int, copy_weights: bool, limit: int | None
) -> ConvGemmConf:
    geometry = problem.geometry
    # Channels first, a sample is a matrix as it stands, but two samples together are not.
    joins_samples = problem.channels_last or not (geometry.is_pointwise or multiplies_planes(problem))
    grid = None
    inner = False
    if problem.pass_ == "backward_weights":
        grid, column_threads = _weights_grid(geometry, cpu, threads)
        threads = grid.threads * column_threads
        blocks = _weights_blocks(geometry, grid.reducers, column_threads, elements)
    elif problem.kernel_pass == "backward_data" and not geometry.is_pointwise:
        blocks = _col2im_blocks(geometry, cpu, threads, elements)
    else:
        is_copied = not joins_samples and not geometry.is_pointwise  # and so should stay in L2
        own_elements = ceil_div(elements, 4 if is_copied else 1)
        blocks, inner = _forward_blocks(_as_forward(problem), threads, own_elements, joins_samples)

    gathered = problem.y if problem.kernel_pass == "backward_data" else problem.x
    # A conjugate must be copied to be taken.
    in_place = geometry.is_pointwise and gathered.dtype == problem.wide and not problem.slots[SRC].conjugated
    bias_parts, bias_bytes = plan_bias_gradient(problem, threads)
    # Neighbouring groups share cache lines when channels come last; otherwise keep one group's weights warm.
    pixels_first = problem.channels_last and problem.wide_weight_bytes < cpu.l2_bytes
    is_distant = problem.image_bytes > 2 * rates_of(cpu).near_image_l2s * cpu.l2_bytes
    reads_planes = multiplies_planes(problem) and grid is None
    each = for_threads(problem, threads, limit)
    regions = {"a_block": each.of(A_BLOCK_BYTES * (elements == BLOCK_ELEMENTS)), "bias_sums": bias_bytes}
    return ConvGemmConf(
        seconds=seconds_of(problem, cpu, threads, blocks, grid, inner),
        scratch=_book(problem, blocks, Copies(1) if inner else each, in_place, copy_weights, grid, regions),
        packed_format=None
        if problem.pass_ == "backward_weights"
        else PackedFormat(f"cpu:OXI{problem.weights_adjustment}", problem.wide_weight_bytes, holds_zero_point=True),
        isa=cpu.isa,
        threads=threads,
        threading="inner" if inner else "outer",
        loop_order="pixels_first" if pixels_first else "groups_first",
        blocks=blocks,
        blocks_span_samples=joins_samples,
        looks_ahead=reads_planes and is_distant,
        im2col_size=0 if in_place else blocks.pixels * blocks.columns,
        balance=grid,
        bias_parts=bias_parts,
    )


def _as_forward(problem: Problem) -> Geometry:
    """The backward-data of a plain 1x1 is a forward pass with the weights transposed."""
    geometry = problem.geometry
    if problem.kernel_pass == "forward":
        return geometry
    return replace(geometry, x_channels=geometry.y_channels, y_channels=geometry.x_channels)


def _sides(geometry: Geometry, elements: int) -> tuple[int, int]:
    """Block sizes for y's channels and the columns, such that a block of weights holds a few buffers' worth."""
    side = 2 * math.isqrt(elements) if elements > 1 else 1
    return even_block(geometry.y_channels, side), even_block(geometry.columns, side)


def _forward_blocks(geometry: Geometry, threads: int, elements: int, joins_samples: bool) -> tuple[Blocks, bool]:
    y_channels, columns = _sides(geometry, elements)
    segment = max(1, geometry.y_pixels if joins_samples else math.prod(geometry.y_size))
    pixels = even_block(segment, elements // max(columns, y_channels))
    others = geometry.groups * ceil_div(geometry.y_channels, y_channels) * max(1, geometry.y_pixels // segment)
    # More, smaller blocks even out the threads, for as long as each is still a good GEMM.
    wanted = round_up(ceil_div(segment, pixels), threads // math.gcd(threads, others))
    if segment // wanted >= MIN_PIXELS or y_channels < MIN_CHANNELS * min(threads, 2):
        return Blocks(ceil_div(segment, wanted), y_channels, columns), False
    if y_channels >= MIN_CHANNELS * threads:
        return Blocks(pixels, y_channels, columns), others * ceil_div(segment, pixels) < 2 * threads
    # Neither the pixels nor the channels are enough for the threads, so both are cut.
    cuts = min(y_channels // MIN_CHANNELS, ceil_div(MIN_PIXELS * wanted, segment))
    pixels = min(pixels, ceil_div(segment, max(1, wanted // cuts)))
    return Blocks(pixels, ceil_div(y_channels, cuts), columns), False


def _weights_grid(geometry: Geometry, cpu: Cpu, threads: int) -> tuple[Balance, int]:
    """The grid, and how many blocks of columns run on it side by side.

    Each share of the pixels has its own sums of the weights, so where pixels are few, the threads divide the columns.
    """
    reducers = max(rates_of(cpu).fitted_threads, geometry.y_pixels // MIN_PIXELS)
    most = max(1, geometry.columns // MIN_COLUMNS)
    wanted = min(ceil_div(threads, geometry.groups * reducers), most)
    grid = balance(threads // wanted, geometry.groups, geometry.batch, math.prod(geometry.y_size))
    return grid, 1 if wanted == 1 else min(threads // grid.threads, most)


def _weights_blocks(geometry: Geometry, reducers: int, column_threads: int, elements: int) -> Blocks:
    y_channels, columns = _sides(geometry, elements)
    # The accumulators hold one block of columns for every channel of y.
    columns = even_block(geometry.columns, min(columns, 4 * elements // (geometry.groups * geometry.y_channels)))
    columns = ceil_div(geometry.columns, round_up(ceil_div(geometry.columns, columns), column_threads))
    # Threads that divide the columns each copy the same pixels of y.
    pixels = min(CARRIED_PIXELS if column_threads == 1 else MIN_PIXELS, elements // max(columns, y_channels))
    return Blocks(_pixel_block(geometry, reducers, pixels), y_channels, columns)


def _pixel_block(geometry: Geometry, shares: int, most: int) -> int:
    """A buffer needs no more than a thread's share of y's pixels, and as much again for a halo or an uneven cut."""
    return even_block(geometry.y_pixels, min(most, 2 * ceil_div(geometry.y_pixels, shares)))


def _col2im_blocks(geometry: Geometry, cpu: Cpu, threads: int, elements: int) -> Blocks:
    y_channels, widest = _sides(geometry, elements)
    x_channels = even_block(geometry.x_channels, widest)
    others = geometry.groups * ceil_div(geometry.x_channels, x_channels)
    cuts, has_many_threads = ceil_div(threads, others), threads > rates_of(cpu).fitted_threads
    while has_many_threads and round_up(cuts * others, threads) > WORST_BALANCE * cuts * others:
        cuts += 1
    if geometry.y_pixels < cuts * MIN_PIXELS and x_channels >= MIN_CHANNELS * min(cuts, 2):
        channel_cuts = min(cuts, x_channels // MIN_CHANNELS)
        x_channels, cuts = even_block(x_channels, x_channels // channel_cuts), cuts // channel_cuts

    sizes, room = (geometry.batch, *geometry.x_size), max(1, ceil_div(geometry.x_pixels, cuts))
    # One box too many would take a second round, in which the other threads idle.
    while has_many_threads and math.prod(map(ceil_div, sizes, _box(sizes, room))) > cuts:
        room += ceil_div(room, 8)
    box = _box(sizes, min(room, elements // x_channels))
    taps = 1  # that one GEMM may cover without computing pixels for another box
    for axis in (2, 1, 0):
        # A box far longer than the filter may as well waste its halo.
        if box[1 + axis] < min(geometry.x_size[axis], 8 * geometry.reach[axis]):
            break
        taps *= geometry.taps[axis]

    if x_channels < geometry.x_channels:
        taps = 1
    columns = even_block(taps, widest // x_channels) * x_channels
    pixels = _pixel_block(geometry, cuts, elements // max(columns, y_channels))
    return Blocks(pixels, y_channels, columns, x_box=box, x_channels=x_channels)


def _box(sizes: tuple[int, ...], pixels: int) -> tuple[int, ...]:
    """Takes whole axes from the innermost outwards, and a part of the first that does not fit."""
    return tuple(even_block(size, pixels // max(1, math.prod(sizes[axis + 1 :]))) for axis, size in enumerate(sizes))


def _book(
    problem: Problem,
    blocks: Blocks,
    each: Copies,
    in_place: bool,
    copy_weights: bool,
    grid: Balance | None,
    others: dict[str, Size],
) -> Scratch:
    geometry = problem.geometry
    itemsize = problem.wide.itemsize

    def each_thread(elements: int) -> Size:
        return each.of(elements * itemsize)

    always = {"y_block": each_thread(blocks.pixels * blocks.y_channels)}
    unpacked: dict[str, Size] = {}
    strided: dict[str, Size] = {}
    (strided if in_place else always)["columns"] = each_thread(blocks.pixels * blocks.columns)
    if grid is not None:
        sums = ceil_div(geometry.groups, grid.group_threads) * geometry.y_channels * blocks.columns
        always["accumulator"] = each_thread(sums)
        if blocks.pixels > 1:  # which only the tightest limit prevents
            always["totals"] = each.of(totals_bytes(problem, geometry.y_pixels // grid.reducers, sums * itemsize))
    else:
        always["accumulator"] = each_thread(math.prod(blocks.x_box) * blocks.x_channels)
        if copy_weights:
            unpacked["weights"] = problem.wide_weight_bytes
        else:
            unpacked["weights_block"] = each_thread(blocks.y_channels * blocks.columns)
    return book(always | others, unpacked=unpacked, strided=strided)
