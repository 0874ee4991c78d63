// Loads the images of a pointwise layer whose planes or pixels are too ill aligned for TMA.
#pragma once

#include "convprim_gpu/sm90/sm90_pipeline.cuh"

constexpr int kCopiedLines = kPlanar || kSumsPixels ? kStageDepth : kSlabRows;
constexpr int kCopiedBoxBytes = kCopiedLines * kALineBytes;

// The producers' whole warpgroup fills a box as TMA would, with zeros past the image's ends. No copy straddles an end,
// so a planar line may run on into the next sample.
__device__ inline void copy_box(const Sm90Params& p, u32 box, const DeviceTensor& image, int first_pixel,
                                int first_channel, int channels) {
  constexpr int kBytes = kCopies ? kCopyBytes : kPieceBytes;
  constexpr int kLanes = kALineBytes / kBytes, kLinesAtOnce = kWarpgroup / kLanes;
  const int own_line = threadIdx.x / kLanes, byte = threadIdx.x % kLanes * kBytes, along = byte / sizeof(A);
  const int pixel = first_pixel + (kPlanar ? along : own_line), channel = first_channel + (kPlanar ? own_line : along);
  const bool exists = pixel < p.pixels && channel < channels;
  const int lines = !exists ? 0 : kPlanar ? channels - channel : p.pixels - pixel;
  const i64 pitch = image.stride[kPlanar ? 1 : 4];
  i64 offset = pixel * pitch + channel;
  if constexpr (kPlanar) {
    const auto place = PlanePlace::of(p, pixel);
    offset = place.sample * image.stride[0] + channel * pitch + place.pixel;
  }
  const A* from = reinterpret_cast<const A*>(image.data) + offset;
  UNROLL for (int i = 0; i < kCopiedLines; i += kLinesAtOnce, from += kLinesAtOnce * pitch) {
    const u32 in_first_eight = swizzled<kALineBytes>(box, own_line + i % 8, byte / 16) + byte % 16;  // it repeats
    async::copy<kBytes>(in_first_eight + i / 8 * 8 * kALineBytes, from, i < lines);
  }
}
