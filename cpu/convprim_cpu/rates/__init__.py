"""The fitted numbers of the CPU's cost models: one record for each instruction set, and others for Xeons.

A name ends in its unit, and the comment says what to time in order to measure it, on one thread unless it says more.
"""

import math
from typing import NamedTuple

from convprim_conf.planning import Cpu


class Rates(NamedTuple):
    """The defaults suit AVX2. They were fitted together, on the benchmark sets; the others state their changes."""

    clock_hz: float = 2.8e9  # a chain of dependent additions
    l1_bytes: int = 32 << 10  # the largest buffer that is read again at full speed
    vector_flops_per_cycle: float = 4  # benchmarks/fma_peak.py, for each lane
    # The least work for each thread: at which two beat one that has just had work, and one that has slept.
    waking_seconds: tuple[float, float] = (5e-6, 15e-6)
    fitted_threads: int = 2  # plans for up to so many were tuned by measurement, and those for more by simulation
    # Even tasks on several threads: how long the last one ends after the others. The second is for backward-weights.
    late_thread_tasks: tuple[float, float] = (0.04, 0.04)
    memory_byte_cycles: float = 0.12  # a pass over a buffer that no cache holds
    copy_byte_cycles: float = 0.06  # a patch's copy from channels last
    transpose_value_cycles: float = 0.6  # the same from channels first, with eight channels or more
    strided_value_cycles: float = 1.2  # the same with fewer
    byte_transpose_speedup: float = 3  # the same for 8-bit values, over `transpose_value_cycles`
    far_planes_slowdown: float = 2.2  # the same for a depthwise layer's large planes, over `transpose_value_cycles`
    copy_pixel_cycles: float = 3  # the same with one channel, less its bytes
    # Backward-weights of one pixel, for each weight: where the sums are transposed on their way, and where they aren't.
    weight_cycles: tuple[float, float] = (1, 0.3)

    products_per_cycle: float = 2  # of vectors, into many sums
    loads_per_cycle: float = 2  # of vectors, from L1
    sum_latency_cycles: float = 4.5  # the microkernel one vector wide, for each step
    step_slowdown: float = 1.08  # a deep layer, over the time of its products or loads at those rates
    unit_step_cycles: float = 1 / 16  # AMX's, for each row and vector; as Intel publishes it, and not measured
    usual_share_inside: float = 0.75  # of a layer's products, below which skipping the padding saves time
    lone_row_cycles: float = 2.5  # what a tile of one row adds to each step
    task_cycles: float = 2500  # a layer of few channels in small and in large boxes, for each task of `cpu:direct`
    group_cycles: float = 2000  # backward-weights of many tiny groups, for each that has a task to itself
    lone_value_cycles: float = 4  # `cpu:direct` on a depthwise filter as large as its image, for each value
    seam_cycles: float = 30  # two threads that divide the outputs of each pixel and so share a line, for each
    tile_cycles: float = 30  # a layer with one input channel, for each tile of the microkernel
    dot_output_cycles: float = 4  # the dot form with one vector of inputs, for each output
    shuffled_product_cycles: float = 0.72  # the shuffled form with a large filter, for each vector
    replication_cycles: tuple[float, float] = (6, 1.5)  # a channel multiplier's copies: by vector, and else by value
    sliding_cycles: tuple[float, float] = (0.62, 3)  # two large depthwise filters: each product, and each result
    # 8-bit depthwise filters of three sizes, for each vector: that is woven, of products, and of results.
    woven_cycles: tuple[float, float, float] = (1, 0.6, 5)
    dequantising_cycles: float = 10  # the same into floats, for each vector of results
    flat_product_cycles: tuple[float, float] = (1.3, 1)  # large filters on flat planes: forward, and backward-weights
    flat_cycles: tuple[float, float, float] = (1.5, 8, 200)  # planes of several sizes: each vector, row and plane
    flat_slowdown: float = 1.1  # real layers, against walks
    halo_slowdown: float = 1.5  # the patches of `cpu:winograd` or of sliding runs, over one copy of the image

    # Found by timing a layer on both sides of the limit.
    clipping_cycles: float = 2000  # of products, from which skipping a copy's padding repays sorting the pixels
    section_l2_share: float = 0.6  # that a panel may take before its inputs are divided
    # That a box's pixels take, where the weights fill up to half of L2, up to all of it, and more.
    box_l2_shares: tuple[float, float, float] = (1 / 3, 2 / 3, 8 / 3)
    # Of weights that may all pass over one tile of pixels after another: in one group, and in several.
    turn_taking_bytes: tuple[int, int] = (1100 << 10, 1100 << 10)
    near_image_l2s: float = 5  # smaller images arrive sooner than it takes to prefetch them
    depthwise_near_bytes: float = 12 << 20  # the same under depthwise runs, across the channels or along rows
    walk_near_bytes: float = 12 << 20  # the same under walks of 3 x 3
    near_plane_bytes: float = 1536  # of a plane, up to which a depthwise layer transposes at full speed
    # Between pixels that backward-weights reads in place: under a filter, and under a 1 x 1 one.
    near_pixel_bytes: tuple[float, float] = (1020, 256)
    narrow_side_channels: int = 120  # of a 1 x 1 filter, up to which it reads the other side in place when farther
    # Of its microkernel, that may pass over a panel of y in place: one of several, and y's only one.
    few_rows: tuple[float, float] = (12, math.inf)
    round_pixel_rows: int = 0  # the same where a pixel of y is a small multiple of four cache lines
    round_pixel_image_bytes: int = 24 << 20  # of x and y, up to which that holds
    goes_across: bool = True  # whether depthwise runs across the channels beat walks and sliding runs, as planned
    # The same where a vector is a cache line: under a 3 x 3 filter at a stride of 2, and in backward-weights.
    halves_across: bool = True
    sums_weights_across: bool = False
    thin_filter_taps: int = 0  # of a depthwise filter of one row or column, that the microkernel takes in any case
    fetches_panels: bool = False  # into L1, a few steps before the microkernel loads them
    takes_wide_panels: bool = True  # where the registers hold their tile
    # That a box's slab of x and panel of y fill, under a 1 x 1 filter: where x is read in place, and copied.
    pointwise_box_l1s: tuple[int, int] = (1, 2)
    pointwise_block_channels: int = 1024  # on each side of its tasks at least, since each task copies both
    filter_box_l1s: tuple[int, int] = (2, 8)  # the same under a larger one: where taps skip the padding, and don't
    filter_box_l2_share: float = 1 / 8  # that such a box fills at least
    transposed_box_l1s: int = 0  # the least with the channels first, unless taps skip the padding

    # What a task does just once, in its own pixels or in columns times taps: a layer in small and in large tasks.
    distant_weights_pixels: float = 24  # where the weights outgrow L2
    weights_task_pixels: float = 40  # of backward-weights
    weights_box_pixels: float = 0  # the same for each of its boxes
    weights_task_columns: tuple[float, float] = (16, 12)  # and what groups add, which is not by tap
    sliced_y_task_columns: float = 900  # times inputs too, where it reads a slice of each pixel of y in place
    image_task_columns: tuple[float, float] = (16, 48)  # reading the image in place, and copying it
    thin_task_columns: float = 300  # where a task takes a slice of each pixel
    across_task_pixels: tuple[float, float] = (1, 16)  # of runs across the channels: forward, and backward-weights
    across_task_columns: float = 200
    flat_task_columns: float = 2  # of flat planes
    flat_box_pixels: float = 150  # for each box of their backward-weights, beyond its halo
    sliding_task_pixels: tuple[float, float] = (2, 112)  # and for each row of the halo, times taps
    rows_task_pixels: tuple[float, float] = (500, 2000)  # of `cpu:rows`: forward, and backward-weights
    winograd_task_tiles: float = 16  # of `cpu:winograd`, where the weights are distant or are the result
    winograd_task_columns: tuple[float, float] = (16, 12)  # forward, and backward-weights

    # A large filter on `cpu:rows`, for each product of vectors, where rows share their loads and where they don't.
    rows_product_cycles: tuple[float, float] = (0.62, 0.9)
    rows_weights_product_cycles: tuple[float, float] = (0.75, 0.85)
    rows_least_tap_cycles: tuple[float, float] = (2.5, 1.25)  # the same for each tap: on one short row, and on several
    rows_strided_slowdown: float = 1.75  # the same under a stride, with several channels or in backward-weights
    rows_many_outputs_slowdown: float = 1  # beyond that in backward-weights, where each reads the patch again
    rows_row_cycles: tuple[float, float] = (26, 96)  # a 1 x 1 filter, for each such row: forward, and backward-weights
    rows_channel_cycles: float = 12  # the same for each of its inputs and outputs
    rows_phase_cycles: float = 3  # backward-data of a signal at a stride of 100, for each block and pair of phases
    rows_quantised_cycles: float = 0.3  # an 8-bit layer with scales and without, for each result
    rows_weight_cycles: float = 120  # backward-weights of tiny planes, for each weight and sample
    ragged_row_cycles: float = 40  # a chain of post-ops on short rows that end inside a vector, for each
    winograd_transform_cycles: float = 170  # a layer with few channels, for each vector of each tile

    gemm_peak_share: float = 0.6  # a large 1 x 1 layer on `cpu:gemm`
    # 1 x 1 layers with the channels first on `cpu:im2col`: for each product of vectors, tile and byte.
    planes_cycles: tuple[float, float, float] = (0.6, 50, 0.08)
    planes_narrow_cycles: float = 0.62  # the same in 16 bits, for each value; fitted to the picks on Zen 5
    gemm_call_seconds: float = 0.4e-6  # many tiny groups, for each
    gemm_value_seconds: float = 0.5e-9  # a layer with one output, for each value that is copied
    gemm_run_seconds: float = 6e-9  # the same with few channels, for each run that im2col copies

    # Of `cpu:fft`: NumPy's rfft for each point and each doubling of the length, on many float32 lines and on one line.
    fft_level_cycles: float = 0.5
    fft_lone_level_cycles: float = 1.15
    fft_distant_slowdown: float = 1.35  # the same on lines that outgrow L2
    fft_point_cycles: float = 0.6  # a copy of a block, or a product of spectra, for each four bytes
    fft_task_seconds: float = 60e-6  # a tiny problem
    fft_block_seconds: float = 15e-6  # the same in a batch, for each sample
    fft_thread_seconds: float = 300e-6  # the least work for each thread at which two beat one

    def useful_threads(self, cpu: Cpu, seconds: float) -> int:
        """How many threads `seconds` of one core's work can repay for waking."""
        few, many = (int(seconds / each) for each in self.waking_seconds)
        return max(1, min(cpu.threads, max(min(few, self.fitted_threads), many)))


BY_ISA = {
    "generic": Rates(vector_flops_per_cycle=2, takes_wide_panels=False),
    "avx2": Rates(),
    # Wider vectors outrun the cache sooner, but do enough with each value to hide a distant pixel.
    "avx512": Rates(
        turn_taking_bytes=(512 << 10, 512 << 10),
        near_pixel_bytes=(math.inf, math.inf),
        narrow_side_channels=0,
        few_rows=(48, math.inf),
        round_pixel_rows=96,
        halves_across=False,
        sums_weights_across=True,
        fetches_panels=True,
        pointwise_box_l1s=(8, 8),
        pointwise_block_channels=0,
        weights_box_pixels=16,
        sliding_cycles=(0.78, 3),
        flat_slowdown=1.4,
        rows_weights_product_cycles=(0.5, 1.1),
        rows_many_outputs_slowdown=1.5,
        rows_row_cycles=(26, 64),
    ),
    # Not measured. These are the published figures of Neoverse V2, the core of Graviton4 and Grace: 64 KiB of L1, and
    # four products and three loads a cycle. The loops that load for most products take two thirds of AVX2's cycles.
    "neon": Rates(
        l1_bytes=64 << 10,
        goes_across=False,
        vector_flops_per_cycle=8,
        products_per_cycle=4,
        loads_per_cycle=3,
        shuffled_product_cycles=0.48,
        sliding_cycles=(0.41, 2),
        rows_product_cycles=(0.41, 0.6),
        rows_weights_product_cycles=(0.5, 0.57),
        winograd_transform_cycles=113,
    ),
}

# Measured on two virtual Ice Lake cores. Large weights are slower to read again where both threads share them. Small
# boxes, more tasks and no prefetch also win there, probably since each core has a busy sibling thread.
_XEON = Rates(
    late_thread_tasks=(0.15, 0.08),
    task_cycles=0,
    seam_cycles=0,
    section_l2_share=0.25,
    box_l2_shares=(1 / 3, 1 / 2, 1 / 2),
    turn_taking_bytes=(160 << 10, 512 << 10),
    near_image_l2s=2.5,
    walk_near_bytes=0,
    near_pixel_bytes=(1024, 1024),
    pointwise_box_l1s=(2, 4),
    pointwise_block_channels=0,
)
XEON_BY_ISA = BY_ISA | {
    "avx2": _XEON,
    "avx512": _XEON._replace(
        narrow_side_channels=0,
        few_rows=(48, 48),
        depthwise_near_bytes=math.inf,
        filter_box_l1s=(2, 4),
        filter_box_l2_share=1 / 16,
        transposed_box_l1s=8,
        thin_filter_taps=24,
        rows_weights_product_cycles=(0.75, 1.1),
    ),
}


def rates_of(cpu: Cpu) -> Rates:
    return (XEON_BY_ISA if cpu.is_xeon else BY_ISA)[cpu.isa]
