// TMA's descriptions of tensors, in boxes whose lines are a pixel's channels. Swizzled lines have 64 or 128 bytes.
#pragma once

#include <utility>

#include "convprim_gpu/hopper/box_params.h"
#include "convprim_gpu/runtime/launch.h"

namespace convprim {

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
};

// Along each axis, `count` windows start at `first`, and are `step` apart.
struct Windows {
  int count[3], first[3], step[3];
};

// With the channels last. TMA needs each pixel padded to its alignment.
Tensor scratch_image(void* data, cp_dtype dtype, int64_t channels, const int64_t* size, bool pads_pixels);

// x or y as TMA sees it. A map for reading first copies it to scratch, unless TMA can reach it where it is.
struct Image {
  const CudaCall& call;
  Tensor tensor;
  int64_t channels;
  const int64_t* size;
  cp_region spare;
  int spatial_axes;

  int64_t bytes() const { return size_of(tensor.dtype); }
  int64_t batch() const { return call.problem.geometry.batch; }
  MapAxes axes(const Tensor& where) const;
  bool is_one_run() const;  // aligned, with the channels last and no gaps
  Tensor in_scratch(bool pads_pixels = true) const;
  void copy(const Tensor& source, const Tensor& target) const;
  // With each channel's pixels in one run that starts on so many bytes: as it is, or else copied to scratch.
  Tensor as_planes(int alignment) const;
  // Likewise with the channels last, and the pixels evenly spaced.
  Tensor as_matrix(int alignment) const;
  // For reading planes. A line is pixels of one channel, which the box's `channels` counts.
  TensorMap plane_map(const Box& box) const;
  // For reading one tap of consecutive windows.
  TensorMap map(const Box& box, const Windows& windows) const;
  // The same for single pixels. If they are evenly spaced, it is that of a matrix, which TMA reads sooner.
  TensorMap pixel_map(const Box& box, const Windows& windows, bool& is_matrix) const;
  // For reading one strip of a box of `samples` at a time.
  TensorMap box_map(const BoxMap& load, int samples, bool swizzles) const;

 private:
  MapAxes for_reading() const;
};

// The image that windows slide over, and the other.
std::pair<Image, Image> images_of(const CudaCall& call, int spatial_axes);

// A box's lines follow the last axis, or the middle one of planes.
TensorMap tiled_map(void* data, const u64 (&size)[3], const u64 (&stride_bytes)[2], const Box& box,
                    bool is_planar = false);

}  // namespace convprim
