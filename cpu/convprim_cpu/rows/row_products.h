// Backward-weights of cpu:rows, for one plane of x and one of y.
#pragma once

#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

// The rows of both planes are whole short runs. Each lane has sums of its own, so that those beyond y's edge, where x
// may hold an Inf, can be left out.
template <class T>
struct RowProducts {
  const Box& box;
  const int64_t* taps;
  const WindowPitches& x_pitches;
  const T *x, *y;
  int64_t y_width;

  void add_to(T* sums, int64_t tap_pitch) const;
};

}  // namespace convprim::CP_ISA
