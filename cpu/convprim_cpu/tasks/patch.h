// The part of an image that a box of windows reads, copied to channels last in the type that the sums take.
#pragma once

#include "convprim_cpu/tasks/sweep.h"

namespace convprim::CP_ISA {

// Entry i of strip s is the pixel first + i * step + s * strip_gap. Taps that are far apart get a strip each.
struct PatchAxis {
  int64_t first, length, step = 1, strips = 1, strip_gap = 0;

  int64_t entries() const { return strips * length; }
};

struct Patch {
  Range samples;
  PatchAxis axes[3];
  Range kept[3];
  cp_padding_mode padding_mode = CP_ZEROS;

  // Just the box's own pixels, of an image of `size`.
  Patch(const Box& box, const int64_t* size) : samples(box.samples) {
    for (int i = 0; i < 3; ++i) axes[i] = {box.at[i].first, box.at[i].count}, kept[i] = {0, size[i]};
  }
  // With CP_PADDED or strips it holds the padding too.
  Patch(const Sweep& sweep, const Box& box, cp_copy copy, const int (&has_strips)[3]);

  int64_t pixels() const { return samples.count * axes[0].entries() * axes[1].entries() * axes[2].entries(); }
  Pitches pitches(int64_t pixel) const {
    return Pitches::dense(axes[0].entries(), axes[1].entries(), axes[2].entries(), pixel);
  }
};

// The pixels that a kernel reads: the image itself, or a patch of it.
struct Source {
  Pitches pitches;
  int64_t first_sample = 0, first[3] = {};  // at offset 0
  Range available[3];
  int has_strips[3] = {};

  Source(const Sweep& sweep, const Tensor& image)
      : pitches(Pitches::of(image)), available{sweep.axes[0].kept, sweep.axes[1].kept, sweep.axes[2].kept} {}
  Source(const Patch& patch, int64_t pixel_pitch, const int (&strips)[3])
      : pitches(patch.pitches(pixel_pitch)), first_sample(patch.samples.first) {
    for (int i = 0; i < 3; ++i)
      first[i] = patch.axes[i].first, available[i] = {first[i], patch.axes[i].length}, has_strips[i] = strips[i];
  }
};

// How far apart the windows of a box's pixels start in x or its patch, and how far apart their taps are.
struct WindowPitches {
  Pitches pixels;
  int64_t taps[3];
  int64_t period = 1, strip = 0;  // along a row, taps that are `period` apart share a strip

  static WindowPitches of(const Sweep& sweep, const Box& box, const Pitches& entries, const int (&has_strips)[3]) {
    WindowPitches own{entries, {}};
    for (int i = 0; i < 3; ++i) {
      own.pixels.at[i] *= has_strips[i] ? 1 : sweep.axes[i].step;
      own.taps[i] = entries.at[i] * (has_strips[i] ? box.at[i].count : sweep.axes[i].gap);
    }
    return own;
  }
  int64_t offset_of(const Site& tap) const {
    const int64_t across =
        period == 1 ? tap.at[kWidth] * taps[2] : tap.at[kWidth] / period * taps[2] + tap.at[kWidth] % period * strip;
    return tap.at[kDepth] * taps[0] + tap.at[kHeight] * taps[1] + across;
  }
};

// Whether the microkernel can read the image where it is.
template <class T>
bool has_adjacent_channels(const Tensor& image) {
  return image.dtype == kDtype<T> && image.stride[kChannel] == 1;
}

// Whether these channels of a patch can be read in whole vectors where they are. The last vector may reach into the
// next pixel, so there must be one.
template <class T>
bool has_whole_vectors(const Tensor& image, const int64_t* size, const Sweep& sweep, int64_t in_group,
                       const Patch& patch, Range channels) {
  const int64_t all = sweep.groups * in_group;
  if (channels.first + round_up(channels.count, kLanes<T>) <= all) return true;
  bool has_last_pixel = patch.samples.end() == sweep.batch;
  for (int i = 0; i < 3; ++i) has_last_pixel &= patch.axes[i].first + patch.axes[i].length == size[i];
  const Tensor dense = channels_last(nullptr, image.dtype, all, size);
  return !has_last_pixel && all > kLanes<T> &&
         same_strides(image, dense, {sweep.batch, all, size[0], size[1], size[2]});
}

// A buffer of [slab][pixel][channel of the slab].
template <class T>
struct Slabs {
  T* data;
  int64_t width, pitch;

  // An odd number of cache lines keeps the slabs in different sets.
  static Slabs of(T* data, int64_t pixels, int64_t width) {
    return {data, width, (ceil_div(pixels * width, kLineValues<T>) | 1) * kLineValues<T>};
  }
  int64_t offset(int64_t channel) const {
    return channel < width ? channel : channel / width * pitch + channel % width;
  }
};

template <class T>
Slabs(T*, int64_t, int64_t) -> Slabs<T>;

// Padding, and the spare lanes of the last vector, get `fill`.
template <class T>
void gather(const Tensor& image, const Patch& patch, Range channels, const Slabs<T>& buffer, T fill = 0);

// Into one slab. Bytes are made unsigned, and wider values lose their zero point.
template <class T>
void gather_integers(const Tensor& image, const Patch& patch, Range channels, const Slabs<T>& buffer) {
  gather(image, patch, channels, buffer, T(image.zero_point));
  const T offset = T(sizeof(T) > 1 ? image.zero_point : lowest_byte(image.dtype));
  T* const data = buffer.data;
  for (int64_t i = 0, count = offset ? patch.pixels() * buffer.width : 0; i < count; ++i) data[i] -= offset;
}

}  // namespace convprim::CP_ISA
