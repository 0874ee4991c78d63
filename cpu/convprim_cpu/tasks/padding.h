// Which pixel of an image a place in its padding stands for.
#pragma once

#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

// The places from some place on that stand for the pixels index, index + slope, and so on.
struct Stretch {
  int64_t index, slope, length;
};

// For every mode but zeros. `kept` is the part of the axis that is repeated.
CP_INLINE Stretch stretch_from(int64_t place, cp_padding_mode mode, Range kept) {
  const int64_t at = place - kept.first, size = kept.count;
  if (at >= 0 && at < size) return {place, 1, size - at};
  if (mode == CP_EDGE || size == 1) return at < 0 ? Stretch{kept.first, 0, -at} : Stretch{kept.end() - 1, 0, INT64_MAX};
  const int64_t period = mode == CP_WRAP ? size : mode == CP_SYMMETRIC ? 2 * size : 2 * size - 2;
  const int64_t phase = at - floor_div(at, period) * period;
  if (phase < size) return {kept.first + phase, 1, size - phase};
  return {kept.first + period - phase - (mode == CP_SYMMETRIC), -1, period - phase};
}

// The pixel, or -1 for a zero.
CP_INLINE int64_t pixel_for(int64_t place, cp_padding_mode mode, Range kept) {
  if (uint64_t(place - kept.first) < uint64_t(kept.count)) return place;
  return mode == CP_ZEROS ? -1 : stretch_from(place, mode, kept).index;
}

}  // namespace convprim::CP_ISA
