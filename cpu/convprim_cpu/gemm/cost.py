"""The cost model of `cpu:gemm` and `cpu:im2col`."""

import math

from convprim_conf.planning import Cpu
from convprim_conf.problem import Problem, ceil_div
from convprim_cpu.gemm.balance import Balance
from convprim_cpu.gemm.conf import Blocks
from convprim_cpu.isa import isa_constant
from convprim_cpu.rates import rates_of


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
    if threads <= rates_of(cpu).fitted_threads:  # whose repeated work and idling the rates allow for
        return serial_seconds(problem, cpu) / threads
    if blocks.x_channels:
        sizes, sides = (geometry.batch, *geometry.x_size, outputs), (*blocks.x_box, blocks.x_channels)
    else:
        sizes, sides = (geometry.y_pixels, outputs), (blocks.pixels, blocks.y_channels)
    *pixel_shares, channel_share = (side / max(size, 1) for size, side in zip(sizes, sides, strict=True))
    tasks, team = geometry.groups * math.prod(map(ceil_div, sizes, sides)), threads if inner else 1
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


def serial_seconds(problem: Problem, cpu: Cpu) -> float:
    geometry, rates = problem.geometry, rates_of(cpu)
    lanes = isa_constant(cpu, "kVectorBytes") / problem.wide.itemsize
    peak = rates.clock_hz * lanes * rates.vector_flops_per_cycle
    cells = geometry.y_pixels * geometry.groups * geometry.columns
    outputs: float = geometry.y_pixels * geometry.groups * geometry.y_channels
    if problem.channels_last:  # where a pixel takes a whole vector, however few its channels
        outputs += geometry.y_pixels * geometry.groups * max(0, lanes - problem.gemm_channels[1])
    if problem.kernel_pass == "backward_data" and not geometry.is_pointwise:  # which clears x's sums, and copies them
        outputs += geometry.x_pixels * geometry.groups * geometry.x_channels
    # BLAS packs both operands, and makes one more pass over the result.
    seconds = geometry.flops / (rates.gemm_peak_share * peak) + geometry.groups * rates.gemm_call_seconds
    seconds += (cells + outputs + geometry.weight_count) * rates.gemm_value_seconds
    if not geometry.is_pointwise:
        by_channel = problem.channels_last and geometry.x_channels >= 8
        runs = cells / (geometry.x_channels if by_channel else geometry.y_size[2])
        seconds += cells * rates.gemm_value_seconds + runs * rates.gemm_run_seconds
    elif not problem.channels_last:  # each further sample is a product of its own
        seconds += max(0, geometry.batch - 1) * geometry.weight_count * rates.gemm_value_seconds
    return seconds
