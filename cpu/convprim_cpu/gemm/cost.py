"""The cost model of `cpu:gemm` and `cpu:im2col`."""

import math

from convprim_conf.planning import Cpu
from convprim_conf.problem import Geometry, Problem, ceil_div, round_up
from convprim_conf.runtime import sizes_in
from convprim_cpu.gemm.balance import Balance
from convprim_cpu.gemm.conf import Blocks, multiplies_planes
from convprim_cpu.isa import isa_constant
from convprim_cpu.micro.tiles import TILE_ROWS
from convprim_cpu.rates import rates_of

LEAST_DOT_DEPTH, SHORT_SIDE = (sizes_in("convprim_cpu/gemm/gemm.h")[name] for name in ("kLeastDotDepth", "kShortSide"))


def seconds_of(problem: Problem, cpu: Cpu, threads: int, blocks: Blocks, grid: Balance | None, inner: bool) -> float:
    """The busiest thread's."""
    geometry, outputs = problem.geometry, problem.gemm_channels[1]
    if grid is not None:
        pixels = grid.largest_share(1, geometry.batch, math.prod(geometry.y_size))
        share = blocks.columns / geometry.columns
        own = task_seconds(problem, cpu, pixels / max(geometry.y_pixels, 1), share)
        adding_up = task_seconds(problem, cpu, 0, share) * (grid.reducers > 1)
        rounds = ceil_div(geometry.columns, threads // grid.threads * blocks.columns)
        return rounds * ceil_div(geometry.groups, grid.group_threads) * (own + adding_up)
    if blocks.x_channels:
        sizes, sides = (geometry.batch, *geometry.x_size, outputs), (*blocks.x_box, blocks.x_channels)
    else:
        sizes, sides = (geometry.y_pixels, outputs), (blocks.pixels, blocks.y_channels)
    *pixel_shares, channel_share = (side / max(size, 1) for size, side in zip(sizes, sides, strict=True))
    tasks, team = geometry.groups * math.prod(map(ceil_div, sizes, sides)), threads if inner else 1
    if threads <= rates_of(cpu).fitted_threads:
        # The rates allow for repeated work. Only those of planes don't allow for idling too.
        idling = round_up(tasks * team, threads) / (tasks * team) if tasks and multiplies_planes(problem) else 1
        return serial_seconds(problem, cpu) / threads * idling
    return ceil_div(tasks * team, threads) * task_seconds(problem, cpu, math.prod(pixel_shares), channel_share / team)


def task_seconds(problem: Problem, cpu: Cpu, pixel_share: float, channel_share: float) -> float:
    """For these shares of one group's pixels, and of its outputs or, in backward-weights, its columns.

    A task copies its weights however few its pixels are, and its pixels however few its channels are.
    """
    geometry, value_seconds = problem.geometry, rates_of(cpu).gemm_value_seconds
    weights = geometry.weight_count * value_seconds
    values = (
        geometry.y_pixels
        * geometry.groups
        * (geometry.columns if problem.kernel_pass == "forward" else geometry.y_channels)
    )
    products = serial_seconds(problem, cpu) - weights - values * value_seconds
    seconds = (products * channel_share + values * value_seconds) * pixel_share + weights * channel_share
    return seconds / geometry.groups


def _planes_seconds(problem: Problem, cpu: Cpu) -> float:
    geometry, rates, (inputs, outputs) = problem.geometry, rates_of(cpu), problem.gemm_channels
    (product, tile, byte), plane = rates.planes_cycles, math.prod(geometry.y_size)
    # Backward-weights sums over the pixels, and so transposes x, unless it goes by dots.
    for_weights = problem.pass_ == "backward_weights"
    depth, width = (plane, inputs) if for_weights else (inputs * geometry.tap_count, plane)
    lanes = isa_constant(cpu, "kVectorBytes") // problem.wide.itemsize
    vectors = ceil_div(width, lanes)
    tiles = ceil_div(vectors, isa_constant(cpu, "kTileVectors")) * ceil_div(outputs, TILE_ROWS)
    each = vectors * depth * outputs * product + tiles * tile
    each += for_weights * plane * inputs * rates.transpose_value_cycles
    if for_weights and plane >= LEAST_DOT_DEPTH and min(inputs, outputs) <= max(lanes // 2, SHORT_SIDE):
        # A load of the wide side costs about as much as one more product.
        each = plane / lanes * max(inputs, outputs) * (min(inputs, outputs) + 1) * product
        each += inputs * outputs * rates.dot_output_cycles + (plane % lanes > 0) * tiles * tile
    matrices = geometry.batch * geometry.groups
    cycles = matrices * each + (problem.image_bytes + problem.wide_weight_bytes) * byte
    images = (problem.x, problem.y) if geometry.is_pointwise else (problem.y,)  # or else im2col widens x
    cycles += sum(math.prod(one.shape) for one in images if one.dtype != problem.wide) * rates.planes_narrow_cycles
    cycles += for_weights * geometry.weight_count * rates.weight_cycles[0]
    return cycles / rates.clock_hz + matrices * rates.gemm_call_seconds


def _cells(geometry: Geometry) -> int:
    """Of the im2col matrices of all groups."""
    return geometry.y_pixels * geometry.groups * geometry.columns


def _im2col_seconds(problem: Problem, cpu: Cpu) -> float:
    geometry, rates = problem.geometry, rates_of(cpu)
    cells = (not geometry.is_pointwise) * _cells(geometry)
    by_channel = problem.channels_last and geometry.x_channels >= 8
    runs = cells / (geometry.x_channels if by_channel else geometry.y_size[2])
    return cells * rates.gemm_value_seconds + runs * rates.gemm_run_seconds


def serial_seconds(problem: Problem, cpu: Cpu) -> float:
    if multiplies_planes(problem):
        return _planes_seconds(problem, cpu) + _im2col_seconds(problem, cpu)
    geometry, rates = problem.geometry, rates_of(cpu)
    lanes = isa_constant(cpu, "kVectorBytes") / problem.wide.itemsize
    peak = rates.clock_hz * lanes * rates.vector_flops_per_cycle
    outputs: float = geometry.y_pixels * geometry.groups * geometry.y_channels
    if problem.channels_last:  # where a pixel takes a whole vector, however few its channels
        outputs += geometry.y_pixels * geometry.groups * max(0, lanes - problem.gemm_channels[1])
    if problem.kernel_pass == "backward_data" and not geometry.is_pointwise:  # which clears x's sums, and copies them
        outputs += geometry.x_pixels * geometry.groups * geometry.x_channels
    # BLAS packs both operands, and makes one more pass over the result.
    seconds = geometry.flops / (rates.gemm_peak_share * peak) + geometry.groups * rates.gemm_call_seconds
    seconds += (_cells(geometry) + outputs + geometry.weight_count) * rates.gemm_value_seconds
    if geometry.is_pointwise and not problem.channels_last:  # each further sample is a product of its own
        seconds += max(0, geometry.batch - 1) * geometry.weight_count * rates.gemm_value_seconds
    return seconds + _im2col_seconds(problem, cpu)
