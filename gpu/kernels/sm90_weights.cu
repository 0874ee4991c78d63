// cuda:sm90's backward-weights. A slab's rows are 64 channels of x at one tap, columns are channels of y, and depth is
// pixels. Splits of the depth go to scratch as [split][y channel][tap][x channel], and sm90_reduce adds them in order.
// Also given by gpu/sources.py: kIsSplit.
#include "sm90_pipeline.cuh"

namespace convprim {

constexpr int kColumnBoxes = kTileColumns / kSwizzleValues;
// A stage takes several loads, so they are shared out: a producer has one slab of x, one box of y, or one of each.
constexpr int kProducers = kTileSlabs > kColumnBoxes ? kTileSlabs : kColumnBoxes;
static_assert(kProducers <= kWarpgroup / 32);

struct Tile {
  int first_slab, first_column, group, split, first_step, steps;

  __device__ Tile(const Sm90Params& p, i64 index) {
    first_column = peel(index, p.column_tiles) * kTileColumns;
    first_slab = peel(index, p.row_tiles) * kTileSlabs;
    group = peel(index, p.groups);
    split = index;
    first_step = split * p.steps_per_split;
    steps = lesser(p.steps_per_split, (p.pixels + kStageDepth - 1) / kStageDepth - first_step);
  }
};

__device__ inline Position<int> tap_at(const Sm90Params& p, i64 index) {
  return Position<int>::of_pixel(index, p.axes[0].filter_taps, p.axes[1].filter_taps, p.axes[2].filter_taps);
}

__device__ inline void produce(const Sm90Params& p, const TensorMap& x, const TensorMap& y, Ring& ring, int producer) {
  const bool loads_x = producer < kTileSlabs, loads_y = producer < kColumnBoxes;
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile tile(p, index);
    // A slab past the last is a copy of it, and is never stored.
    i64 tap_index = lesser<int>(tile.first_slab + producer, p.tap_count * p.channel_chunks.divisor - 1);
    const int x_channel = tile.group * p.a_channels + peel(tap_index, p.channel_chunks) * kSwizzleValues;
    const int y_channel = tile.group * p.columns + tile.first_column + producer * kSwizzleValues;
    const Position<int> tap = tap_at(p, tap_index);
    unsigned short offsets[3];
    UNROLL for (int i = 0; i < 3; ++i) offsets[i] = tap.at[i] * p.axes[i].offset_step;
#pragma unroll 1
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, ring.advance()) {
      const Position<int> pixel = pixel_at(p, step * kStageDepth);
      int corner[3];
      UNROLL for (int i = 0; i < 3; ++i) corner[i] = pixel.at[i] * p.axes[i].pixel_step + p.axes[i].first_corner;
      const Barrier filled = ring.claim((loads_x + loads_y) * kSlabBytes);
      const u32 slab = ring.shared.a(ring.stage, producer), box = ring.shared.b(ring.stage) + producer * kSlabBytes;
      if (loads_x) tma::load_im2col<kSpatialAxes>(slab, x, filled, x_channel, pixel.lead, corner, offsets);
      if (loads_y) tma::load_im2col<kSpatialAxes>(box, y, filled, y_channel, pixel.lead, pixel.at, {0, 0, 0});
    }
  }
}

__device__ inline void store_gradient(const Sm90Params& p, i64 offset, float sum) {
  Out& out = reinterpret_cast<Out*>(p.out.data)[offset];
  out = Out(p.accumulates ? sum + float(out) : sum);
}

__device__ inline void consume(const Sm90Params& p, Ring& ring, int consumer) {
  const i64 filter_size = i64(p.tap_count) * p.a_channels;
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile tile(p, index);
    Sums sums;
    multiply(ring, consumer, tile.steps, sums);
    const int first_column = tile.first_column + column_in_block(), columns = p.columns - first_column;
    const i64 first_filter = i64(tile.group) * p.columns + first_column;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      i64 tap = tile.first_slab + consumer * kSlabs + slab;
      const int first_channel = peel(tap, p.channel_chunks) * kSwizzleValues + row_in_slab();
      const auto for_each_sum = [&](const auto& store) {
        UNROLL for (int i = 0; i < kTileColumns / 2; ++i) {
          const int row = i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
          if (first_channel + row < p.a_channels && column < columns) store(row, column, sums[slab][i]);
        }
      };
      if (tap >= p.tap_count) continue;
      if constexpr (kIsSplit) {
        const i64 filter = tile.split * p.groups.divisor * p.columns + first_filter;
        float* first = p.partials + filter * filter_size + tap * p.a_channels + first_channel;
        for_each_sum([&](int row, int column, float sum) { first[column * filter_size + row] = sum; });
      } else {
        const i64 first =
            first_filter * p.out.stride[0] + first_channel * p.out.stride[1] + tap_at(p, tap).spatial_offset_in(p.out);
        for_each_sum([&](int row, int column, float sum) {
          store_gradient(p, first + column * p.out.stride[0] + row * p.out.stride[1], sum);
        });
      }
    }
  }
}

SM90_KERNEL sm90_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y,
                      const __grid_constant__ Sm90Params p) {
  run_pipeline<kProducers>(
      x, y, [&](Ring& ring, int producer) { produce(p, x, y, ring, producer); },
      [&](Ring& ring, int consumer) { consume(p, ring, consumer); });
}

extern "C" __global__ void sm90_reduce(const __grid_constant__ Sm90Params p) {
  const i64 cells = p.groups.divisor * p.columns * p.tap_count * p.a_channels;
  const i64 cell = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (cell >= cells) return;
  float sum = 0;
#pragma unroll 16
  for (int split = 0; split < p.splits; ++split) sum += p.partials[split * cells + cell];
  i64 tap = cell;
  const i64 channel = peel(tap, p.filter_channels);
  store_gradient(p, tap_at(p, tap).offset_in(p.out) + channel * p.out.stride[1], sum);
}

}  // namespace convprim
