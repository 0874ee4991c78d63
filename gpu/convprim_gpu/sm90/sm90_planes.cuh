// How cuda:sm90 finds the pixels of a channels-first image, and loads them where TMA can't.
#pragma once

#include "convprim_gpu/sm90/sm90_pipeline.cuh"

struct PlanePlace {
  int sample, pixel;

  __device__ static PlanePlace of(const Sm90Params& p, int padded_index) {
    const int pixel = peel(padded_index, p.padded_plane);
    return {padded_index, pixel};
  }
};

// Under kCopiesPlanes the producers' whole warpgroup fills a box, with a line of pixels for each channel and zeros past
// the image's ends. A line may span samples, since no single copy does.
__device__ inline void copy_box(const Sm90Params& p, u32 box, const DeviceTensor& planes, int first_pixel,
                                int first_channel, int channels) {
  constexpr int kLanes = kWholeLineBytes / kPlaneAlignment, kLinesAtOnce = kWarpgroup / kLanes;
  const int own_line = threadIdx.x / kLanes, byte = threadIdx.x % kLanes * kPlaneAlignment;
  const int pixel = first_pixel + byte / sizeof(A), channel = first_channel + own_line;
  const int lines = pixel < p.pixels ? channels - channel : 0;
  const i64 step = kLinesAtOnce * planes.stride[1] * sizeof(A);
  const auto place = PlanePlace::of(p, pixel);
  const char* from =
      planes.data + (place.sample * planes.stride[0] + channel * planes.stride[1] + place.pixel) * sizeof(A);
  UNROLL for (int i = 0; i < kStageDepth; i += kLinesAtOnce, from += step) {
    const u32 in_first_eight = swizzled<128>(box, own_line + i % 8, byte / 16) + byte % 16;  // the swizzle repeats
    async::copy<kPlaneAlignment>(in_first_eight + i / 8 * 8 * kWholeLineBytes, from, i < lines);
  }
}
