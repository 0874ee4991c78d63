// The end of backward-weights over boxes. The block's sharers leave their sums in shared memory, where the stages were,
// and together they make the block's part for weights_reduce.
#pragma once

#include "convprim_gpu/hopper/box_ring.cuh"
#include "convprim_gpu/reductions/weights_reduce.cuh"

// A slice has kFilters filters, of which the block sums kCells weights each: those of one depth tap.
template <int kFilters, int kCells, int kFilterPitch>
struct BlockSums {
  __device__ static u32 at(int sharer, int filter, int cell) {
    return first_stage() + ((sharer * kFilters + filter) * kFilterPitch + cell) * sizeof(float);
  }

  __device__ static void add_up(const BoxParams& p, const Slice& slice, int sharers) {
    __syncthreads();
    const int first_filter = slice.index * kFilters, filters = lesser(kFilters, p.out_channels - first_filter);
    const int depth_taps = p.depth_taps.divisor;
    float* part = p.partials + slice.split * p.part_pitch + (i64(first_filter) * depth_taps + slice.depth_tap) * kCells;
    constexpr int kWidth = kCells % 4 || kFilterPitch % 4 ? 1 : 4;
    using Vector = Pack<float, kWidth>;
#pragma unroll 1
    for (int index = threadIdx.x * kWidth; index < filters * kCells; index += blockDim.x * kWidth) {
      const int filter = index / kCells, cell = index % kCells;
      Vector sum{};
#pragma unroll 4
      for (int sharer = 0; sharer < sharers; ++sharer) sum += load_shared<Vector>(at(sharer, filter, cell));
      *reinterpret_cast<Vector*>(part + filter * depth_taps * kCells + cell) = sum;
    }
  }
};
