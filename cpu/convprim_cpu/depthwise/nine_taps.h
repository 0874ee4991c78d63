// 3 x 3 depthwise filters, whose taps all fit in the registers. A vector of channels walks along a row, and so loads
// each pixel once for three taps.
#pragma once

#include "convprim_cpu/macro/spans.h"

namespace convprim::CP_ISA {

constexpr int kMostWalks = 64;  // vectors that take turns on a row

// One vector of channels. `pixels` is at offset 0 of the source or the box, and the filter is [tap][`tap_pitch`].
template <class T>
struct FilterLanes {
  const T *pixels, *filter;
  int64_t tap_pitch;
  Target<T> target;
};
template <class T>
struct GradientLanes {
  const T *pixels, *y;
  T* sums;
  int64_t tap_pitch;
};

template <class T>
void convolve_nine_taps(const Sweep& sweep, const Box& box, const Source& source, const Pitches& out,
                        const FilterLanes<T>* lanes, int64_t count);

// Adds to the sums.
template <class T>
void sum_nine_taps(const Sweep& sweep, const Box& box, const Source& source, const Pitches& y,
                   const GradientLanes<T>* lanes, int64_t count);

}  // namespace convprim::CP_ISA
