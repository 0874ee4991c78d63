// cuda:sm90's forward and backward-data: rows are pixels of the output, and depth is (tap, channel of the input).
// Strided backward-data is one dense product for each phase of the stride. Also given by gpu/sources.py: Chain and
// kHasPhases.
#include "sm90_pipeline.cuh"

namespace convprim {

struct Tile {
  int first_pixel, group, first_channel;  // the channel counts within the group
  int phase[3] = {};

  __device__ Tile(const Sm90Params& p, int number) {
    i64 index = number;
    first_channel = peel(index, p.column_tiles) * kTileColumns;
    group = peel(index, p.groups);
    if constexpr (kHasPhases) {
      // Phases differ in length. Rotating them from wave to wave gives each block its share of the long ones.
      i64 phases = peel(index, p.phases);
      phases += int(index * p.phases.divisor * p.groups.divisor * p.column_tiles.divisor) / gridDim.x;
      UNROLL for (int i = 2; i >= 0; --i) phase[i] = peel(phases, p.axes[i].phases);
    }
    first_pixel = index * kTileRows;
  }
  __device__ const Sm90Taps& taps(const Sm90Params& p, int axis) const { return p.axes[axis].taps[phase[axis]]; }
  __device__ int steps(const Sm90Params& p) const {
    return taps(p, 0).count * taps(p, 1).count * taps(p, 2).count * p.channel_chunks.divisor;
  }
};

__device__ inline void produce(const Sm90Params& p, const TensorMap& image, const TensorMap& weights, Ring& ring) {
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile tile(p, index);
    const Position<int> pixel = pixel_at(p, tile.first_pixel);
    int corner[3];
    UNROLL for (int i = 0; i < 3; ++i) corner[i] = pixel.at[i] * p.axes[i].pixel_step + p.axes[i].first_corner;
    const int filter = tile.group * p.columns + tile.first_channel;
    const auto for_each_tap = [&](int axis, int outer_tap, const auto& body) {
      if (axis < 3 - kSpatialAxes) return body(0, 0);
      const Sm90Axis& along = p.axes[axis];
      const Sm90Taps& taps = tile.taps(p, axis);
#pragma unroll 1
      for (int t = 0; t < taps.count; ++t) {
        body(outer_tap * along.filter_taps.divisor + taps.first + t * along.tap_step,
             taps.first_offset + t * along.offset_step);
      }
    };
    using Offset = unsigned short;
    for_each_tap(0, 0, [&](int plane, Offset d) {
      for_each_tap(1, plane, [&](int row, Offset h) {
        for_each_tap(2, row, [&](int tap, Offset w) {
#pragma unroll 1
          for (int channel = 0; channel < p.a_channels; channel += kStageDepth, ring.advance()) {
            const Barrier filled = ring.claim(kStageBytes);
            tma::load_im2col<kSpatialAxes>(ring.shared.a(ring.stage), image, filled,
                                           tile.group * p.a_channels + channel, pixel.lead, corner, {d, h, w});
            tma::load(ring.shared.b(ring.stage), weights, filled, channel, tap, filter);
          }
        });
      });
    });
  }
}

// Where one row of a tile lies in the output. A row beyond the edge is moved onto it, so that it can still be read.
struct OutPixel : Position<int> {
  bool exists;

  __device__ OutPixel(const Sm90Params& p, const Tile& tile, int pixel)
      : Position(pixel_at(p, lesser(pixel, p.pixels - 1))), exists(pixel < p.pixels) {
    UNROLL for (int i = 0; kHasPhases && i < 3; ++i) {
      const int place = at[i] * p.axes[i].out_step + tile.phase[i];
      exists &= place < p.axes[i].out_size;
      at[i] = lesser(place, p.axes[i].out_size - 1);
    }
  }
};

// A thread's sums in 64 columns of one slab.
struct Chunk {
  static constexpr int kValues = kSwizzleValues / 2, kBlocks = kSwizzleValues / 8;
  const Sm90Params& p;
  const Tile& tile;
  int first_pixel, first_channel;

  __device__ OutPixel pixel(int half) const { return {p, tile, first_pixel + row_in_slab() + 8 * half}; }
  __device__ int channel(int block) const { return first_channel + column_in_block() + 8 * block; }

  template <class T>
  __device__ T* group_start(const DeviceTensor& tensor) const {
    return reinterpret_cast<T*>(tensor.data) + i64(tile.group) * p.columns * tensor.stride[1];
  }

  // Sums beyond the output's edge are given the last element's operand, and are never stored.
  template <class T, bool kByPixel, class Body>
  __device__ void for_each(const DeviceTensor& operand, const Body& body) const {
    UNROLL for (int half = 0; half < (kByPixel ? 2 : 1); ++half) {
      const T* values = group_start<const T>(operand) + (kByPixel ? pixel(half).offset_in(operand) : 0);
      Pack<T, 2> pairs[kBlocks];
      if (operand.takes_vectors) {
        UNROLL for (int block = 0; block < kBlocks; ++block) {
          pairs[block] = *reinterpret_cast<const Pack<T, 2>*>(values + lesser(channel(block), p.columns - 2));
        }
      } else {
        UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
          pairs[i / 2].at[i % 2] = values[lesser(channel(i / 2) + i % 2, p.columns - 1) * operand.stride[1]];
        }
      }
      UNROLL for (int i = 0; i < kValues; ++i) {
        if (!kByPixel || i / 2 % 2 == half) body(i, pairs[i / 4].at[i % 2]);
      }
    }
  }

  __device__ void store_by_element(const float (&sums)[kValues]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const OutPixel place = pixel(half);
      Out* values = group_start<Out>(p.out) + place.offset_in(p.out);
      UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
        const int at = channel(i / 2) + i % 2;
        if (place.exists && at < p.columns) values[at * p.out.stride[1]] = Out(sums[i / 2 * 4 + half * 2 + i % 2]);
      }
    }
  }
};

// Rounds a chunk into shared memory, from where it leaves in whole lines.
template <class T>
struct Outbox {
  static constexpr int kLinesPerLane = 4;
  SharedLayout shared;
  int consumer, turn = 0;
  i64 line_offsets[kLinesPerLane];

  __device__ static int line(int i) { return threadIdx.x % kWarpgroup / 32 * 16 + i * 4 + threadIdx.x % 32 / 8; }

  __device__ static void fill(u32 buffer, const float (&sums)[Chunk::kValues]) {
    const int thread = threadIdx.x % kWarpgroup;
    UNROLL for (int square = 0; square < Chunk::kValues / 8; ++square) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] =
          round_pair(T{}, sums[square * 8 + 2 * i], sums[square * 8 + 2 * i + 1]);
      store_matrices(swizzled(buffer, thread / 32 * 16 + thread % 16, square * 2 + thread % 32 / 16), pairs);
    }
  }

  // Two buffers alternate, so that one can be filled while TMA reads the other.
  __device__ void send_by_tma(const float (&sums)[Chunk::kValues], const Chunk& chunk, const TensorMap& out) {
    const bool leads = threadIdx.x % kWarpgroup == 0;
    const u32 buffer = shared.outbox(consumer, turn ^= 1);
    if (leads) tma::wait_for_store_reads<1>();
    sync_warpgroup(1 + consumer);
    fill(buffer, sums);
    fence_for_tma();
    sync_warpgroup(1 + consumer);
    if (leads) tma::store(out, buffer, chunk.first_channel, chunk.tile.group, chunk.first_pixel);
  }

  // A phase's pixels are not evenly spaced, so each warp writes its own lines.
  __device__ void send_by_lines(const float (&sums)[Chunk::kValues], const Chunk& chunk, bool starts_slab) {
    const Sm90Params& p = chunk.p;
    UNROLL for (int i = 0; starts_slab && i < kLinesPerLane; ++i) {
      const OutPixel place(p, chunk.tile, chunk.first_pixel + line(i));
      line_offsets[i] = place.exists ? place.offset_in(p.out) : -1;
    }
    const u32 buffer = shared.outbox(consumer, 0);
    const int piece = threadIdx.x % 8, channel = chunk.first_channel + piece * 8;
    __syncwarp();
    fill(buffer, sums);
    __syncwarp();
    UNROLL for (int i = 0; i < kLinesPerLane; ++i) {
      const Pack<u32, 4> values = load_shared(swizzled(buffer, line(i), piece));
      T* target = chunk.group_start<T>(p.out) + line_offsets[i] + channel;
      if (line_offsets[i] >= 0 && channel < p.columns) *reinterpret_cast<Pack<u32, 4>*>(target) = values;
    }
  }
};

template <class T>
__device__ inline void consume(const Sm90Params& p, const Chain::Params& chain, const TensorMap& out, Ring& ring,
                               int consumer) {
  Outbox<T> outbox{ring.shared, consumer};
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile tile(p, index);
    const int steps = tile.steps(p);
    const bool is_reached = !kHasPhases || steps > 0;
    Sums sums;
    if (is_reached) multiply(ring, consumer, steps, sums);
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int part = 0; part < kTileColumns / kSwizzleValues; ++part) {
        const Chunk chunk{p, tile, tile.first_pixel + (consumer * kSlabs + slab) * kSlabRows,
                          tile.first_channel + part * kSwizzleValues};
        if (chunk.first_pixel >= p.pixels || chunk.first_channel >= p.columns) continue;
        float values[Chunk::kValues];
        UNROLL for (int i = 0; i < Chunk::kValues; ++i) values[i] =
            is_reached ? sums[slab][part * Chunk::kValues + i] : 0;
        Chain::apply(values, chain, chunk);
        if constexpr (kStore == Store::by_tma) outbox.send_by_tma(values, chunk, out);
        if constexpr (kStore == Store::by_lines) outbox.send_by_lines(values, chunk, part == 0);
        if constexpr (kStore == Store::by_element) chunk.store_by_element(values);
      }
    }
  }
  if (kStore == Store::by_tma && threadIdx.x % kWarpgroup == 0) tma::wait_for_store_reads<0>();
}

SM90_KERNEL sm90_gemm(const __grid_constant__ TensorMap image, const __grid_constant__ TensorMap weights,
                      const __grid_constant__ TensorMap out, const __grid_constant__ Sm90Params p,
                      const __grid_constant__ Chain::Params chain) {
  if (kStore == Store::by_tma && threadIdx.x == 32) tma::prefetch(out);
  run_pipeline<1>(
      image, weights, [&](Ring& ring, int) { produce(p, image, weights, ring); },
      [&](Ring& ring, int consumer) { consume<Out>(p, chain, out, ring, consumer); });
}

}  // namespace convprim
