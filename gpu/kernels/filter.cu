// cuda:filter: one filter over each plane. For each tap along the depth, a block puts the padded patch under its tile
// into shared memory. A thread sums a run of pixels down one column, so each value that it reads serves every tap on h.
//
// Given by gpu/sources.py: the types A, B, Out, Wide and Chain; kTaps and kDilation; kRun, kColumnWarps and
// kResidentBlocks.
#include "epilogue.cuh"
#include "padding.cuh"

namespace convprim {

constexpr int kWarps = kFilterThreads / 32;
constexpr int kTileRows = kWarps / kColumnWarps * kRun, kTileColumns = 32 * kColumnWarps;
constexpr int kTapsDown = kTaps.at[1], kGapDown = kDilation.at[1], kReachDown = (kTapsDown - 1) * kGapDown;
constexpr int kTapsAcross = kTaps.at[2], kGapAcross = kDilation.at[2], kDepthTaps = kTaps.at[0];
constexpr int kPatchRows = kTileRows + kReachDown, kPatchColumns = kTileColumns + (kTapsAcross - 1) * kGapAcross;
// To load the patch, the warps take turns at the rows, and a lane takes every 32nd column.
constexpr int kWarpRows = (kPatchRows + kWarps - 1) / kWarps, kLaneColumns = (kPatchColumns + 31) / 32;
constexpr int kLoadsInFlight = 192 / sizeof(Wide);
constexpr int kRounds = (kWarpRows * kLaneColumns + kLoadsInFlight - 1) / kLoadsInFlight;
constexpr int kRoundRows = (kWarpRows + kRounds - 1) / kRounds;

using ColumnOfWeights = Pack<Wide, (kTapsDown + 3) / 4 * 4>;

// conf/cuda_filter.py adds up the same parts.
struct Shared {
  ColumnOfWeights weights[kTapsAcross];
  i64 row_offsets[kWarpRows * kWarps];
  Wide patch[kWarpRows * kWarps][kPatchColumns];
};

// The byte offset in x of a place on one axis, or kNoOffset where the place is a zero or is never read.
__device__ inline i64 offset_of(const PlainParams& p, int axis, i64 place) {
  if (place >= p.axes[axis].padded_end) return kNoOffset;
  const i64 pixel = pixel_for(place, p.axes[axis]);
  return pixel >= 0 && pixel < p.axes[axis].x_size ? pixel * p.x.stride[2 + axis] * i64(sizeof(A)) : kNoOffset;
}

__device__ inline void load_patch(Shared& shared, const char* plane, const i64 (&column_offsets)[kLaneColumns]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  UNROLL for (int first = 0; first < kWarpRows; first += kRoundRows) {
    A values[kRoundRows][kLaneColumns] = {};
    UNROLL for (int i = 0; i < kRoundRows && first + i < kWarpRows; ++i) {
      const i64 row_offset = shared.row_offsets[(first + i) * kWarps + warp];
      UNROLL for (int j = 0; j < kLaneColumns; ++j) {
        if (row_offset == kNoOffset || column_offsets[j] == kNoOffset) continue;
        values[i][j] = load_global(reinterpret_cast<const A*>(plane + row_offset + column_offsets[j]));
      }
    }
    UNROLL for (int i = 0; i < kRoundRows && first + i < kWarpRows; ++i) {
      UNROLL for (int j = 0; j < kLaneColumns; ++j) {
        if (32 * j + lane < kPatchColumns)
          shared.patch[(first + i) * kWarps + warp][32 * j + lane] = Wide(values[i][j]);
      }
    }
  }
}

__device__ inline void load_weights(Shared& shared, const DeviceTensor& weights, i64 channel, int depth_tap) {
  const B* plane =
      reinterpret_cast<const B*>(weights.data) + channel * weights.stride[0] + depth_tap * weights.stride[2];
  for (int tap = threadIdx.x; tap < kTapsDown * kTapsAcross; tap += kFilterThreads) {
    const int down = tap / kTapsAcross, across = tap % kTapsAcross;
    shared.weights[across].at[down] = Wide(plane[down * weights.stride[3] + across * weights.stride[4]]);
  }
}

__device__ inline void add_products(const Shared& shared, int row, int column, Wide (&sums)[kRun][1]) {
#pragma unroll 1
  for (int across = 0; across < kTapsAcross; ++across) {
    const ColumnOfWeights weights = shared.weights[across];
    const Wide* window = &shared.patch[row][column + across * kGapAcross];
    UNROLL for (int down = 0; down < kTapsDown; ++down) {
      UNROLL for (int i = 0; i < kRun; ++i) sums[i][0] +=
          window[(i + down * kGapDown) * kPatchColumns] * weights.at[down];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kFilterThreads, kResidentBlocks)
    filter_sums(const __grid_constant__ FilterParams params, const __grid_constant__ Chain::Params chain) {
  __shared__ Shared shared;
  const PlainParams& p = params.plain;
  i64 index = blockIdx.x;
  const int first_column = peel(index, params.tiles[2]) * kTileColumns,
            first_row = peel(index, params.tiles[1]) * kTileRows;
  const int depth = peel(index, params.tiles[0]);
  const i64 channel = peel(index, params.channels), sample = index;

  for (int row = threadIdx.x; row < kWarpRows * kWarps; row += kFilterThreads) {
    shared.row_offsets[row] = row < kPatchRows ? offset_of(p, 1, first_row + row - p.axes[1].pad) : kNoOffset;
  }
  i64 column_offsets[kLaneColumns];
  UNROLL for (int j = 0; j < kLaneColumns; ++j) {
    const int column = 32 * j + threadIdx.x % 32;
    column_offsets[j] = column < kPatchColumns ? offset_of(p, 2, first_column + column - p.axes[2].pad) : kNoOffset;
  }
  const char* image = p.x.data + (sample * p.x.stride[0] + channel * p.x.stride[1]) * i64(sizeof(A));
  const int row = threadIdx.x / kTileColumns * kRun, column = threadIdx.x % kTileColumns;
  Position<int> pixel{sample, {depth, first_row + row, first_column + column}};
  const bool has_pixels = pixel.at[1] < p.axes[1].y_size && pixel.at[2] < p.axes[2].y_size;

  Wide sums[kRun][1] = {};
#pragma unroll 1
  for (int tap = 0; tap < kDepthTaps; ++tap) {
    const i64 plane_offset = offset_of(p, 0, depth - p.axes[0].pad + tap * p.axes[0].dilation);
    if (plane_offset == kNoOffset) continue;
    __syncthreads();
    load_weights(shared, p.weights, channel, tap);
    load_patch(shared, image + plane_offset, column_offsets);
    __syncthreads();
    if (has_pixels) add_products(shared, row, column, sums);
  }
  if (!has_pixels) return;

  Out* out = reinterpret_cast<Out*>(p.y.data) + pixel.offset_in(p.y) + channel * p.y.stride[1];
  const int rows = p.axes[1].y_size - pixel.at[1];
  UNROLL for (int i = 0; i < kRun; ++i, ++pixel.at[1], out += p.y.stride[3]) {
    if (i < rows) store_vector(out, finish<Out, Chain>(sums[i], chain, PixelChannels<int, 1>{pixel, channel}));
  }
}

}  // namespace convprim
