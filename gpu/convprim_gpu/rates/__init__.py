"""The fitted numbers of the CUDA cost models: one record for each kind of card.

A name ends in its unit, and the comment says what to time in order to measure it. Cycles are one multiprocessor's, and
a slowdown is a measured time over the model's without it. Counts of instructions belong to a kernel, not to a card.
"""

import dataclasses
import functools
from typing import NamedTuple

from convprim_conf.planning import Gpu
from convprim_conf.problem import Problem
from convprim_gpu.rates import factors


class Rates(NamedTuple):
    """The defaults were fitted on an H100 and an H200, with the benchmark sets, `models/tuning` and made-up layers."""

    launch_seconds: float = 3e-6  # one more empty kernel in a call
    transfer_seconds: float = 40e-6  # a tiny array's copy to or from pageable memory
    transfer_bytes_per_second: float = 10e9  # a large one's
    shared_bytes_per_cycle: float = 128  # a loop of shared-memory loads without conflicts
    float32_lanes: int = 128  # as published: the multiply-adds of each cycle
    float64_lanes: int = 64
    mma_cycles: float = 1.6  # one `mma.sync` among many warps'
    instruction_cycles: float = 0.32  # any other instruction of a warp, likewise
    scattered_store_cycles: float = 2.2  # a kernel whose stores each reach a sector of their own, for each
    partial_sum_passes: float = 2  # the time that a further split adds, over one pass of its bytes through memory

    sm90_start_seconds: float = 4.5e-6  # a layer of one tile
    sm90_flops_per_cycle: float = 4050  # a deep 16-bit layer on the largest tile less its loads, by the highest clock
    sm90_sliding_sums_slowdown: float = 1.05  # its backward-weights where the taps slide
    sm90_pair_slowdown: float = 1.1  # its backward-weights where two blocks wait for each other's loads
    sm90_l2_bytes_per_cycle: float = 58  # a deep layer on the smallest tile, which waits for its loads
    sm90_straddling_share: float = 0.75  # what it adds, of their bytes, for lines that lie across two cache lines
    sm90_half_line_slowdown: float = 1.5  # its loads where lines have 64 bytes
    sm90_cluster_load_slowdown: float = 1.45  # its loads in a cluster, whose neighbours share none
    sm90_cluster_memory_slowdown: float = 1.6  # a cluster's layer that waits for memory, over the time to move it
    sm90_image_bytes_per_cycle: float = 32  # a layer with one tile of columns, whose blocks share no loads
    sm90_line_cycles: float = 2.6  # a layer with few channels, for each line that TMA loads
    sm90_short_line_cycles: tuple[float, float] = (2.25, 5.8)  # what it adds to pad one with zeros: pixels, and weights
    sm90_ragged_line_cycles: float = 6  # what it adds to that where a window's channels end within 16 bytes
    sm90_half_sector_cycles: float = 3  # what it adds where the pixels' pitch is an odd multiple of 16 bytes
    # A shallow 1 x 1 layer whose images threads load, by the bytes of each copy.
    sm90_copied_bytes_per_cycle: dict[int, float] = {4: 15.5, 8: 28, 16: 38}  # noqa: RUF012
    # What a deep layer's loads add to its products, as a share of their own time: by TMA, and by threads.
    sm90_loading_shares: tuple[float, float] = (0.3, 0.8)
    sm90_tile_cycles: float = 450  # a shallow layer, for each tile, less its stores
    # The same for each sum, by the way that it is stored.
    sm90_store_cycles: dict[str, float] = {  # noqa: RUF012
        "by_tma": 0.074, "by_lines": 0.086, "by_runs": 0.105, "by_planes": 0.11, "by_element": 0.48,
    }  # fmt: skip
    sm90_plane_run_cycles: float = 0.15  # what `by_planes` adds for each run of adjacent pixels
    sm90_filter_store_cycles: dict[str, float] = {"by_lines": 0.12, "by_element": 0.24}  # noqa: RUF012
    sm90_sliding_store_slowdown: float = 2  # those of backward-weights where the taps slide
    # A result whose pixels start at multiples of only so many bytes.
    sm90_unaligned_store_slowdowns: dict[int, float] = {16: 1.5, 32: 1.1, 64: 1.05}  # noqa: RUF012
    sm90_half_store_slowdown: float = 1.3  # a 16-bit one that leaves in half lines
    sm90_gathering_cycles: tuple[float, float] = (1700, 0.21)  # a tile that a cluster shares: once, and for each sum
    sm90_quantising_cycles: float = 0.5  # what an 8-bit result adds for each sum, times the warpgroups
    sm90_splitting_cycles: float = 2.4  # a deep float32 layer less its products, for each row of each step
    sm90_one_consumer_slowdown: float = 1.33  # that layer where no other consumer multiplies meanwhile
    sm90_splitting_b_slowdown: float = 1.1  # its backward-weights, where the kernel splits both operands
    sm90_splitting_ahead_seconds: float = 40e-6  # a small one's extra time when a kernel of its own splits y
    sm90_splitting_ahead_slowdown: float = 1.2  # that kernel, over the time to move its bytes
    sm90_partial_sum_passes: float = 1.6  # as `partial_sum_passes`
    sm90_copy_start_seconds: float = 1.5e-6  # what a tiny image's copy adds
    sm90_reorder_passes: float = 2.4  # an image's copy to channels last, over one pass of its bytes
    sm90_padding_passes: float = 4  # its copy where the channels are last but odd, likewise
    sm90_patch_passes: float = 2.8  # its copy to or from a matrix of patches, likewise

    sm80_start_seconds: float = 5e-6  # a layer of one box
    sm80_host_seconds: float = 12e-6  # the host's time for a call with unpacked weights
    sm80_l2_byte_cycles: float = 0.007  # a layer that L2 holds, for each byte that a block loads
    sm80_barrier_cycles: float = 500  # one block alone on its multiprocessor, for each barrier
    sm80_load_cycles: float = 930  # that block, for each load that it waits for
    sm80_own_instruction_cycles: float = 6  # that block, for each instruction of one warp
    sm80_memory_slowdown: float = 1.22  # a large, shallow layer, over the time to move its bytes
    sm80_one_line_slowdown: float = 1.7  # a channels-first signal, where a thread sets up a column for each value
    sm80_short_run_bytes: float = 32  # that layer read in runs below a cache line: how much longer each seems

    boxes_start_seconds: float = 4.4e-6  # a layer of one box, on `cuda:depthwise` or `cuda:narrow`
    # A large 3 x 3 depthwise layer, over the time to move its bytes: forward, and backward-weights.
    boxes_memory_slowdowns: tuple[float, float] = (1.15, 1.13)
    # What it adds where two slices share a cache line: once, and for each resident block.
    boxes_shared_line_share: tuple[float, float] = (0.04, 0.035)
    boxes_load_bytes_per_cycle: float = 38  # that layer where L2 holds it
    boxes_line_cycles: tuple[float, float] = (2.25, 4.4)  # a layer of 16 channels, and one of 8, for each pixel
    boxes_load_cycles: float = 1400  # one team alone with one stage, for each box, less its work
    depthwise_own_instruction_cycles: float = 2.25  # one block alone, for each instruction of one warp
    narrow_wgmma_cycles: tuple[float, float] = (20, 0.38)  # a large filter at two widths: each `wgmma`, and each column
    narrow_finishing_cycles: tuple[float, float] = (200, 2)  # a 1 x 1 filter likewise: each job, and each column
    narrow_store_cycles: float = 0.8  # that layer with odd channels, for each of its short stores
    narrow_phase_cycles: float = 50  # a 2 x 2 filter's backward-data at a stride of 2, for each phase of each job
    narrow_box_cycles: float = 290  # the same layer in smaller boxes, for each box

    direct_instructions_per_cycle: float = 85  # a large filter's, over all threads, of 128 at best
    # That filter in each pass, against the count of its instructions.
    direct_slowdowns: dict[str, float] = {"forward": 0.9, "backward_data": 0.93, "backward_weights": 1.1}  # noqa: RUF012
    direct_channels_slowdown: float = 1.15  # the same with several channels in a group
    direct_one_filter_slowdown: float = 0.82  # the same with one filter, whose weights a warp shares
    direct_padding_mode_slowdown: float = 1.4  # the same under "reflect"
    direct_memory_slowdown: float = 1.22  # a large image's 3 x 3 filter, over the time to move its bytes
    direct_free_registers: tuple[float, float] = (64, 256)  # blocks of rising size: where time grows, and per doubling
    direct_busy_threads: float = 280  # a shrinking image: a multiprocessor's threads when each takes 1.4 times
    direct_line_cycles: float = 1000  # a few pixels of many channels, for each line of taps that a thread loads
    direct_partial_sum_passes: float = 2.5  # as `partial_sum_passes`
    direct_part_seconds: float = 2e-9  # a tiny filter's backward-weights, for each part of its sums
    direct_start_launches: tuple[float, float] = (1.6, 2.25)  # a tiny layer, forward and backward-weights, in launches

    filter_instructions_per_cycle: float = 100  # a large filter's, over all threads, of 128 at best
    filter_memory_slowdown: float = 1.15  # a large image's 3 x 3 filter, over the time to move its bytes

    fft_launch_seconds: float = 4e-6  # a tiny problem, for each of its kernels
    fft_own_passes: float = 5  # a large one: our kernels' time for each block transformed, over one pass of its bytes
    fft_axis_passes: tuple[float, float] = (2.6, 3.6)  # each of cuFFT's likewise, at a power of two and other lengths
    fft_line_bytes: int = 32768  # the longest line that it transforms in one kernel

    # A deep layer that fills the card, for one step of one block, by the tile's rows, columns and depth.
    simt_step_cycles: dict[tuple[int, int, int], float] = {  # noqa: RUF012
        (128, 128, 16): 3950, (128, 64, 16): 2450, (64, 128, 16): 2200, (64, 64, 16): 1300, (128, 32, 16): 1850,
        (128, 16, 16): 1550, (64, 64, 8): 900, (64, 32, 8): 550, (64, 16, 8): 400,
    }  # fmt: skip
    simt_finishing_cycles: tuple[float, float] = (800, 0.4)  # a shallow one on two tiles: each block, and each sum
    simt_lone_block_cycles: tuple[float, float] = (6000, 700)  # what a block alone adds: once, and for each step
    simt_split_seconds: float = 4e-8  # a tiny result, for each split of its depth

    def lanes(self, problem: Problem) -> int:
        return self.float64_lanes if problem.wide.name in ("float64", "complex128") else self.float32_lanes

    def product_slots(self, problem: Problem) -> int:
        """How many float32 multiply-adds an H100 would issue in the time of one of this problem's."""
        return H100.float32_lanes // self.lanes(problem)


# Only the H100's are measured. The others hold NVIDIA's published peaks, where 4,096 flops make one `mma.sync`.
H100 = Rates()
_GRAPHICS = Rates(float64_lanes=2, mma_cycles=4)
_GEFORCE = _GRAPHICS._replace(mma_cycles=8)  # its tensor cores sum in float32 at half the rate
BY_CAPABILITY = {
    (7, 0): Rates(float32_lanes=64, float64_lanes=32),  # V100
    (7, 5): Rates(float32_lanes=64, float64_lanes=2),  # T4, RTX 20
    (8, 0): Rates(float32_lanes=64, float64_lanes=32, mma_cycles=2),  # A100
    (8, 6): _GRAPHICS,  # A10, RTX 30
    (8, 9): _GRAPHICS,  # L4, RTX 40
    (9, 0): H100,
    (10, 0): H100,  # B200, whose published tensor rate is that of other instructions
    (12, 0): _GRAPHICS,  # RTX 50
}


def rates_of(gpu: Gpu) -> Rates:
    """An unknown card takes the H100's. A card's own clock, size and bandwidth scale them."""
    if gpu.rate_factors:
        return _refitted(gpu)
    rates = BY_CAPABILITY.get(gpu.capability, H100)
    return _GEFORCE if rates is _GRAPHICS and "GeForce" in gpu.name else rates


@functools.lru_cache(maxsize=256)
def _refitted(gpu: Gpu) -> Rates:
    return factors.scaled(rates_of(dataclasses.replace(gpu, rate_factors=())), dict(gpu.rate_factors))
