// TMA's descriptions of tensors, in boxes whose lines are a pixel's channels. Swizzled lines have 64 or 128 bytes.
#pragma once

#include "convprim_gpu/runtime/driver.h"

namespace convprim {

constexpr int kMapAlignment = 16;  // bytes

struct Box {
  int64_t element_bytes;
  int channels, lines;
  bool rounds_to_tf32 = false;
};

// Channels, then the spatial axes from the innermost, then the batch, as a tensor map lists them.
struct MapAxes {
  void* data;
  int rank = 1;
  u64 size[5], stride_bytes[4], pixel_bytes = 0;
  bool suits_tma, pixels_evenly_spaced = true;

  MapAxes(const Tensor& tensor, int64_t channels, const int64_t* image, int spatial_axes, int64_t batch);
};

// Whether each channel's pixels are one aligned run.
bool has_whole_planes(const Tensor& image, int64_t batch, int64_t channels, const int64_t* size);

TensorMap tiled_map(void* data, const u64 (&size)[3], const u64 (&stride_bytes)[2], const Box& box);

// For a channels-first image that `has_whole_planes`. A line is then pixels of one channel, which `box.channels`
// counts.
TensorMap plane_map(const Tensor& image, int64_t batch, int64_t channels, int64_t pixels, const Box& box);

// For boxes of five axes, in the map's order. It takes every `w_step`-th pixel, which `extents` counts alone.
TensorMap box_map(const MapAxes& image, const Box& lines, const int (&extents)[4], int w_step, bool swizzles);

// On each of `axes`, the windows start at first_corner, and are pixel_step apart.
TensorMap im2col_map(const MapAxes& image, const Sm90Axis (&axes)[3], const Box& box);

}  // namespace convprim
