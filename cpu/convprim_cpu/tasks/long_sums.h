// Backward-weights sums over every pixel, and a float32 sum loses accuracy as it grows. So registers sum short runs,
// a buffer sums the runs of a block of pixels, and those buffers are added up in float64.
#pragma once

#include "convprim_cpu/isa/numbers.h"

namespace convprim::CP_ISA {

constexpr int64_t kLongestRun = 256, kCarriedPixels = 8192;
constexpr int64_t kBiasSumBytes = 16;  // the bias gradient is summed in float64 or complex128 throughout

// `totals` is null if the planner found the sum too short, or the type too wide, to need them.
template <class T>
class LongSums {
 public:
  LongSums(T* sums, int64_t count, double* totals)
      : sums_(reinterpret_cast<float*>(sums)), count_(count * int64_t(sizeof(T) / sizeof(float))), totals_(totals) {}

  // The buffer is then free to start afresh.
  void carry() {
    for (int64_t i = 0; i < count_; ++i) totals_[i] = (has_carried_ ? totals_[i] : 0) + sums_[i];
    has_carried_ = true;
  }
  // Leaves the whole sum in the buffer.
  void finish() const {
    for (int64_t i = 0; has_carried_ && i < count_; ++i) sums_[i] = float(totals_[i] + sums_[i]);
  }

 private:
  float* const sums_;
  const int64_t count_;
  double* const totals_;
  bool has_carried_ = false;
};

}  // namespace convprim::CP_ISA
