// Copies between any two strided views, in units of 1 to 8 bytes.
#include "common.cuh"

namespace convprim {

constexpr int kThreads = 256, kTileSide = 32;

// Adds what the axes from `first` on contribute to the two offsets.
__device__ inline void locate(const ReorderParams& p, int first, i64 index, i64& from, i64& to) {
  for (int axis = first; axis < p.rank; ++axis) {
    const i64 at = peel(index, p.count[axis]);
    from += at * p.source_stride[axis];
    to += at * p.target_stride[axis];
  }
}

template <class Unit>
__device__ inline void reorder(const ReorderParams& p) {
  const Unit* source = static_cast<const Unit*>(p.source);
  Unit* target = static_cast<Unit*>(p.target);
  if (!p.transposing) {
    for (i64 index = i64(blockIdx.x) * kThreads + threadIdx.x; index < p.total; index += i64(gridDim.x) * kThreads) {
      i64 from = 0, to = 0;
      locate(p, 0, index, from, to);
      target[to] = source[from];
    }
    return;
  }

  __shared__ Unit tile[kTileSide][kTileSide + (sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1)];
  const int lane = threadIdx.x % kTileSide, warp = threadIdx.x / kTileSide;
  for (i64 block = blockIdx.x; block < p.total; block += gridDim.x) {
    i64 index = block, from = 0, to = 0;
    const i64 first0 = peel(index, p.count[0]) * kTileSide, first1 = peel(index, p.count[1]) * kTileSide;
    locate(p, 2, index, from, to);
    UNROLL for (int line = warp; line < kTileSide; line += kThreads / kTileSide) {
      const i64 at0 = first0 + line, at1 = first1 + lane;
      if (at0 >= p.size[0] || at1 >= p.size[1]) continue;
      tile[line][lane] = source[from + at0 * p.source_stride[0] + at1 * p.source_stride[1]];
    }
    __syncthreads();
    UNROLL for (int line = warp; line < kTileSide; line += kThreads / kTileSide) {
      const i64 at0 = first0 + lane, at1 = first1 + line;
      if (at0 >= p.size[0] || at1 >= p.size[1]) continue;
      target[to + at0 * p.target_stride[0] + at1 * p.target_stride[1]] = tile[lane][line];
    }
    __syncthreads();
  }
}

extern "C" __global__ void reorder_1(const __grid_constant__ ReorderParams p) { reorder<unsigned char>(p); }
extern "C" __global__ void reorder_2(const __grid_constant__ ReorderParams p) { reorder<unsigned short>(p); }
extern "C" __global__ void reorder_4(const __grid_constant__ ReorderParams p) { reorder<u32>(p); }
extern "C" __global__ void reorder_8(const __grid_constant__ ReorderParams p) { reorder<u64>(p); }

// The words come with the launch, so a graph keeps them.
extern "C" __global__ void write_words(const __grid_constant__ WriteParams p) {
  if (threadIdx.x < p.count) p.target[threadIdx.x] = p.words[threadIdx.x];
}

}  // namespace convprim
