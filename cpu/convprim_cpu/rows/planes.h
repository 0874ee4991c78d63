// cpu:rows copies the planes that a task needs, with their padding, and each tap is then an unaligned load.
#pragma once

#include "convprim_cpu/micro/runs.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

constexpr int kPackedTogether = 4096;  // weights, by one task
constexpr int kStagedPixels = 384;     // of a row
static_assert(kStagedPixels % (kLongRun * kLanes<float>) == 0 && kLongRun % kShortRun == 0);

// The planes under a box of one sample, whose rows are made whole vectors. The spare lanes of a row's last run read on
// into the next. A stride deals each row out among strips, so that a tap's pixels are adjacent.
template <class T>
struct Planes {
  Patch patch;
  Slabs<T> slabs;
  WindowPitches pitches;

  Planes(const Sweep& sweep, const cp_boxed_conf& conf, const Tensor& image, Box box, Range channels, T* buffer)
      : patch(sweep, box = with_whole_runs(box, sweep, conf), CP_PADDED, conf.has_strips) {
    const WindowAxis& axis = sweep.axes[2];
    const int64_t period = axis.step / common_divisor(axis.step, axis.gap), gap = period * axis.gap / axis.step;
    const bool deals = axis.step > 1 && !conf.has_strips[2];
    if (deals) {
      const int64_t length = box.at[2].count + (axis.taps - 1) / period * gap;
      patch.axes[2] = {patch.axes[2].first, length, axis.step, lesser(period, axis.taps), axis.gap};
    }
    if (!conf.has_strips[2]) patch.axes[2].length = round_up(patch.axes[2].length, kLanes<T>);
    slabs = Slabs<T>::of(buffer, patch.pixels(), 1);
    gather(image, patch, channels, slabs, T(image.zero_point));
    for (int64_t i = 0, count = image.zero_point ? channels.count * slabs.pitch : 0; i < count; i += kLanes<T>)
      store(buffer + i, load(buffer + i) - T(image.zero_point));
    pitches = WindowPitches::of(sweep, box, patch.pitches(1), conf.has_strips);
    if (deals) pitches.pixels.at[2] = 1, pitches.taps[2] = gap, pitches.period = period;
    pitches.strip = patch.axes[2].length;
  }

 private:
  // Rounds the width up where each tap has a strip, whose last run must not read into the next.
  static Box with_whole_runs(Box box, const Sweep& sweep, const cp_boxed_conf& conf) {
    if (conf.has_strips[2]) box.at[2].count = round_up(box.at[2].count, kShortRun * kLanes<T> * sweep.axes[2].phases);
    return box;
  }
};

}  // namespace convprim::CP_ISA
