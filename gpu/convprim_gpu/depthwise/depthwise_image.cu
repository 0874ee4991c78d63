// cuda:depthwise's forward and backward-data. A thread keeps its filters in registers and reads each line of its window
// once. A line of results leaves as soon as it is complete, which frees its registers. Also given: Chain.
#include "convprim_gpu/common/plain_sums.cuh"
#include "convprim_gpu/depthwise/depthwise_window.cuh"

using Filters = float[Down::kTapCount][Across::kTapCount][kVector];

// Unlike an unrolled loop, this lets `if constexpr` spare the compiler the cases that don't occur.
// It halves the range, since the compiler's recursion has a limit.
template <int kCount, int kFirst = 0, class Body>
__device__ inline void for_each_index(const Body& body) {
  if constexpr (kCount == 1) {
    body(Index<kFirst>{});
  } else {
    for_each_index<kCount / 2, kFirst>(body);
    for_each_index<kCount - kCount / 2, kFirst + kCount / 2>(body);
  }
}

__device__ constexpr int tap_between(int result, int line) {
  for (int tap = 0; tap < Down::kTapCount; ++tap) {
    if (Down::entry(result, tap) == line) return tap;
  }
  return -1;
}

struct Results {
  const BoxParams& p;
  const Chain::Params& chain;
  Position<int> first;
  int channel;
  char* start = p.out.data + (first.offset_in(p.out) + channel) * i64(sizeof(Out));
  int height = p.out_size[1] - first.at[1], width = p.out_size[2] - first.at[2];

  __device__ bool has(int down, int across) const { return down < height && across < width; }
  __device__ Position<int> pixel(int down, int across) const {
    return {first.lead, {0, first.at[1] + lesser(down, height - 1), first.at[2] + lesser(across, width - 1)}};
  }
  // Results beyond the edge are finished too, with a neighbour's operands, so that only the store needs a condition.
  __device__ void store(int down, int across, float (&sums)[kVector]) const {
    const auto results = finish<Out, Chain>(sums, chain, PixelChannels<int, kVector>{pixel(down, across), channel});
    store_if(has(down, across), start + down * p.out_pitch[0] + across * p.out_pitch[1], as_stored<Out>(results));
  }
};

__device__ inline void convolve(u32 window, int line_pitch, const Filters& filters, const Results& results) {
  float sums[Down::kResults][Across::kResults][kVector] = {};
  for_each_index<kWindowHeight>([&](auto line) {
    constexpr int kLine = decltype(line)::kAt;
    float pixels[kWindowWidth][kVector];
    read_pixels(window + kLine * line_pitch, pixels);
    for_each_index<Down::kResults>([&](auto down) {
      constexpr int kDown = decltype(down)::kAt, kTap = tap_between(kDown, kLine);
      if constexpr (kTap >= 0) {
        UNROLL for (int tap = 0; tap < Across::kTapCount; ++tap) {
          UNROLL for (int across = 0; across < Across::kResults; ++across) {
            const int entry = Across::entry(across, tap);
            UNROLL for (int i = 0; entry >= 0 && i < kVector; ++i) {
              sums[kDown][across][i] += pixels[entry][i] * filters[kTap][tap][i];
            }
          }
        }
      }
      if constexpr (Down::last_entry(kDown) == kLine) {
        UNROLL for (int across = 0; across < Across::kResults; ++across)
            results.store(kDown, across, sums[kDown][across]);
      }
    });
  });
}

// What lies beyond y's edge is no zero to multiply an infinite weight by.
__device__ inline void convolve_plainly(const BoxParams& p, const Results& results) {
#pragma unroll 1
  for (int index = 0; index < Down::kResults * Across::kResults; ++index) {
    const int down = index / Across::kResults, across = index % Across::kResults;
    if (!results.has(down, across)) continue;
    float sums[kVector];
    UNROLL for (int i = 0; i < kVector; ++i) {
      correct(p.plain, results.pixel(down, across), results.channel + i, 0, true, sums[i]);
    }
    results.store(down, across, sums);
  }
}

DEPTHWISE_KERNEL box_sums(const __grid_constant__ TensorMap image, const __grid_constant__ BoxParams p,
                          const __grid_constant__ Chain::Params chain) {
  const Slice slice(p);
  const BoxRing<false> ring(p, image, image, slice);
  const Thread own(p, slice);
  const DeviceTensor& weights = p.plain.weights;
  const B* first =
      reinterpret_cast<const B*>(weights.data) + lesser(own.channel, p.out_channels - kVector) * weights.stride[0];
  Filters filters;
  bool are_finite = true;
  UNROLL for (int i = 0; i < Down::kTapCount * Across::kTapCount * kVector; ++i) {
    const int lane = i % kVector, across = i / kVector % Across::kTapCount, down = i / kVector / Across::kTapCount;
    filters[down][across][lane] =
        first[lane * weights.stride[0] + down * weights.stride[3] + across * weights.stride[4]];
    are_finite &= fabsf(filters[down][across][lane]) <= kLargestFloat;
  }
  const u32 window = own.place(p.image);
  __syncthreads();

  ring.for_each_box([&](const Position<int>& origin, u32 stage) {
    if (own.channel >= p.out_channels || !has_rows(rows_left(p, origin, own.in_box))) return;
    const Position<int> first{
        origin.lead + own.in_box.lead,
        {0, (origin.at[1] + own.in_box.at[1]) * Down::kPhases, (origin.at[2] + own.in_box.at[2]) * Across::kPhases}};
    const Results results{p, chain, first, own.channel};
    if (kBackward && !are_finite) return convolve_plainly(p, results);
    convolve(stage + window, p.line_pitch, filters, results);
  });
}
