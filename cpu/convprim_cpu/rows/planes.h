// cpu:rows copies the planes that a task needs, with their padding, and each tap is then an unaligned load.
#pragma once

#include "convprim_cpu/micro/runs.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

constexpr int kLeastSquareVectors = 256;  // in a box, for backward-weights to go by squares of taps
constexpr int kStagedPixels = 384;        // of a row
static_assert(kStagedPixels % (kLongRun * kLanes<float>) == 0 && kLongRun % kShortRun == 0);

// The planes under a box of one sample, whose rows are made a whole number of short runs.
template <class T>
struct Planes {
  Slabs<T> slabs;
  WindowPitches pitches;

  Planes(const Sweep& sweep, const cp_boxed_conf& conf, const Tensor& image, Box box, Range channels, T* buffer) {
    box.at[2].count = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const Patch patch(sweep, box, CP_PADDED, conf.has_strips);
    gather(image, patch, channels, slabs = Slabs<T>::of(buffer, patch.pixels(), 1));
    pitches = WindowPitches::of(sweep, box, patch.pitches(1), conf.has_strips);
  }
};

}  // namespace convprim::CP_ISA
