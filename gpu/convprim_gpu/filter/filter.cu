// cuda:filter: one filter over each plane. For each tap along the depth, a block copies the padded patch under its tile
// into shared memory. A thread sums a run of pixels down one column, so each value that it reads serves every tap on h.
//
// Given by builder.py: the types A, Out and Chain; kTaps and kDilation; kRun, kColumnWarps and kResidentBlocks.
#include "convprim_gpu/common/ampere.cuh"
#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/common/epilogue.cuh"
#include "convprim_gpu/common/padding.cuh"
#include "convprim_gpu/filter/params.h"

constexpr int kWarps = kFilterThreads / 32;
constexpr int kTileRows = kWarps / kColumnWarps * kRun, kTileColumns = 32 * kColumnWarps;
constexpr int kTapsDown = kTaps.at[1], kGapDown = kDilation.at[1], kReachDown = (kTapsDown - 1) * kGapDown;
constexpr int kTapsAcross = kTaps.at[2], kGapAcross = kDilation.at[2], kDepthTaps = kTaps.at[0];
constexpr int kPatchRows = kTileRows + kReachDown, kPatchColumns = kTileColumns + (kTapsAcross - 1) * kGapAcross;
// To copy the patch, the warps take turns at the rows, and a lane takes every 32nd column.
constexpr int kWarpRows = (kPatchRows + kWarps - 1) / kWarps, kLaneColumns = (kPatchColumns + 31) / 32;
constexpr int kStages = kDepthTaps > 1 ? 2 : 1;  // the next plane arrives while one is summed

using ColumnOfWeights = Pack<A, (kTapsDown + 3) / 4 * 4>;

// planner.py adds up the same parts.
struct Stage {
  ColumnOfWeights weights[kTapsAcross];
  A patch[kWarpRows * kWarps][kPatchColumns];
};

// Where a place on one axis lies in x. It doesn't exist if it is a zero, or is never read.
struct alignas(16) Source {
  i64 byte_offset;
  int exists;

  __device__ static Source of(const PlainParams& p, int axis, i64 place, bool is_read = true) {
    if (!is_read || place >= p.axes[axis].padded_end) return {};
    const i64 pixel = pixel_for(place, p.axes[axis]);
    if (pixel < 0 || pixel >= p.axes[axis].x_size) return {};
    return {pixel * p.x.stride[2 + axis] * i64(sizeof(A)), true};
  }
};
static_assert(sizeof(Source) == kSourceBytes);

__device__ inline void start_copy(A& target, const void* source, bool exists = true) {
  async::copy<sizeof(A)>(__cvta_generic_to_shared(&target), source, exists);
}

__device__ inline void copy_patch(Stage& stage, const char* plane, const Source* rows,
                                  const Source (&columns)[kLaneColumns]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll 3
  for (int turn = 0; turn < kWarpRows; ++turn) {
    const int row = turn * kWarps + warp;
    const Source line = rows[row];
    UNROLL for (int j = 0; j < kLaneColumns; ++j) {
      if (32 * j + lane >= kPatchColumns) continue;
      start_copy(stage.patch[row][32 * j + lane], plane + line.byte_offset + columns[j].byte_offset,
                 line.exists && columns[j].exists);
    }
  }
}

__device__ inline void copy_weights(Stage& stage, const DeviceTensor& weights, i64 channel, int depth_tap) {
  const A* plane =
      reinterpret_cast<const A*>(weights.data) + channel * weights.stride[0] + depth_tap * weights.stride[2];
  for (int tap = threadIdx.x; tap < kTapsDown * kTapsAcross; tap += kFilterThreads) {
    const int down = tap / kTapsAcross, across = tap % kTapsAcross;
    start_copy(stage.weights[across].at[down], plane + down * weights.stride[3] + across * weights.stride[4]);
  }
}

__device__ inline void add_products(const Stage& stage, int row, int column, A (&sums)[kRun][1]) {
#pragma unroll 1
  for (int across = 0; across < kTapsAcross; ++across) {
    const ColumnOfWeights weights = stage.weights[across];
    const A* window = &stage.patch[row][column + across * kGapAcross];
    UNROLL for (int down = 0; down < kTapsDown; ++down) {
      UNROLL for (int i = 0; i < kRun; ++i) {
        sums[i][0] += window[(i + down * kGapDown) * kPatchColumns] * weights.at[down];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kFilterThreads, kResidentBlocks)
    filter_sums(const __grid_constant__ FilterParams params, const __grid_constant__ Chain::Params chain) {
  __shared__ Stage stages[kStages];
  __shared__ Source planes[kDepthTaps], rows[kWarpRows * kWarps];
  const PlainParams& p = params.plain;
  i64 index = blockIdx.x;
  const int first_column = peel(index, params.tiles[2]) * kTileColumns;
  const int first_row = peel(index, params.tiles[1]) * kTileRows, depth = peel(index, params.tiles[0]);
  const i64 channel = peel(index, params.channels), sample = index;

  for (int tap = threadIdx.x; tap < kDepthTaps; tap += kFilterThreads) {
    planes[tap] = Source::of(p, 0, depth - p.axes[0].pad + tap * p.axes[0].dilation);
  }
  for (int row = threadIdx.x; row < kWarpRows * kWarps; row += kFilterThreads) {
    rows[row] = Source::of(p, 1, first_row + row - p.axes[1].pad, row < kPatchRows);
  }
  Source columns[kLaneColumns];
  UNROLL for (int j = 0; j < kLaneColumns; ++j) {
    const int column = 32 * j + threadIdx.x % 32;
    columns[j] = Source::of(p, 2, first_column + column - p.axes[2].pad, column < kPatchColumns);
  }
  const char* image = p.x.data + (sample * p.x.stride[0] + channel * p.x.stride[1]) * i64(sizeof(A));
  const int row = threadIdx.x / kTileColumns * kRun, column = threadIdx.x % kTileColumns;
  Position<int> pixel{sample, {depth, first_row + row, first_column + column}};
  const bool has_pixels = pixel.at[1] < p.axes[1].y_size && pixel.at[2] < p.axes[2].y_size;

  // Each turn starts the copy for one tap, and sums the tap before it.
  A sums[kRun][1] = {};
#pragma unroll(kDepthTaps == 1 ? 2 : 1)
  for (int tap = 0; tap <= kDepthTaps; ++tap) {
    async::wait<0>();
    __syncthreads();
    if (tap < kDepthTaps && planes[tap].exists) {
      copy_weights(stages[tap % kStages], p.weights, channel, tap);
      copy_patch(stages[tap % kStages], image + planes[tap].byte_offset, rows, columns);
      async::commit();
    }
    if (tap > 0 && planes[tap - 1].exists && has_pixels) add_products(stages[(tap - 1) % kStages], row, column, sums);
  }
  if (!has_pixels) return;

  Out* out = reinterpret_cast<Out*>(p.y.data) + pixel.offset_in(p.y) + channel * p.y.stride[1];
  const int rows_left = p.axes[1].y_size - pixel.at[1];
  UNROLL for (int i = 0; i < kRun; ++i, ++pixel.at[1], out += p.y.stride[3]) {
    if (i < rows_left) store_vector(out, finish<Out, Chain>(sums[i], chain, PixelChannels<int, 1>{pixel, channel}));
  }
}
