// Copies between any two strided views, in units of 1 to 8 bytes, and writes words from the host.
#include "convprim_gpu/common/common.cuh"
#include "convprim_gpu/runtime/reorder.h"

template <class Count, class Unit>
__device__ inline void copy_units(const ReorderParams& p, const Unit* source, Unit* target) {
  constexpr int kBlockUnits = kReorderThreads * kUnitsInFlight;
  for (i64 first = i64(blockIdx.x) * kBlockUnits + threadIdx.x; first < p.total;
       first += i64(gridDim.x) * kBlockUnits) {
    Count index[kUnitsInFlight];
    i64 from[kUnitsInFlight] = {}, to[kUnitsInFlight] = {};
    bool is_padding[kUnitsInFlight] = {};
    UNROLL for (int i = 0; i < kUnitsInFlight; ++i) index[i] = lesser(first + i * kReorderThreads, p.total - 1);
#pragma unroll 1
    for (int axis = 0; axis < p.rank; ++axis) {
      UNROLL for (int i = 0; i < kUnitsInFlight; ++i) {
        const Count at = peel(index[i], p.count[axis]);
        from[i] += at * p.source_stride[axis], to[i] += at * p.target_stride[axis];
        is_padding[i] |= at >= Count(p.source_size[axis]);
      }
    }
    Unit held[kUnitsInFlight];
    UNROLL for (int i = 0; i < kUnitsInFlight; ++i) held[i] = is_padding[i] ? 0 : source[from[i]];
    UNROLL for (int i = 0; i < kUnitsInFlight; ++i) {
      if (first + i * kReorderThreads < p.total) target[to[i]] = held[i];
    }
  }
}

template <class Unit>
__device__ inline void reorder(const ReorderParams& p) {
  let_next_kernel_start();
  const Unit* source = static_cast<const Unit*>(p.source);
  Unit* target = static_cast<Unit*>(p.target);
  if (!p.transposing)
    return p.total < 1 << 30 ? copy_units<int>(p, source, target) : copy_units<i64>(p, source, target);

  __shared__ Unit tile[kReorderTile][kReorderTile + (sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1)];
  constexpr int kLineStep = kReorderThreads / kReorderTile, kLines = kReorderTile / kLineStep;
  const int lane = threadIdx.x % kReorderTile, first_line = threadIdx.x / kReorderTile;
  for (i64 block = blockIdx.x; block < p.total; block += gridDim.x) {
    i64 index = block, from = 0, to = 0;
    const i64 first0 = peel(index, p.count[0]) * kReorderTile, first1 = peel(index, p.count[1]) * kReorderTile;
    bool reads = first1 + lane < p.source_size[1];
    for (int axis = 2; axis < p.rank; ++axis) {
      const i64 at = peel(index, p.count[axis]);
      from += at * p.source_stride[axis], to += at * p.target_stride[axis];
      reads &= at < p.source_size[axis];
    }
    const int size0 = lesser<i64>(p.size[0] - first0, kReorderTile),
              size1 = lesser<i64>(p.size[1] - first1, kReorderTile);

    const Unit* reading =
        source + from + (first0 + first_line) * p.source_stride[0] + (first1 + lane) * p.source_stride[1];
    const int lines_read = reads ? lesser<i64>(p.source_size[0] - first0, kReorderTile) - first_line : 0;
    Unit held[kLines] = {};
    UNROLL for (int i = 0; i < kLines; ++i, reading += kLineStep * p.source_stride[0]) {
      if (i * kLineStep < lines_read) held[i] = *reading;
    }
    UNROLL for (int i = 0; i < kLines; ++i) tile[first_line + i * kLineStep][lane] = held[i];
    __syncthreads();

    Unit* writing = target + to + (first0 + lane) * p.target_stride[0] + (first1 + first_line) * p.target_stride[1];
    const int lines_written = lane < size0 ? size1 - first_line : 0;
    UNROLL for (int i = 0; i < kLines; ++i, writing += kLineStep * p.target_stride[1]) {
      if (i * kLineStep < lines_written) *writing = tile[lane][first_line + i * kLineStep];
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
