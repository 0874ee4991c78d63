// cuda:sm90: a persistent forward kernel. One producer thread streams tiles of im2col(x) and of the weights into a ring
// of stages by TMA, and each consumer warpgroup multiplies its share of a tile's pixels with wgmma.
//
// Given by gpu/sources.py: Out; Chain; kSpatialAxes; kConsumers, kSlabs, kTileChannels and kStages; kStoresByTma; and
// multiply_add(), the wgmma of this type and width.
#include "epilogue.cuh"
#include "hopper.cuh"

namespace convprim {

constexpr int kWarpgroup = 128;
constexpr int kSlabPixels = 64;  // the rows of one wgmma; a consumer has kSlabs of them
constexpr int kTilePixels = kConsumers * kSlabs * kSlabPixels;
constexpr int kStageDepth = kSwizzleBytes / 2, kInstructionDepth = 16;
constexpr int kChunkChannels = kSwizzleBytes / 2;  // the epilogue takes a slab in chunks this wide
constexpr int kSlabBytes = kSlabPixels * kSwizzleBytes;
constexpr int kPixelBytes = kTilePixels * kSwizzleBytes, kStageBytes = kPixelBytes + kTileChannels * kSwizzleBytes;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kConsumerRegisters = kConsumers == 3 ? 160 : 232;

// conf/cuda_sm90.py adds up the same parts.
struct SharedLayout {
  u32 base;

  __device__ u32 pixels(int stage) const { return base + stage * kStageBytes; }
  __device__ u32 weights(int stage) const { return pixels(stage) + kPixelBytes; }
  __device__ u32 outbox(int consumer, int turn) const { return pixels(kStages) + (consumer * 2 + turn) * kSlabBytes; }
  __device__ Barrier filled(int stage) const { return {outbox(kStoresByTma ? kConsumers : 0, 0) + 8 * stage}; }
  __device__ Barrier drained(int stage) const { return filled(kStages + stage); }
};

struct RingCursor {
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

struct Tile {
  int first_pixel, group, first_channel;  // the channel counts within the group

  __device__ Tile(const Sm90Params& p, i64 index) {
    first_channel = peel(index, p.column_tiles) * kTileChannels;
    group = peel(index, p.groups);
    first_pixel = index * kTilePixels;
  }
};

__device__ inline Position<int> pixel_at(const Sm90Params& p, int index) {
  return Position<int>::of_pixel(index, p.out_size[0], p.out_size[1], p.out_size[2]);
}

__device__ inline void produce(const Sm90Params& p, const TensorMap& x, const TensorMap& weights, SharedLayout shared) {
  RingCursor ring;
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile tile(p, index);
    const Position<int> pixel = pixel_at(p, tile.first_pixel);
    int corner[3];
    UNROLL for (int i = 0; i < 3; ++i) corner[i] = pixel.at[i] * p.stride[i] - p.pad[i];
    const int filter = tile.group * p.y_channels + tile.first_channel;
    int tap = 0;
#pragma unroll 1
    for (int d = 0; d < (kSpatialAxes > 2 ? p.taps[0] : 1); ++d) {
#pragma unroll 1
      for (int h = 0; h < (kSpatialAxes > 1 ? p.taps[1] : 1); ++h) {
#pragma unroll 1
        for (int w = 0; w < p.taps[2]; ++w, ++tap) {
          using Offset = unsigned short;
          const Offset offsets[] = {Offset(d * p.dilation[0]), Offset(h * p.dilation[1]), Offset(w * p.dilation[2])};
#pragma unroll 1
          for (int channel = 0; channel < p.x_channels; channel += kStageDepth, ring.advance()) {
            const Barrier filled = shared.filled(ring.stage);
            shared.drained(ring.stage).wait(ring.parity ^ 1);
            filled.arrive_expecting(kStageBytes);
            tma::load_im2col<kSpatialAxes>(shared.pixels(ring.stage), x, filled, tile.group * p.x_channels + channel,
                                           pixel.lead, corner, offsets);
            tma::load(shared.weights(ring.stage), weights, filled, channel, tap, filter);
          }
        }
      }
    }
  }
}

// A thread's 32 sums of one chunk: for each of 8 column blocks, a pair of channels in one row and in the row 8 below.
struct Chunk {
  static constexpr int kValues = kChunkChannels / 2, kBlocks = kChunkChannels / 8;
  const Sm90Params& p;
  int first_pixel, group, first_channel;  // this thread's

  __device__ int pixel(int half) const { return first_pixel + 8 * half; }
  __device__ int channel(int block) const { return first_channel + 8 * block; }

  template <class T, bool kByPixel>
  __device__ T* row(const DeviceTensor& tensor, int half) const {
    const i64 offset = kByPixel ? pixel_at(p, lesser(pixel(half), p.pixels - 1)).offset_in(tensor) : 0;
    return reinterpret_cast<T*>(tensor.data) + offset + i64(group) * p.y_channels * tensor.stride[1];
  }

  // Sums beyond the output's edge are given the last element's operand, and are never stored.
  template <class T, bool kByPixel, class Body>
  __device__ void for_each(const DeviceTensor& operand, const Body& body) const {
    UNROLL for (int half = 0; half < (kByPixel ? 2 : 1); ++half) {
      const T* values = row<const T, kByPixel>(operand, half);
      Pack<T, 2> pairs[kBlocks];
      if (operand.takes_vectors) {
        UNROLL for (int block = 0; block < kBlocks; ++block) {
          pairs[block] = *reinterpret_cast<const Pack<T, 2>*>(values + lesser(channel(block), p.y_channels - 2));
        }
      } else {
        UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
          pairs[i / 2].at[i % 2] = values[lesser(channel(i / 2) + i % 2, p.y_channels - 1) * operand.stride[1]];
        }
      }
      UNROLL for (int i = 0; i < kValues; ++i) {
        if (!kByPixel || i / 2 % 2 == half) body(i, pairs[i / 4].at[i % 2]);
      }
    }
  }

  __device__ void store_by_element(const float (&sums)[kValues]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (pixel(half) >= p.pixels) continue;
      Out* values = row<Out, true>(p.out, half);
      UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
        const int at = channel(i / 2) + i % 2;
        if (at < p.y_channels) values[at * p.out.stride[1]] = Out(sums[i / 2 * 4 + half * 2 + i % 2]);
      }
    }
  }
};

// Rounds a chunk into shared memory and has TMA write it out. Two buffers alternate, so that one can be filled while
// TMA reads the other.
struct Outbox {
  SharedLayout shared;
  int consumer, thread;
  int turn = 0;

  template <class T>
  __device__ void send(const float (&sums)[Chunk::kValues], const TensorMap& y, int channel, int group, int pixel) {
    const u32 buffer = shared.outbox(consumer, turn ^= 1);
    if (thread == 0) tma::wait_for_store_reads<1>();
    sync_warpgroup(1 + consumer);
    UNROLL for (int square = 0; square < Chunk::kValues / 8; ++square) {
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] =
          round_pair(T{}, sums[square * 8 + 2 * i], sums[square * 8 + 2 * i + 1]);
      store_matrices(swizzled(buffer, thread / 32 * 16 + thread % 16, square * 2 + thread % 32 / 16), pairs);
    }
    fence_for_tma();
    sync_warpgroup(1 + consumer);
    if (thread == 0) tma::store(y, buffer, channel, group, pixel);
  }
};

using Sums = float[kSlabs][kTileChannels / 2];

__device__ inline void multiply(SharedLayout shared, RingCursor& ring, int consumer, int steps, Sums& sums) {
  const bool signals = threadIdx.x % 32 == 0;
  int previous = 0;
  for (int step = 0; step < steps; ++step) {
    shared.filled(ring.stage).wait(ring.parity);
    const u64 pixels = wgmma::descriptor(shared.pixels(ring.stage) + consumer * kSlabs * kSlabBytes);
    const u64 weights = wgmma::descriptor(shared.weights(ring.stage));
    wgmma::fence();
    UNROLL for (int k = 0; k < kStageDepth / kInstructionDepth; ++k) {
      // A descriptor counts in 16 bytes.
      const int along = k * kInstructionDepth * 2 / 16;
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_add(sums[slab], pixels + slab * kSlabBytes / 16 + along, weights + along, step > 0 || k > 0);
      }
    }
    wgmma::commit();
    wgmma::wait<1>();
    if (step > 0 && signals) shared.drained(previous).arrive();
    previous = ring.stage;
    ring.advance();
  }
  wgmma::wait<0>();
  if (signals) shared.drained(previous).arrive();
  UNROLL for (int i = 0; i < kSlabs * kTileChannels / 2; ++i) wgmma::pin(sums[i % kSlabs][i / kSlabs]);
}

template <class T>
__device__ inline void consume(const Sm90Params& p, const Chain::Params& chain, const TensorMap& y, SharedLayout shared,
                               int consumer) {
  const int thread = threadIdx.x % kWarpgroup;
  const int steps = p.taps[0] * p.taps[1] * p.taps[2] * ((p.x_channels + kStageDepth - 1) / kStageDepth);
  RingCursor ring;
  Outbox outbox{shared, consumer, thread};
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    Sums sums;
    multiply(shared, ring, consumer, steps, sums);
    const Tile tile(p, index);
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int part = 0; part < kTileChannels / kChunkChannels; ++part) {
        const int pixel = tile.first_pixel + (consumer * kSlabs + slab) * kSlabPixels;
        const int channel = tile.first_channel + part * kChunkChannels;
        if (pixel >= p.pixels || channel >= p.y_channels) continue;
        const Chunk chunk{p, pixel + thread / 32 * 16 + thread % 32 / 4, tile.group, channel + thread % 4 * 2};
        float values[Chunk::kValues];
        UNROLL for (int i = 0; i < Chunk::kValues; ++i) values[i] = sums[slab][part * Chunk::kValues + i];
        Chain::apply(values, chain, chunk);
        if constexpr (kStoresByTma) {
          outbox.send<T>(values, y, channel, tile.group, pixel);
        } else {
          chunk.store_by_element(values);
        }
      }
    }
  }
  if (kStoresByTma && thread == 0) tma::wait_for_store_reads<0>();
}

extern "C" __global__ void __launch_bounds__((1 + kConsumers) * kWarpgroup, 1)
    sm90_forward(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
                 const __grid_constant__ TensorMap y, const __grid_constant__ Sm90Params p,
                 const __grid_constant__ Chain::Params chain) {
  extern __shared__ char memory[];
  constexpr u32 kAlignment = kSwizzleRows * kSwizzleBytes;
  const SharedLayout shared{(u32(__cvta_generic_to_shared(memory)) + kAlignment - 1) / kAlignment * kAlignment};
  if (threadIdx.x == 0) {
    tma::prefetch(x);
    tma::prefetch(weights);
    if (kStoresByTma) tma::prefetch(y);
    for (int stage = 0; stage < kStages; ++stage) {
      shared.filled(stage).init(1);
      shared.drained(stage).init(kConsumers * kWarpgroup / 32);
    }
    fence_for_tma();
  }
  __syncthreads();

  // The shuffle tells the compiler that the whole warp agrees.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    if constexpr (kConsumers > 1) lower_register_limit<kProducerRegisters>();
    if (threadIdx.x == 0) produce(p, x, weights, shared);
  } else {
    if constexpr (kConsumers > 1) raise_register_limit<kConsumerRegisters>();
    consume<Out>(p, chain, y, shared, warpgroup - 1);
  }
}

}  // namespace convprim
