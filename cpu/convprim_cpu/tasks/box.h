// Boxes of pixels.
#pragma once

#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

struct Box {
  Range samples, at[3];

  int64_t pixels() const { return samples.count * at[0].count * at[1].count * at[2].count; }
  Site corner(int64_t channel) const { return {{samples.first, channel, at[0].first, at[1].first, at[2].first}}; }
};

// An image of `size`, cut into boxes of `sides`, which start with the samples.
struct BoxGrid {
  int64_t batch;
  const int64_t *size, *sides;

  int64_t along(int axis) const { return ceil_div(size[axis], sides[1 + axis]); }
  int64_t count() const { return ceil_div(batch, sides[0]) * along(0) * along(1) * along(2); }
  Box operator[](int64_t index) const {
    Box box;
    for (int i = 2; i >= 0; index /= along(i), --i) box.at[i] = Range{0, size[i]}.block(index % along(i), sides[1 + i]);
    box.samples = Range{0, batch}.block(index, sides[0]);
    return box;
  }
};

// How far apart a buffer's pixels are.
struct Pitches {
  int64_t sample, at[3];

  int64_t offset_of(const Site& pixel) const {
    return pixel.at[kSample] * sample + pixel.at[kDepth] * at[0] + pixel.at[kHeight] * at[1] + pixel.at[kWidth] * at[2];
  }
  static Pitches of(const Tensor& tensor) {
    return {tensor.stride[kSample], {tensor.stride[kDepth], tensor.stride[kHeight], tensor.stride[kWidth]}};
  }
  static Pitches dense(int64_t depth, int64_t height, int64_t width, int64_t pixel) {
    return {depth * height * width * pixel, {height * width * pixel, width * pixel, pixel}};
  }
  static Pitches dense(const Box& box, int64_t pixel) {
    return dense(box.at[0].count, box.at[1].count, box.at[2].count, pixel);
  }
};

}  // namespace convprim::CP_ISA
