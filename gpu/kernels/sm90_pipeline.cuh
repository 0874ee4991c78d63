// The pipeline of every cuda:sm90 kernel. It is persistent: producer threads stream tiles into a ring of stages by TMA,
// and each consumer warpgroup multiplies its slabs of A by the whole of B with wgmma.
//
// Given by gpu/sources.py: kPass; Out; kSpatialAxes; kConsumers, kSlabs, kTileColumns and kStages; kStore; and
// multiply_add(), the wgmma of this type and width.
#pragma once

#include "epilogue.cuh"
#include "hopper.cuh"

namespace convprim {

constexpr int kWarpgroup = 128;
constexpr int kSlabRows = 64;  // of one wgmma; a consumer has kSlabs of them
constexpr int kTileSlabs = kConsumers * kSlabs, kTileRows = kTileSlabs * kSlabRows;
constexpr int kStageDepth = 64, kInstructionDepth = 16;
constexpr int kSwizzleValues = kSwizzleBytes / 2;
constexpr int kSlabBytes = kSlabRows * kSwizzleBytes;
constexpr int kABytes = kTileSlabs * kSlabBytes, kStageBytes = kABytes + kTileColumns * kSwizzleBytes;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kConsumerRegisters = kConsumers == 3 ? 160 : 232;
// A line of a tile is always one pixel's channels. Backward-weights sums over pixels, so its depth runs across them.
constexpr bool kDepthAcrossLines = kPass == Pass::backward_weights;

// conf/cuda_sm90.py adds up the same parts.
struct SharedLayout {
  u32 base;

  __device__ u32 a(int stage, int slab = 0) const { return base + stage * kStageBytes + slab * kSlabBytes; }
  __device__ u32 b(int stage) const { return a(stage) + kABytes; }
  __device__ u32 outbox(int consumer, int turn) const { return a(kStages) + (consumer * 2 + turn) * kSlabBytes; }
  __device__ Barrier filled(int stage) const {
    return {outbox(kStore == Store::by_element ? 0 : kConsumers, 0) + 8 * stage};
  }
  __device__ Barrier drained(int stage) const { return filled(kStages + stage); }
};

struct Ring {
  SharedLayout shared;
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  // Waits until the stage is free, and returns the barrier that this producer's loads must complete on.
  __device__ Barrier claim(int bytes) const {
    shared.drained(stage).wait(parity ^ 1);
    shared.filled(stage).arrive_expecting(bytes);
    return shared.filled(stage);
  }
};

// For each block of 8 columns, a thread holds a pair of columns in one row, and the same pair 8 rows below.
using Sums = float[kSlabs][kTileColumns / 2];
__device__ inline int row_in_slab() { return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int column_in_block() { return threadIdx.x % 4 * 2; }

// There must be at least one step.
__device__ inline void multiply(Ring& ring, int consumer, int steps, Sums& sums) {
  constexpr int kInstructionBytes = kInstructionDepth * (kDepthAcrossLines ? kSwizzleBytes : 2);
  const bool signals = threadIdx.x % 32 == 0;
  int previous = 0;
  for (int step = 0; step < steps; ++step) {
    ring.shared.filled(ring.stage).wait(ring.parity);
    const u64 a = wgmma::descriptor(ring.shared.a(ring.stage, consumer * kSlabs), kSlabBytes);
    const u64 b = wgmma::descriptor(ring.shared.b(ring.stage), kSlabBytes);
    wgmma::fence();
    UNROLL for (int k = 0; k < kStageDepth / kInstructionDepth; ++k) {
      // A descriptor counts in 16 bytes.
      const int along = k * kInstructionBytes / 16;
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_add(sums[slab], a + slab * kSlabBytes / 16 + along, b + along, step > 0 || k > 0);
      }
    }
    wgmma::commit();
    wgmma::wait<1>();
    if (step > 0 && signals) ring.shared.drained(previous).arrive();
    previous = ring.stage;
    ring.advance();
  }
  wgmma::wait<0>();
  if (signals) ring.shared.drained(previous).arrive();
  UNROLL for (auto& slab : sums) { UNROLL for (float& sum : slab) wgmma::pin(sum); }
}

__device__ inline Position<int> pixel_at(const Sm90Params& p, int index) {
  return Position<int>::of_pixel(index, p.axes[0].pixels, p.axes[1].pixels, p.axes[2].pixels);
}

// Calls produce(ring, warp) on one thread of the first kProducers warps, and consume(ring, consumer) on the consumers.
template <int kProducers, class Produce, class Consume>
__device__ inline void run_pipeline(const TensorMap& a, const TensorMap& b, const Produce& produce,
                                    const Consume& consume) {
  extern __shared__ char memory[];
  constexpr u32 kAlignment = kSwizzleRows * kSwizzleBytes;
  Ring ring{{(u32(__cvta_generic_to_shared(memory)) + kAlignment - 1) / kAlignment * kAlignment}};
  if (threadIdx.x == 0) {
    tma::prefetch(a);
    tma::prefetch(b);
    for (int stage = 0; stage < kStages; ++stage) {
      ring.shared.filled(stage).init(kProducers);
      ring.shared.drained(stage).init(kConsumers * kWarpgroup / 32);
    }
    fence_for_tma();
  }
  __syncthreads();

  // The shuffle tells the compiler that the whole warp agrees.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4) {
    if constexpr (kConsumers > 1) lower_register_limit<kProducerRegisters>();
    if (warp < kProducers && threadIdx.x % 32 == 0) produce(ring, warp);
  } else {
    if constexpr (kConsumers > 1) raise_register_limit<kConsumerRegisters>();
    consume(ring, warp / 4 - 1);
  }
}

#define SM90_KERNEL extern "C" __global__ void __launch_bounds__((1 + kConsumers) * kWarpgroup, 1)

}  // namespace convprim
