// Zero points for cuda:sm90, whose tensor cores multiply the stored bytes, with a stored 0 for padding. Over the taps
// that fall inside the image,
//   sum (x - zx) (w - zw) = sum x w - zw (sum x - zx count) - zx sum w.
#pragma once

#include "convprim_gpu/sm90/sm90_output.cuh"

// A warp sums one filter's weights, into [tap][filter]. The total over the taps comes last.
__device__ inline void sum_taps(const Sm90Params& p) {
  const DeviceTensor& weights = p.plain.weights;
  const i64 filters = p.groups.divisor * p.columns, filter = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (filter >= filters) return;
  u32* sums = static_cast<u32*>(p.derived_weights) + filter;
  u32 total = 0;
  for (int tap = 0; tap < p.tap_count; ++tap) {
    const B* line = reinterpret_cast<const B*>(weights.data) + filter * weights.stride[0] +
                    tap_at(p, tap).spatial_offset_in(weights);
    u32 sum = 0;
    for (int channel = threadIdx.x % 32; channel < p.a_channels; channel += 32)
      sum += int(line[channel * weights.stride[1]]);
    total += sum = __reduce_add_sync(~0u, sum);
    if (threadIdx.x % 32 == 0) sums[tap * filters] = sum;
  }
  if (threadIdx.x % 32 == 0) sums[p.tap_count * filters] = total;
}

struct ZeroPoints {
  static_assert(kSlabs <= 2);
  const QuantParams& quant;
  u32 window_shares[kSlabs][2] = {};  // this thread's quarter of sum x, for its two rows

  __device__ bool weights_have_one() const { return quant.weights_zero_points.data || quant.weights_zero_point; }

  __device__ void add_stage(const Sm90Params& p, u32 slabs) {
    if (!weights_have_one()) return;
    constexpr int kPieces = kALineBytes / 16 / 4;
    UNROLL for (int i = 0; i < kSlidingTaps * kSlabs * 2 * kPieces; ++i) {
      const int tap = i / (kSlabs * 2 * kPieces), slab = i / (2 * kPieces) % kSlabs, half = i / kPieces % 2;
      const u32 line = slabs + slide_of(p, tap) + slab * kSlabBytes + (row_in_slab() + 8 * half) * kALineBytes;
      const Piece words = load_shared<Piece>(line + (i % kPieces * 4 + threadIdx.x % 4) * 16);
      u32& share = window_shares[slab][half];
      UNROLL for (const u32 word : words.at) {
        share = kSame<A, int8> ? __dp4a(int(word), 0x01010101, int(share)) : __dp4a(word, 0x01010101u, share);
      }
    }
    __syncwarp();
  }

  __device__ void subtract(u32 (&sums)[Chunk::kValues], const Chunk& chunk, int slab) const {
    const Sm90Params& p = chunk.p;
    const u32 src_zero = quant.src_zero_point;
    u32 inside_taps[2] = {u32(p.tap_count), u32(p.tap_count)};
    if (src_zero) {
      const auto add_weights = [&](int tap, const u32(&times)[2]) {
        DeviceTensor row{
            static_cast<char*>(p.derived_weights) + tap * p.groups.divisor * p.columns * 4, {0, 1}, p.columns % 2 == 0};
        chunk.for_each<u32, false>(row, [&](int i, u32 sum) { sums[i] += times[i / 2 % 2] * sum; });
      };
      const OutPixel pixels[] = {chunk.pixel(0), chunk.pixel(1)};
      const auto is_inside = [&](int half, const Position<int>& tap) {
        bool inside = true;
        UNROLL for (int i = 3 - kSpatialAxes; i < 3; ++i) {
          const Sm90Axis& axis = p.axes[i];
          const int at = corner_of(axis, pixels[half].at[i]) + tap.at[i] * axis.offset_step;
          inside &= u32(at) < u32(p.plain.axes[i].x_size);
        }
        return inside;
      };
      const Position<int> first{}, last = tap_at(p, p.tap_count - 1);
      const bool is_interior = is_inside(0, first) && is_inside(0, last) && is_inside(1, first) && is_inside(1, last);
      // Takes the total away, and gives back the taps that are outside.
#pragma unroll 1
      for (int index = is_interior ? p.tap_count : 0; index <= p.tap_count; ++index) {
        const Position<int> tap = tap_at(p, index);
        u32 times[2];
        UNROLL for (int half = 0; half < 2; ++half) {
          const bool is_total = index == p.tap_count, is_outside = !is_total && !is_inside(half, tap);
          times[half] = is_total ? -src_zero : is_outside * src_zero;
          inside_taps[half] -= is_outside;
        }
        if (times[0] | times[1]) add_weights(index, times);
      }
    }
    if (!weights_have_one()) return;
    u32 windows[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      u32 sum = slab ? window_shares[kSlabs - 1][half] : window_shares[0][half];
      UNROLL for (int gap = 1; gap < 4; gap *= 2) sum += __shfl_xor_sync(~0u, sum, gap);
      windows[half] = sum - src_zero * inside_taps[half] * p.a_channels;
    }
    const auto subtract_one = [&](int i, u32 zero) { sums[i] -= zero * windows[i / 2 % 2]; };
    if (quant.weights_zero_points.data) return chunk.for_each<u32, false>(quant.weights_zero_points, subtract_one);
    UNROLL for (int i = 0; i < Chunk::kValues; ++i) subtract_one(i, quant.weights_zero_point);
  }
};
