"""Splitting work so that it fills whole waves, of one block for each multiprocessor, and what a split sum costs."""

from convprim_conf.planning import Gpu
from convprim_conf.problem import ceil_div
from convprim_gpu.rates import rates_of


def waves_of(blocks: int, gpu: Gpu) -> int:
    return ceil_div(blocks, gpu.multiprocessors)


def splits_to_fill(waves: int, tiles: int, most: int, gpu: Gpu, *, overfills: bool = False) -> int:
    """Into how many parts each tile is split: without starting another wave, or else without leaving one short."""
    return max(1, min(most, (waves * gpu.multiprocessors + overfills * (tiles - 1)) // max(tiles, 1)))


def reducing_seconds(partial_bytes: float, gpu: Gpu, passes: float | None = None) -> float:
    """To write partial sums, and for a second kernel to add them up."""
    rates = rates_of(gpu)
    return rates.launch_seconds + (passes or rates.partial_sum_passes) * partial_bytes / gpu.bytes_per_second
