// What cuda:sm80's kernels share beside the loader: the boxes, the depth, the columns and the pipeline.
//
// Given by builder.py: kPass; the types A, B, Out and Half; kRowWarps, kColumnWarps and kDepthWarps; a warp's
// kRowTiles of 16 and kColumnTiles of 8; kStages, kResidentBlocks and kGather.
#pragma once

#include "convprim_gpu/sm80/sm80_patch.cuh"

constexpr int kWarpColumns = 8 * kColumnTiles, kColumns = kColumnWarps * kWarpColumns;
constexpr int kRows = 16 * kRowTiles * kRowWarps;

// A block takes every p.splits-th box, so that the blocks that run together work on neighbours.
struct BoxWalk {
  int sample, at[3];  // in boxes

  __device__ BoxWalk(const Sm80Params& p, i64 first) {
    UNROLL for (int i = 2; i >= 0; --i) at[i] = peel(first, p.boxes[i]);
    sample = first;
  }
  __device__ void advance(const Sm80Params& p) {
    bool carry = false;
    UNROLL for (int i = 2; i >= 0; --i) {
      at[i] += p.box_step[1 + i] + carry;
      carry = at[i] >= int(p.boxes[i].divisor);
      if (carry) at[i] -= p.boxes[i].divisor;
    }
    sample += p.box_step[0] + carry;
  }
  __device__ Position<int> origin(const Sm80Params& p) const {
    return {sample * p.box_samples, {at[0] * p.box[0].divisor, at[1] * p.box[1].divisor, at[2] * p.box[2].divisor}};
  }
};

__device__ inline int boxes_of(const Sm80Params& p, i64 split) { return p.boxes_per_split + (split < p.longer_splits); }

// Counts along w first. Beyond the box's last pixel, `lead` is not below p.box_samples.
__device__ inline Position<int> pixel_in_box(const Sm80Params& p, int index) {
  const int w = peel(index, p.box[2]), h = peel(index, p.box[1]), d = peel(index, p.box[0]);
  return {index, {d, h, w}};
}

struct Warp {
  int lane = threadIdx.x % 32, index = warp_index();
  int column = index % kColumnWarps, row = index / kColumnWarps % kRowWarps, depth = index / (kColumnWarps * kRowWarps);
};

// A column is an output channel of a bundle at one place of the fold.
struct Column {
  i64 bundle, channel;
  int fold[3];
  bool exists;

  Column() = default;
  __device__ Column(const Sm80Params& p, i64 index) : bundle(index) {
    i64 place = peel(bundle, p.bundle_columns);
    channel = bundle * p.bundle_outputs.divisor + peel(place, p.bundle_outputs);
    exists = place < p.fold_volume && channel < p.output_channels;
    int rest = exists ? place : 0;
    UNROLL for (int i = 2; i >= 0; --i) fold[i] = peel(rest, p.bands[i].fold);
  }
};

// A chunk's depth is a list of pieces: for each tap of the band, the pieces that one bundle has in the chunk.
struct DepthPiece {
  int tap[3], piece;
  bool exists;

  __device__ DepthPiece(const Sm80Params& p, int index) {
    piece = peel(index, p.a.bundle_pieces);
    UNROLL for (int i = 2; i >= 0; --i) tap[i] = peel(index, p.bands[i].patch_taps);
    exists = index == 0;
  }
  // From the place of the window's first tap.
  __device__ int place(const Sm80Params& p) const {
    int place = piece * p.a.piece_pitch;
    UNROLL for (int i = 0; i < 3; ++i) {
      int round = tap[i];
      const int strip = peel(round, p.bands[i].strips);
      place += (strip * p.a.axes[i].strip_length.divisor + round * p.bands[i].hop) * p.a.axes[i].pitch;
    }
    return place;
  }
};

// One value of a piece: a tap of the band and an input channel of the bundle.
struct DepthValue {
  int tap[3], channel;
  bool exists;

  __device__ DepthValue(const Sm80Params& p, int chunk, const DepthPiece& of, int value) {
    const int depth = (chunk * p.a.bundle_pieces.divisor + of.piece) * kPieceValues + value;
    const int merged_tap = depth / p.a.bundle_channels;
    tap[0] = of.tap[0], tap[1] = of.tap[1], tap[2] = of.tap[2] + merged_tap;
    channel = depth - merged_tap * p.a.bundle_channels;
    exists = of.exists && merged_tap < p.a.merged_taps;
  }
};

// Where a warp's bundle starts in the patch.
__device__ inline int bundle_place(const Sm80Params& p, const Warp& warp) {
  int bundle = warp.column;
  peel(bundle, p.bundle_warps);
  return bundle * p.a.bundle_pieces.divisor * p.a.piece_pitch;
}

template <class Sum>
__device__ inline void multiply_add(Sum (&sums)[4], const u32 (&a)[kPlanes][4], const u32 (&b)[kPlanes][2]) {
  if constexpr (kSame<Sum, u32>) {
    // Sixteen products stay below 2^22, so they land exactly in the low bits of this float.
    constexpr float kAnchor = 3 << 22;
    float run[4] = {kAnchor, kAnchor, kAnchor, kAnchor};
    mma(Half{}, run, a[0], b[0]);
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += __float_as_uint(run[i]) - __float_as_uint(kAnchor);
  } else if constexpr (kLimbs == 3) {
    float run[4] = {};
    for_each_limb_pair([&](int i, int j) { mma(Half{}, run, a[i], b[j]); });
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += run[i];
  } else {
    for_each_limb_pair([&](int i, int j) { mma(Half{}, sums, a[i], b[j]); });
  }
}

// Calls load(step, stage) up to kStages - 1 steps ahead of multiply(stage), and a barrier before that, prepare(step).
template <class Prepare, class Load, class Multiply>
__device__ inline void run_pipeline(int steps, const Prepare& prepare, const Load& load, const Multiply& multiply) {
  constexpr int kAhead = kStages - 1;
#pragma unroll 1
  for (int loaded = -1; loaded < steps + kAhead; ++loaded) {
    if (loaded >= 0) {
      if constexpr (kAhead > 0) async::wait<kAhead - 1>();
      __syncthreads();
      if (loaded < steps) load(loaded, u32(loaded) % kStages);
      async::commit();
    }
    if (loaded + 1 < steps) prepare(loaded + 1);
    if (loaded < kAhead) continue;
    if constexpr (kAhead == 0) {
      async::wait<0>();
      __syncthreads();
    }
    multiply(u32(loaded - kAhead) % kStages);
  }
}

#define SM80_KERNEL extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
