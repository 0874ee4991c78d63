// cuda:narrow's backward-weights, on mma.sync. A warp sums every tap of one depth, for 16 channels of x and
// kColumnTiles of 8 channels of y. The warps that have the same ones share out the jobs, which are 8 pixels wide, and
// take two lines at a time. Also given by builder.py: kTaps, kStride and kDilation; kGroupInputs and kGroupOutputs;
// kBundleGroups; kBundles in a slice, each with kBundleSteps of 16 inputs and kColumnWarps; kResidentThreads; and
// kYLineBytes, of one pixel in a box of y.
#include "convprim_gpu/hopper/box_sums.cuh"

constexpr int kJobLines = kJob.at[1];
constexpr int kTapsAcross = kTaps.at[2], kTapCount = kTaps.at[1] * kTapsAcross;
constexpr int kBundleInputs = kBundleGroups * kGroupInputs, kBundleOutputs = kBundleGroups * kGroupOutputs;
constexpr int kSharerWarps = kBundles * kBundleSteps * kColumnWarps;
using Sums = float[kTapCount][kColumnTiles][4];

struct Warp {
  int lane = threadIdx.x % 32, index = warp_index();
  int sharer = index / kSharerWarps, bundle = index / (kBundleSteps * kColumnWarps) % kBundles;
  // Within the bundle.
  int first_input = index % kBundleSteps * 16, first_output = index / kBundleSteps % kColumnWarps * kColumnTiles * 8;
};

// A lane points ldmatrix at one pixel of the two lines. Beyond the box or y's edge it reads zeros instead, since that
// pixel's window may hold an Inf. It keeps to the same banks, which no other lane has.
template <int kBytes>
struct Pixel {
  u32 address, kept_bits, zeros;

  __device__ Pixel(u32 address, bool exists)
      : address(address), kept_bits(exists ? ~0u : kLineOfZerosBytes - 1), zeros(exists ? 0 : line_of_zeros()) {
    wgmma::pin(kept_bits);  // or the compiler would make a choice for every address
  }
  __device__ u32 at(u32 offset) const { return with_swizzle<kBytes>(address + offset) & kept_bits | zeros; }
};

__device__ inline void add_products(const BoxParams& p, const Pixel<kLineBytes>& x, const Pixel<kYLineBytes>& y,
                                    Sums& sums) {
  constexpr int kGapDown = kDilation.at[1], kGapAcross = kDilation.at[2], kStrips = kStride.at[2];
  u32 b[kColumnTiles][2];
  UNROLL for (int i = 0; i < kColumnTiles; ++i) load_transposed(b[i], y.at(i * sizeof(Piece)));
  UNROLL for (int tap = 0; tap < kTapCount; ++tap) {
    const int down = tap / kTapsAcross * kGapDown, across = tap % kTapsAcross * kGapAcross;
    u32 a[4];
    load_transposed(a, x.at(down * p.line_pitch + across % kStrips * p.strip_bytes + across / kStrips * kLineBytes));
    UNROLL for (int i = 0; i < kColumnTiles; ++i) mma(A{}, sums[tap][i], a, b[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kResidentThreads, 1)
    box_sums(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y,
             const __grid_constant__ BoxParams p) {
  const Slice slice(p);
  const BoxRing<false> ring(p, x, y, slice);
  const Warp warp;
  const int sharers = blockDim.x / (32 * kSharerWarps);
  const int across = warp.lane % 8, x_down = warp.lane / 16, y_down = warp.lane / 8 % 2;
  const u32 in_x = place_in(p.image, {0, {0, x_down, across}}) +
                   (warp.bundle * kBundleInputs + warp.first_input + warp.lane / 8 % 2 * 8) * sizeof(A);
  const u32 in_y =
      y_down * p.y.row_pitch[1] + across * kYLineBytes + (warp.bundle * kBundleOutputs + warp.first_output) * sizeof(B);
  if (threadIdx.x < kLineOfZerosBytes / sizeof(Piece))
    store_shared(line_of_zeros() + threadIdx.x * sizeof(Piece), Piece{});
  __syncthreads();

  Sums sums = {};
  ring.for_each_box([&](const Position<int>& origin, u32 stage) {
#pragma unroll 1
    for (int job = warp.sharer; job < p.job_count; job += sharers) {
      const Position<int> in_box = job_in_box(p, job);
      const PerAxis left = rows_left(p, origin, in_box);
      const int lines = left.at[0] > 0 ? lesser(left.at[1], kJobLines) : 0, own_lines = across < left.at[2] ? lines : 0;
      u32 x_pixel = stage + place_in(p.image, in_box) + in_x, y_pixel = stage + place_in(p.y, in_box) + in_y;
#pragma unroll 1
      for (int line = 0; line < lines;
           line += 2, x_pixel += 2 * p.image.row_pitch[1], y_pixel += 2 * p.y.row_pitch[1]) {
        add_products(p, {x_pixel, line + x_down < own_lines}, {y_pixel, line + y_down < own_lines}, sums);
      }
    }
  });

  // The pitch puts the four filters that a store meets in different banks.
  using Block = BlockSums<kBundles * kBundleOutputs, kTapCount * kGroupInputs, kTapCount * kGroupInputs + 4>;
  UNROLL for (int i = 0; i < 4 * kColumnTiles; ++i) {
    const int input = warp.first_input + warp.lane / 4 + i / 2 % 2 * 8;
    const int output = warp.first_output + i / 4 * 8 + warp.lane % 4 * 2 + i % 2;
    if (output >= kBundleOutputs || input / kGroupInputs != output / kGroupOutputs) continue;
    const u32 first = Block::at(warp.sharer, warp.bundle * kBundleOutputs + output, input % kGroupInputs);
    UNROLL for (int tap = 0; tap < kTapCount; ++tap) {
      store_shared(first + tap * kGroupInputs * sizeof(float), sums[tap][i / 4][i % 4]);
    }
  }
  Block::add_up(p, slice, sharers);
}
