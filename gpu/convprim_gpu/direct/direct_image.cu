// cuda:direct's forward and backward-data. Weights are [tap][input channel of the group][output channel].
// Also given by builder.py: Chain.
#include "convprim_gpu/direct/direct_window.cuh"

using Sums = Wide[kRun][kOutVector];

// Calls body(tap, input pixel) for each tap on this axis that reaches the pixel from inside the input.
template <int kAxis, class Body>
__device__ inline void for_each_tap(const DirectParams& p, int pixel, const Body& body) {
  constexpr int kStep = kStride.at[kAxis], kGap = kDilation.at[kAxis];
  int first = 0, period = 1;
  if constexpr (kBackward) {
    while (period * kGap % kStep) ++period;
    while (first < period && (pixel + p.pad[kAxis] - first * kGap) % kStep) ++first;
    if (first == period) return;
  }
#pragma unroll 1
  for (int tap = first; tap < kTapsOn<kAxis>; tap += period) {
    const int source = kBackward ? (pixel + p.pad[kAxis] - tap * kGap) / kStep : source_of<kAxis>(p, pixel, tap);
    if (u32(source) < u32(p.a_size[kAxis])) body(tap, source);
  }
}

template <bool kSkipsZeros>
__device__ inline void accumulate(const DirectParams& p, const Position<int>& run, i64 block, Sums& sums) {
  UNROLL for (auto& pixel : sums) { UNROLL for (Wide& sum : pixel) sum = 0; }
  const int along = run.at[kRunAxis], pad = p.pad[kRunAxis], size = p.a_size[kRunAxis];
  Position<int> window{run.lead};
  window.at[kRunAxis] = kBackward ? (along + pad) / kRunStride - kWindowBefore : along * kRunStride - pad;
  const i64 first_channel = first_input_channel(p, block);
  const auto* filters = static_cast<const Pack<B, kOutVector>*>(p.weights) + block;
  const int channels = kLanewise ? 1 : p.a_channels;

  for_each_tap<0>(p, run.at[0], [&](int depth_tap, int depth) {
    for_each_tap<kCrossAxis>(p, run.at[kCrossAxis], [&](int cross_tap, int across) {
      window.at[0] = depth;
      window.at[kCrossAxis] = across;
#pragma unroll 1
      for (int channel = 0; channel < channels; channel += kInVector) {
        const Line<A, kWindow, kInVector> in(p, p.a, window, first_channel + channel, size);
        UNROLL for (int tap = 0; tap < kRunTaps; ++tap) {
          UNROLL for (int i = 0; i < kInputsPerOutput; ++i) {
            Channels<B, kOutVector> weights;
            weights.load(reinterpret_cast<const char*>(
                filters + (tap_number(depth_tap, cross_tap, tap) * channels + channel + i) * p.out_blocks));
            UNROLL for (int pixel = 0; pixel < kRun; ++pixel) {
              const int back = pixel - tap * kRunDilation;
              if (kBackward && back % kRunStride) continue;
              const int source =
                  kBackward ? kWindowBefore + back / kRunStride : pixel * kRunStride + tap * kRunDilation;
              if (kSkipsZeros && u32(window.at[kRunAxis] + source) >= u32(size)) continue;
              UNROLL for (int j = 0; j < kOutVector; ++j) sums[pixel][j] += in(source, kLanewise ? j : i) * weights[j];
            }
          }
        }
      }
    });
  });
}

extern "C" __global__ void __launch_bounds__(kDirectThreads)
    direct_sums(const __grid_constant__ DirectParams p, const __grid_constant__ Chain::Params chain) {
  i64 index = i64(blockIdx.x) * kDirectThreads + threadIdx.x;
  if (index >= p.all_threads) return;
  // Lanes take a few blocks of channels and then neighbouring pixels, whose windows overlap in L1.
  i64 block = peel(index, p.near_blocks);
  Position<int> pixel = peel_run(p, index);
  block += peel(index, p.far_blocks) * p.near_blocks.divisor;
  pixel.lead = index;
  pixel.at[kRunAxis] -= p.run_shift;

  Sums sums;
  accumulate<false>(p, pixel, block, sums);
  if constexpr (kBackward) {
    // A NaN may be only an infinite weight times a zero from beyond y's edge.
    bool has_nan = false;
    UNROLL for (int i = 0; i < kRun * kOutVector; ++i) has_nan |= is_nan(sums[i / kOutVector][i % kOutVector]);
    if (has_nan) accumulate<true>(p, pixel, block, sums);
  }

  const i64 channel = block * kOutVector;
  Out* out = reinterpret_cast<Out*>(p.out.data) + pixel.offset_in(p.out) + channel * p.out.stride[1];
  UNROLL for (int i = 0; i < kRun; ++i, ++pixel.at[kRunAxis], out += p.out.stride[2 + kRunAxis]) {
    if (u32(pixel.at[kRunAxis]) >= u32(p.out_size[kRunAxis])) continue;
    store_channels(p.out, out, finish<Out, Chain>(sums[i], chain, PixelChannels<int, kOutVector>{pixel, channel}));
  }
}
