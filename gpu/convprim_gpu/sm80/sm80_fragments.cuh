// The weights of cuda:sm80's forward and backward-data, in the order that the lanes hold them.
#pragma once

#include "convprim_gpu/common/epilogue.cuh"
#include "convprim_gpu/sm80/sm80_product.cuh"

// A lane's weights for one step are [plane][column tile][2 words], cut into loads that each coalesce over the warp.
constexpr int kLoadTiles = kColumnTiles > 1 ? 2 : 1, kLoadsPerPlane = kColumnTiles / kLoadTiles;
constexpr int kStepLoads = kPlanes * kLoadsPerPlane * 32;
using WeightLoad = Pack<u32, 2 * kLoadTiles>;

struct Weights {
  u32 tiles[kColumnTiles][kPlanes][2];

  __device__ explicit Weights(const WeightLoad* lane) {
    UNROLL for (int i = 0; i < kPlanes * kLoadsPerPlane; ++i) {
      const WeightLoad words = load_global(lane + i * 32);
      UNROLL for (int j = 0; j < 2 * kLoadTiles; ++j)
          tiles[i % kLoadsPerPlane * kLoadTiles + j / 2][i / kLoadsPerPlane][j % 2] = words.at[j];
    }
  }
};

// A warp's weights, step after step. They are fetched ahead of their use, and planner.py leaves room for that.
struct WeightStream {
  static constexpr int kAhead = kPlanes * kColumnTiles <= 4 ? 2 : 1;
  const WeightLoad* lane;
  Weights nearest, farthest;

  __device__ explicit WeightStream(const WeightLoad* first)
      : lane(first + (kAhead - 1) * kStepLoads), nearest(first), farthest(lane) {}
  __device__ Weights next() {
    const Weights taken = nearest, fetched(lane += kStepLoads);
    nearest = kAhead > 1 ? farthest : fetched;
    farthest = fetched;
    return taken;
  }
};

// The filter's tap that links a place of the fold to a tap of the band, or -1.
__device__ inline int filter_tap(const Band& band, const WindowAxis& axis, int fold, int tap) {
  const int reach = band.first_reach + fold * band.reach_per_fold + tap * band.reach_per_tap, dilation = axis.dilation;
  return reach >= 0 && reach % dilation == 0 && reach / dilation < axis.taps ? reach / dilation : -1;
}

// Writes [warp's columns][chunk][step][load][lane], a piece of one column to each thread. Links that the problem
// lacks, between groups or beyond the filter, get zeros.
extern "C" __global__ void derive_weights(const __grid_constant__ Sm80Params p,
                                          const __grid_constant__ QuantParams quant) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread >= p.weight_steps * 2 * kWarpColumns) return;
  const i64 step = thread / (2 * kWarpColumns);
  const int own_column = thread % kWarpColumns, half = thread / kWarpColumns % 2;
  i64 warp_columns = step;
  const DepthPiece piece(p, peel(warp_columns, p.chunk_steps) * 2 + half);
  const int chunk = peel(warp_columns, p.chunks);
  const Column column(p, warp_columns * kWarpColumns + own_column);
  const int inputs = kBackward ? p.plain.y_channels : p.plain.x_channels;
  i64 group = column.channel;
  const i64 output = peel(group, p.group_outputs);

  const int zero_point = kIsQuantised && column.exists ? weights_zero_point(quant, column.channel) : 0;
  Pack<B, kPieceValues> values;
  UNROLL for (int i = 0; i < kPieceValues; ++i) {
    const DepthValue depth(p, chunk, piece, i);
    const i64 input = column.bundle * p.a.bundle_channels + depth.channel - group * inputs;
    Position<int> tap{group * p.plain.y_channels + (kBackward ? input : output)};
    UNROLL for (int j = 0; j < 3; ++j) tap.at[j] =
        filter_tap(p.bands[j], p.plain.axes[j], column.fold[j], depth.tap[j]);
    const bool linked =
        column.exists && depth.exists && u64(input) < inputs && (tap.at[0] | tap.at[1] | tap.at[2]) >= 0;
    const i64 offset = tap.offset_in(p.plain.weights) + (kBackward ? output : input) * p.plain.weights.stride[1];
    values.at[i] = linked ? reinterpret_cast<const B*>(p.plain.weights.data)[offset] : padding_value<B>(zero_point);
  }
  const Operands operands(values, zero_point);
  const int tile = own_column / 8;
  WeightLoad* lanes =
      static_cast<WeightLoad*>(p.weights) + step * kStepLoads + tile / kLoadTiles * 32 + own_column % 8 * 4;
  UNROLL for (int i = 0; i < kPlanes * 4; ++i) {
    lanes[i / 4 * kLoadsPerPlane * 32 + i % 4].at[tile % kLoadTiles * 2 + half] = operands.planes[i / 4].at[i % 4];
  }
}
