// The pipeline of every cuda:sm90 kernel. It is persistent: producer threads stream tiles into a ring of stages by TMA,
// and each consumer warpgroup multiplies its slabs of A by the whole of B with wgmma. Where float32 is split into
// limbs, the consumers split A in their registers, and B's limbs wait in the stage.
//
// Given by builder.py: kPass; the types A, B, Out and Sum; kSpatialAxes; kConsumers, kSlabs, kTileColumns,
// kStageDepth, kStages and kPlannedStageBytes; kStore; kSlides; kPlanar, under which a pointwise layer reads
// channels-first images in place; kCopyBytes, if threads load the images and not TMA; kSplitsB, under which one more
// warpgroup splits B; kADepthAcrossLines and kBDepthAcrossLines, where a line of an image's tile is one pixel's
// channels, or under kPlanar one channel's pixels; kShares, the blocks of a cluster, which share out one tile's depth;
// kPaired, under which the two blocks of a cluster take neighbouring rows, and each loads half of B for both; and
// multiply_add(), the wgmma of this type and width.
#pragma once

#include "convprim_gpu/common/ampere.cuh"
#include "convprim_gpu/common/limbs.cuh"
#include "convprim_gpu/hopper/hopper.cuh"
#include "convprim_gpu/sm90/params.h"

constexpr int kTileSlabs = kConsumers * kSlabs, kTileRows = kTileSlabs * kSlabRows;
constexpr bool kSumsPixels = kPass == Pass::backward_weights;
constexpr bool kCopies = kCopyBytes > 0;  // see sm90_copies.cuh
constexpr int kOperandBytes = kLimbs ? 2 : sizeof(A), kInstructionDepth = kInstructionBytes / kOperandBytes;
constexpr int kInstructions = kStageDepth / kInstructionDepth;
constexpr int kALineBytes = kADepthAcrossLines ? kWholeLineBytes : kStageDepth * sizeof(A);
constexpr int kBLineBytes = kBDepthAcrossLines ? kWholeLineBytes : kStageDepth * kOperandBytes;
constexpr int kBoxBytes = kStageDepth * kWholeLineBytes;  // where the depth runs across the lines
// With few channels, L2 can't keep up with a load for each tap. Under kSlides, the three taps along w read one load at
// three offsets. Each row of the image then has a few more pixels than the output, which are thrown away.
constexpr int kSlidingTaps = kSlides ? kTapsPerSlide : 1;
constexpr bool kSlabsSlide = kSlides && kSumsPixels;  // a consumer's slabs are those three taps
constexpr int kSlabBytes = kSlabRows * kStageDepth * sizeof(A);
constexpr int kConsumerBytes = kSlabsSlide ? kBoxBytes + kMostSlide * kWholeLineBytes : kSlabs * kSlabBytes;
constexpr int kABytes = kConsumers * kConsumerBytes, kBPlanes = kSumsPixels ? kPlanes : kPlanes * kSlidingTaps;
constexpr int kPlaneBytes = (kSumsPixels && kTileColumns < 64 ? 64 : kTileColumns) * kStageDepth * kOperandBytes;
constexpr int kUnsplitBytes = kSplitsB ? kTileColumns * kStageDepth * 4 : 0;
constexpr int kStageBytes = kABytes + kBPlanes * kPlaneBytes + kUnsplitBytes;
static_assert(kStageBytes == kPlannedStageBytes);
constexpr int kOutboxBytes = kSlabRows * (kStore == Store::by_runs ? kTileColumns * sizeof(Out) / 2 : kWholeLineBytes);

constexpr int kPairBlocks = 1 + kPaired, kClusterBlocks = kShares * kPairBlocks;
constexpr int kWarpgroups = 1 + kSplitsB + kConsumers;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kSplitterRegisters = 56;
constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kSplitsB ? 208 : 232;

// Where the window of a pixel starts.
__device__ inline int corner_of(const Sm90Axis& axis, int pixel) { return pixel * axis.pixel_step + axis.first_corner; }

// tiles.py adds up the same parts.
struct SharedLayout {
  u32 base;

  __device__ u32 a(int stage, int consumer = 0) const { return base + stage * kStageBytes + consumer * kConsumerBytes; }
  __device__ u32 b(int stage, int plane = 0) const { return a(stage) + kABytes + plane * kPlaneBytes; }
  __device__ u32 unsplit_b(int stage) const { return b(stage, kPlanes); }
  __device__ u32 outbox(int consumer, int turn) const { return a(kStages) + (consumer * 2 + turn) * kOutboxBytes; }
  __device__ Barrier filled(int stage) const {
    return {outbox(kStore == Store::by_element ? 0 : kConsumers, 0) + 8 * stage};
  }
  __device__ Barrier drained(int stage) const { return filled(kStages + stage); }
  __device__ Barrier split(int stage) const { return filled(2 * kStages + stage); }
  __device__ Barrier gathered() const { return filled(3 * kStages); }
};

struct Ring {
  SharedLayout shared;
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  __device__ void wait_until_free() const { shared.drained(stage).wait(parity ^ 1); }
  // Returns the barrier that this producer's loads must complete on.
  __device__ Barrier claim(int bytes) const {
    wait_until_free();
    shared.filled(stage).arrive_expecting(bytes);
    return shared.filled(stage);
  }
  __device__ void release(int which) const {
    const int lane = threadIdx.x % 32;
    if (lane < kPairBlocks) kPaired ? cluster::arrive_in(lane, shared.drained(which)) : shared.drained(which).arrive();
  }
  // A block must outlive the arrivals from the other one of its pair.
  __device__ void wait_for_pair() {
#pragma unroll 1
    for (int left = kPaired * kStages; left > 0; --left, advance()) wait_until_free();
  }
};

// For each block of 8 columns, a thread holds a pair of columns in one row, and the same pair 8 rows below.
// Sliding slabs are the columns of one wide wgmma instead, so each one's sums are transposed.
using Sums = Sum[kSlabs][kTileColumns / 2];
__device__ inline int row_in_slab() { return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int column_in_block() { return threadIdx.x % 4 * 2; }

__device__ inline void pin(Sums& sums) {
  UNROLL for (auto& slab : sums) { UNROLL for (Sum& sum : slab) wgmma::pin(sum); }
}

// A descriptor counts in 16 bytes.
constexpr int kAInstructionStep = (kADepthAcrossLines ? kInstructionDepth * kWholeLineBytes : kInstructionBytes) / 16;
constexpr int kBInstructionStep = (kBDepthAcrossLines ? kInstructionDepth * kWholeLineBytes : kInstructionBytes) / 16;

// Where a sliding tap starts in its load. The swizzle follows the address, so wgmma may start at any line.
__device__ inline u32 slide_of(const Sm90Params& p, int tap) {
  return kSlides ? (p.axes[2].taps[0].first_offset + tap * p.axes[2].offset_step) * kALineBytes : 0;
}

__device__ inline int own_share() { return blockIdx.x % kShares; }
__device__ inline int own_half() { return blockIdx.x % kPairBlocks; }
__device__ inline int first_tile() { return blockIdx.x / kClusterBlocks; }
__device__ inline int tile_step() { return gridDim.x / kClusterBlocks; }

// Of steps, or of chunks of channels. The longer shares come first.
struct Span {
  int first, count;

  __device__ Span share(u32 own, u32 shares) const {
    const u32 even = count / shares, longer = count % shares;
    return {int(first + own * even + lesser(own, longer)), int(even + (own < longer))};
  }
};

// Those of each tap that this block sums, in forward and backward-data.
__device__ inline Span own_chunks(const Sm90Params& p) {
  return Span{0, int(p.channel_chunks.divisor)}.share(own_share(), kShares);
}

// Gives `body` a count of 1 to kMost as a constant, since a branch within a group of wgmma would serialise it.
template <int kMost, class Body>
__device__ inline void with_count(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(Index<kMost>{});
}

// There must be at least one step. `inspect` may read the consumer's first slab of each stage.
template <class Sums, class Inspect>
__device__ inline void multiply_tiles(const Sm90Params& p, Ring& ring, int consumer, int steps, Sums& sums,
                                      const Inspect& inspect) {
  const int chunks = own_chunks(p).count;
  int previous = 0, chunks_left = chunks;
  for (int step = 0; step < steps; ++step) {
    ring.shared.filled(ring.stage).wait(ring.parity);
    if constexpr (kCopies) fence_for_tma();
    const u32 slabs = ring.shared.a(ring.stage, consumer);
    const bool ends_tap = !kSumsPixels && --chunks_left == 0;
    if (ends_tap) chunks_left = chunks;
    const int instructions = ends_tap && own_share() == kShares - 1 ? p.last_instructions : kInstructions;
    with_count<kInstructions>(instructions, [&](auto count) {
      wgmma::fence();
      UNROLL for (int i = 0; i < kBPlanes * count.kAt; ++i) {
        const int tap = i / count.kAt, k = i % count.kAt;
        const u32 start = slabs + slide_of(p, tap);
        const u64 a =
            wgmma::descriptor<kALineBytes>(start, kSlabsSlide ? slide_of(p, 1) : kBoxBytes) + k * kAInstructionStep;
        const u64 b = wgmma::descriptor<kBLineBytes>(ring.shared.b(ring.stage, tap), kBoxBytes) + k * kBInstructionStep;
        if constexpr (kSlabsSlide) {
          multiply_add(reinterpret_cast<float (&)[sizeof(Sums) / sizeof(float)]>(sums), b, a, step > 0 || i > 0);
        } else {
          UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
            multiply_add(sums[slab], a + slab * kSlabBytes / 16, b, step > 0 || i > 0);
          }
        }
      }
      wgmma::commit();
    });
    inspect(slabs);
    wgmma::wait<1>();
    if (step > 0) ring.release(previous);
    previous = ring.stage;
    ring.advance();
  }
  wgmma::wait<0>();
  ring.release(previous);
  pin(sums);
}

// `read_pairs(slab's address, instruction)` gives the four pairs of float32 that a thread holds of A.
template <class Sums, class ReadPairs>
__device__ inline void multiply_limbs(Ring& ring, int consumer, int steps, Sums& sums, const ReadPairs& read_pairs) {
  UNROLL for (auto& slab : sums) { UNROLL for (auto& sum : slab) sum = 0; }
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.shared.filled(ring.stage).wait(ring.parity);
    u32 a[kSlabs][kInstructions][kPlanes][4];
    UNROLL for (int i = 0; i < kSlabs * kInstructions; ++i) {
      const int slab = i / kInstructions, k = i % kInstructions;
      const Pack<float, 8> pairs = read_pairs(ring.shared.a(ring.stage, consumer) + slab * kSlabBytes, k);
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const Limbs limbs = split_pair(pairs.at[2 * pair], pairs.at[2 * pair + 1]);
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) wgmma::pin(a[slab][k][plane][pair] = limbs.at[plane]);
      }
    }
    if constexpr (kSplitsB) ring.shared.split(ring.stage).wait(ring.parity);
    const u64 b = wgmma::descriptor<kBLineBytes>(ring.shared.b(ring.stage), kBoxBytes);
    Sums run;
    wgmma::fence();
    for_each_limb_pair([&](int i, int j) {
      UNROLL for (int k = 0; k < kInstructions; ++k) {
        UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
          multiply_add(run[slab], a[slab][k][i], b + j * kPlaneBytes / 16 + k * kBInstructionStep,
                       k > 0 || j < kPlanes - 1);
        }
      }
    });
    wgmma::commit();
    wgmma::wait<0>();
    ring.release(ring.stage);
    pin(run);
    UNROLL for (int i = 0; i < kSlabs * kTileColumns / 2; ++i) {
      sums[i % kSlabs][i / kSlabs] += run[i % kSlabs][i / kSlabs];
    }
  }
}

constexpr int kConsumerWarps = 4 * kConsumers, kWarpBytes = 32 * sizeof(Sums);

// Each warp's sums go to one block of the cluster, into its stages. Returns whether this warp now holds totals.
template <class Sums>
__device__ inline bool gather_shares(const SharedLayout& shared, int consumer, Sums& sums) {
  if constexpr (kShares > 1) {
    constexpr int kQuads = sizeof(Sums) / 16;
    static_assert((kConsumerWarps + kShares - 1) / kShares * (kShares - 1) * kWarpBytes <= kStages * kStageBytes);
    const int warp = 4 * consumer + threadIdx.x % kWarpgroup / 32, owner = warp % kShares;
    const u32 slots = shared.base + warp / kShares * (kShares - 1) * kWarpBytes + threadIdx.x % 32 * 16;
    float* const values = reinterpret_cast<float*>(sums);
    cluster::sync();  // no block reads its stages any more
    if (own_share() != owner) {
      const u32 slot = cluster::address_in(owner, slots + (own_share() - (own_share() > owner)) * kWarpBytes);
      const Barrier gathered{cluster::address_in(owner, shared.gathered().address)};
      UNROLL for (int quad = 0; quad < kQuads; ++quad)
          cluster::store(slot + quad * 32 * 16, values + 4 * quad, gathered);
      return false;
    }
    shared.gathered().wait(0);
#pragma unroll 1
    for (u32 slot = slots; slot < slots + (kShares - 1) * kWarpBytes; slot += kWarpBytes) {
      UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        const auto more = load_shared<Pack<float, 4>>(slot + quad * 32 * 16);
        UNROLL for (int i = 0; i < 4; ++i) values[4 * quad + i] += more.at[i];
      }
    }
  }
  return true;
}

__device__ inline Position<int> pixel_at(const Sm90Params& p, int index) {
  const int w = peel(index, p.axes[2].pixels), h = peel(index, p.axes[1].pixels), d = peel(index, p.axes[0].pixels);
  return {index, {d, h, w}};
}

struct PlanePlace {
  int sample, pixel;

  __device__ static PlanePlace of(const Sm90Params& p, int padded_index) {
    const int pixel = peel(padded_index, p.padded_plane);
    return {padded_index, pixel};
  }
};

__device__ inline Position<int> tap_at(const Sm90Params& p, i64 index) {
  return Position<int>::of_pixel(index, p.axes[0].filter_taps, p.axes[1].filter_taps, p.axes[2].filter_taps);
}

// Calls produce(ring, warp) on one thread of the first kProducers warps, which use TMA, or under kCopies on the
// first warpgroup; split(ring) on the splitters if there are any; and consume(ring, consumer) on the consumers.
template <int kProducers, class Produce, class Split, class Consume>
__device__ inline void run_pipeline(const TensorMap& a, const TensorMap& b, const Produce& produce, const Split& split,
                                    const Consume& consume) {
  extern __shared__ char memory[];
  constexpr u32 kAlignment = 1024;  // of the swizzle's pattern
  Ring ring{{(u32(__cvta_generic_to_shared(memory)) + kAlignment - 1) / kAlignment * kAlignment}};
  if (threadIdx.x == 0) {
    if (!kCopies) tma::prefetch(a);
    if (kProducers) tma::prefetch(b);
    for (int stage = 0; stage < kStages; ++stage) {
      ring.shared.filled(stage).init(kProducers + kCopies * kWarpgroup);
      ring.shared.drained(stage).init(kPairBlocks * kConsumerWarps);
      if (kSplitsB) ring.shared.split(stage).init(kWarpgroup / 32);
    }
    if constexpr (kShares > 1) {
      const int own_warps = (kConsumerWarps - own_share() + kShares - 1) / kShares;
      ring.shared.gathered().init(1);
      ring.shared.gathered().arrive_expecting(own_warps * (kShares - 1) * kWarpBytes);
    }
    if constexpr (kClusterBlocks > 1) cluster::publish_barriers();
    fence_for_tma();
  }
  __syncthreads();
  if constexpr (kPaired) cluster::sync();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int warp = warp_index();
  if (warp < 4) {
    if constexpr (kConsumers > 1) lower_register_limit<kProducerRegisters>();
    if (kCopies || (warp < kProducers && threadIdx.x % 32 == 0)) produce(ring, warp);
    if (threadIdx.x == 0) ring.wait_for_pair();
    if constexpr (kCopies) async::commit(), async::wait<0>();
  } else if (kSplitsB && warp < 8) {
    if constexpr (kConsumers > 1) lower_register_limit<kSplitterRegisters>();
    split(ring);
  } else {
    if constexpr (kConsumers > 1) raise_register_limit<kConsumerRegisters>();
    consume(ring, warp / 4 - 1 - kSplitsB);
  }
}

#define SM90_KERNEL extern "C" __global__ void CLUSTER __launch_bounds__(kWarpgroups* kWarpgroup, 1)
