// cuda:sm90's forward and backward-data: rows are pixels of the output, and depth is (tap, channel of the input).
// Strided backward-data is one dense product for each phase of the stride. Also given by builder.py: Chain and
// kHasPhases.
#include "convprim_gpu/common/epilogue.cuh"
#include "convprim_gpu/common/plain_sums.cuh"
#include "convprim_gpu/sm90/sm90_copies.cuh"
#include "convprim_gpu/sm90/sm90_output.cuh"
#include "convprim_gpu/sm90/sm90_zero_points.cuh"

// TMA is slow to write zeros, so the last tile loads only its own columns. What lies past them reaches no result.
class WeightLoader {
 public:
  __device__ WeightLoader(const Sm90Params& p, const TensorMap& whole, const TensorMap& last)
      : p_(p), whole_(whole), last_(last) {}

  // Claims the stage, and returns the barrier that the image's load must complete on too.
  __device__ Barrier load(const Ring& ring, const Tile& tile, int channel, int tap) {
    if (p_.laps && (has_filled_ring_ |= ring.parity)) return ring.claim(kImageBytes);
    const bool is_last = tile.first_channel + kTileColumns >= p_.columns;
    const Barrier filled =
        ring.claim(kImageBytes + kBPlanes * (is_last ? p_.last_columns : kTileColumns) * kBLineBytes);
    UNROLL for (int plane = 0; plane < kBPlanes; ++plane) {
      const int limb = plane % kPlanes, own_tap = tap + plane / kPlanes * p_.axes[2].tap_step;
      tma::load(ring.shared.b(ring.stage, plane), is_last ? last_ : whole_, filled,
                channel * kPlanes + limb * kStageDepth, own_tap, tile.group * p_.columns + tile.first_channel);
    }
    return filled;
  }

 private:
  static constexpr int kImageBytes = kCopies ? 0 : kABytes;  // that TMA loads
  const Sm90Params& p_;
  const TensorMap &whole_, &last_;
  bool has_filled_ring_ = false;
};

// Gives `load` the first channel of each chunk that this block sums, and a stage of its own.
template <class Load>
__device__ inline void for_each_chunk(const Sm90Params& p, Ring& ring, const Load& load) {
  const Span chunks = own_chunks(p);
#pragma unroll 1
  for (int chunk = chunks.first; chunk < chunks.first + chunks.count; ++chunk, ring.advance())
    load(chunk * kStageDepth);
}

// Under kPlanar.
constexpr int kLinePixels = kWholeLineBytes / sizeof(A), kSlabBoxes = (kSlabRows + kLinePixels - 1) / kLinePixels;

__device__ inline void produce_planes(const Sm90Params& p, const TensorMap& image, WeightLoader& weights, Ring& ring) {
  for_each_tile(p, [&](const Tile& tile) {
    PlanePlace slabs[kTileSlabs];
    UNROLL for (int i = 0; i < kTileSlabs; ++i) slabs[i] = PlanePlace::of(p, tile.first_pixel + i * kSlabRows);
    for_each_chunk(p, ring, [&](int channel) {
      const Barrier filled = weights.load(ring, tile, channel, 0);
      UNROLL for (int box = 0; box < kTileSlabs * kSlabBoxes; ++box) {
        const PlanePlace& slab = slabs[box / kSlabBoxes];
        tma::load(ring.shared.a(ring.stage) + box * kBoxBytes, image, filled,
                  slab.pixel + box % kSlabBoxes * kLinePixels, channel, slab.sample);
      }
    });
  });
}

__device__ inline void produce_by_copies(const Sm90Params& p, WeightLoader& weights, Ring& ring) {
  constexpr int kBoxPixels = kPlanar ? kLinePixels : kSlabRows;
  static_assert(!kCopies || kTileRows / kBoxPixels * kCopiedBoxBytes == kABytes);
  for_each_tile(p, [&](const Tile& tile) {
    for_each_chunk(p, ring, [&](int channel) {
      ring.wait_until_free();
      if (threadIdx.x == 0) weights.load(ring, tile, channel, 0);
#pragma unroll 1
      for (int box = 0; box < kTileRows / kBoxPixels; ++box) {
        copy_box(p, ring.shared.a(ring.stage) + box * kCopiedBoxBytes, kBackward ? p.plain.y : p.plain.x,
                 tile.first_pixel + box * kBoxPixels, channel, p.a_channels);
      }
      ring.shared.filled(ring.stage).arrive_after_copies();
    });
  });
}

__device__ inline void produce_windows(const Sm90Params& p, const TensorMap& image, WeightLoader& weights, Ring& ring) {
  for_each_tile(p, [&](const Tile& tile) {
    const Position<int> pixel = pixel_at(p, tile.first_pixel);
    int corner[3];
    UNROLL for (int i = 0; i < 3; ++i) corner[i] = corner_of(p.axes[i], pixel.at[i]);
    const auto for_each_tap = [&](int axis, int outer_tap, const auto& body) {
      if (axis < 3 - kSpatialAxes) return body(0, 0);
      const Sm90Axis& along = p.axes[axis];
      const Sm90Taps& taps = tile.taps(p, axis);
#pragma unroll 1
      for (int t = 0; t < taps.number; t += axis == 2 ? kSlidingTaps : 1) {
        body(outer_tap * along.filter_taps.divisor + taps.first + t * along.tap_step,
             kSlides && axis == 2 ? 0 : taps.first_offset + t * along.offset_step);
      }
    };
    using Offset = unsigned short;
    for_each_tap(0, 0, [&](int plane, Offset d) {
      for_each_tap(1, plane, [&](int row, Offset h) {
        for_each_tap(2, row, [&](int tap, Offset w) {
          for_each_chunk(p, ring, [&](int channel) {
            const int in_image = tile.group * p.a_channels + channel;
            const Barrier filled = weights.load(ring, tile, channel, tap);
            const u32 a = ring.shared.a(ring.stage);
            if (p.a_is_matrix) {
              tma::load(a, image, filled, in_image, 0, tile.first_pixel);
            } else {
              tma::load_im2col<kSpatialAxes>(a, image, filled, in_image, pixel.lead, corner, {d, h, w});
            }
          });
        });
      });
    });
  });
}

// A thread reads eight adjacent channels of its rows, four for each instruction, and split_weights orders B to match.
// Planes are read in wgmma's own order, which spreads a warp over all the banks.
__device__ inline Pack<float, 8> read_pairs(u32 slab, int instruction) {
  Pack<float, 8> pairs;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = row_in_slab() + 8 * half;
    Pack<float, 4> four;
    if constexpr (kPlanar) {
      const u32 box = slab + row / kLinePixels * kBoxBytes + row % 4 * sizeof(float);
      UNROLL for (int i = 0; i < 4; ++i) {
        const int channel = instruction * kInstructionDepth + column_in_block() + i / 2 * 8 + i % 2;
        four.at[i] = load_shared<float>(swizzled<128>(box, channel, row % kLinePixels / 4));
      }
    } else {
      four = load_shared<Pack<float, 4>>(swizzled<128>(slab, row, column_in_block() + instruction));
    }
    UNROLL for (int i = 0; i < 4; ++i) pairs.at[i / 2 * 4 + half * 2 + i % 2] = four.at[i];
  }
  return pairs;
}

// Writes [column][tap][stage][limb][kStageDepth], two values to a thread.
__device__ inline void split_weights(const Sm90Params& p) {
  constexpr int kWords = kStageDepth / 2;
  const DeviceTensor& weights = p.plain.weights;
  const i64 stage = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kWords;
  const int word = threadIdx.x % kWords;
  i64 index = stage;
  const int channel = peel(index, p.channel_chunks) * kStageDepth + (kPlanar ? 2 * word : word % 4 * 8 + word / 4 * 2);
  const Position<int> tap = tap_at(p, index);
  if (tap.lead >= p.groups.divisor * p.columns) return;
  const int group = int(tap.lead) / p.columns, column = int(tap.lead) % p.columns;
  const float* line = reinterpret_cast<const float*>(weights.data) + tap.spatial_offset_in(weights) +
                      group * p.plain.y_channels * weights.stride[0] + column * weights.stride[kBackward];
  const auto value = [&](int at) { return at < p.a_channels ? line[at * weights.stride[!kBackward]] : 0; };
  const Limbs limbs = split_pair(value(channel), value(channel + 1));
  UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
    static_cast<u32*>(p.derived_weights)[(stage * kPlanes + plane) * kWords + word] = limbs.at[plane];
  }
}

extern "C" __global__ void derive_weights(const __grid_constant__ Sm90Params p) {
  if constexpr (kLimbs > 0) split_weights(p);
  if constexpr (kSame<Sum, u32>) sum_taps(p);
}

__device__ inline void correct_doubtful(float (&sums)[Chunk::kValues], const Chunk& chunk) {
  u32 doubtful = 0;
  UNROLL for (int i = 0; i < Chunk::kValues; ++i) doubtful |= is_doubtful(sums[i]) << i;
#pragma unroll 1
  for (; doubtful; doubtful &= doubtful - 1) {
    const int own = __ffs(doubtful) - 1, column = chunk.channel(own / 4) + own % 2;
    const OutPixel pixel = chunk.pixel(own / 2 % 2);
    float sum = 0;
    if (pixel.exists && column < chunk.p.columns) correct(chunk.p.plain, pixel, chunk.tile.group, column, true, sum);
    UNROLL for (int i = 0; i < Chunk::kValues; ++i) sums[i] = i == own ? sum : sums[i];
  }
  __syncwarp();
}

template <class Sum>
__device__ inline void consume(const Sm90Params& p, const Chain::Params& chain, const TensorMap& out, Ring& ring,
                               int consumer) {
  constexpr bool kIsQuantised = kSame<Sum, u32>;
  Outbox<Out> outbox{ring.shared, consumer};
  for_each_tile(p, [&](const Tile& tile) {
    const int steps = tile.steps(p);
    const bool is_reached = kLimbs || !kHasPhases || steps > 0;
    Sum sums[kSlabs][kTileColumns / 2];
    ZeroPoints zero_points{chain.quant};
    if constexpr (kLimbs > 0) {
      multiply_limbs(ring, consumer, steps, sums, [](u32 slab, int k) { return read_pairs(slab, k); });
    } else if (is_reached) {
      multiply_tiles(p, ring, consumer, steps, sums, [&](u32 slabs) {
        if (kIsQuantised) zero_points.add_stage(p, slabs);
      });
    }
    if (!gather_shares(ring.shared, consumer, sums)) return;
    // Copies of a long epilogue would be slow to compile, and would not fit the instruction cache.
    constexpr int kParts = kTileColumns / kChunkColumns, kChunks = kSlabs * kParts;
    constexpr int kUnrolled = kIsQuantised || kLimbs || Chain::kLength > 1 ? 1 : kChunks;
#pragma unroll kUnrolled
    for (int index = 0; index < kChunks; ++index) {
      const int slab = index / kParts, part = index % kParts;
      const Chunk chunk{p, tile, tile.first_pixel + (consumer * kSlabs + slab) * kSlabRows,
                        tile.first_channel + part * kChunkColumns};
      if (chunk.first_pixel >= p.pixels || chunk.first_channel >= p.columns) continue;
      Sum values[Chunk::kValues];
      if (!is_reached) {
        UNROLL for (Sum& value : values) value = 0;
      }
      UNROLL for (int held = 0; held < kChunks; ++held) {
        if (held != index || !is_reached) continue;
        UNROLL for (int i = 0; i < Chunk::kValues; ++i) {
          // Pinning keeps this a branch, where selecting would cost an instruction for every sum of the tile.
          wgmma::pin(values[i] = sums[held / kParts][held % kParts * Chunk::kValues + i]);
        }
      }
      if constexpr (kIsQuantised) zero_points.subtract(values, chunk, slab);
      if constexpr (kLimbs > 0) {
        UNROLL for (Sum& value : values) value = without_lift(value);
        correct_doubtful(values, chunk);
      }
      const auto results = finish<Out, Chain>(values, chain, chunk);
      if constexpr (kStore == Store::by_tma) outbox.send_by_tma(results, chunk, out);
      if constexpr (kStore == Store::by_lines) outbox.send_by_lines(results, chunk, part == 0);
      if constexpr (kStore == Store::by_runs) outbox.send_by_runs(results, chunk);
      if constexpr (kStore == Store::by_planes) outbox.send_by_planes(results, chunk, part == 0);
      if constexpr (kStore == Store::by_element) chunk.store_by_element(results);
    }
  });
  if ((kStore == Store::by_tma || kStore == Store::by_runs) && outbox.sends()) tma::wait_for_store_reads<0>();
}

SM90_KERNEL sm90_gemm(const __grid_constant__ TensorMap image, const __grid_constant__ TensorMap weights,
                      const __grid_constant__ TensorMap last_weights, const __grid_constant__ TensorMap out,
                      const __grid_constant__ Sm90Params p, const __grid_constant__ Chain::Params chain) {
  if (kStore == Store::by_tma && threadIdx.x == 32) tma::prefetch(out);
  if (threadIdx.x == 64) tma::prefetch(last_weights);
  const auto produce = [&](Ring& ring, int) {
    WeightLoader loader(p, weights, last_weights);
    if constexpr (kCopies) return produce_by_copies(p, loader, ring);
    kPlanar ? produce_planes(p, image, loader, ring) : produce_windows(p, image, loader, ring);
  };
  run_pipeline<1>(
      image, weights, produce, [](Ring&) {},
      [&](Ring& ring, int consumer) { consume<Sum>(p, chain, out, ring, consumer); });
}
