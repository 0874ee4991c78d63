// Depthwise filters across the channels: a few results of one row take all their vectors in turn, so memory is read in
// order. Where pixels are far apart, a walk would meet only a few of L1's sets.
#pragma once

#include "convprim_cpu/epilogue/target.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

constexpr int kMostLines = 64;     // of a filter: its taps along the other two axes
constexpr int kMostTaps = 13;      // along a run, where they are odd and at least three
constexpr int kMostShortTaps = 7;  // a line of more is built only for a stride of 1
// A run's results.
constexpr int kStridedRun = 2;  // three taps at a step of 2
constexpr int kHalfRun = 4;     // any at a step of 2, or three at a step of 1 without phases
constexpr int kUsualRun = 8;    // any at a step of 1

// Some channels of a box. `pixels` is at offset 0 of the source, and the filter is [vector][tap].
template <class T>
struct AcrossChannels {
  const T *pixels, *filter;
  int64_t count;
  Target<T> target;
};

// Runs go along w, or along h if w has one tap. Those taps are adjacent, and no axis has over two phases.
template <class T>
void convolve_across(const Sweep& sweep, int run_pixels, const Source& source, const Box& box, const Pitches& out,
                     const AcrossChannels<T>& channels);

}  // namespace convprim::CP_ISA
