// Where the sums of a box go: straight from the registers into the output, or through a buffer and the epilogue.
#pragma once

#include "convprim_cpu/epilogue/target.h"
#include "convprim_cpu/tasks/sweep.h"

namespace convprim::CP_ISA {

// A bias, an addend and an activation, or some of them, in that order.
template <class T>
struct UsualChain {
  const T* bias = nullptr;
  const char* addend = nullptr;  // of the output's type and strides
  const cp_step* activation = nullptr;
  bool is_whole = false;  // the epilogue does nothing else

  // `table` is booked where the bias has 16 bits, and is otherwise null.
  static UsualChain of(const Call& call, T* table, const Epilogue& epilogue, const Sweep& sweep, bool takes_addend);

  // What follows the bias. `offset` and the steps say where the rows and columns of `sums` lie in `out`.
  void finish(const Matrix<T>& sums, const Tensor& out, int64_t offset, int64_t row_step, int64_t column_step) const;
};

template <class T>
class Results {
 public:
  // `may_fuse` if the microkernel's sums are final, and their lanes are channels.
  Results(const Call& call, const Sweep& sweep, const cp_boxed_conf& conf, bool may_fuse = true);

  bool are_staged() const { return are_staged_; }
  Pitches pitches(const Box& box) const {
    return are_staged_ ? Pitches::dense(box, staged_pitch_) : Pitches::of(epilogue_.out());
  }
  // For the box's first pixel. The buffer starts with the channel `first_staged`.
  Target<T> target(const Box& box, Range channels, T* staged, int64_t first_staged) const;
  void flush(const Box& box, Range channels, T* staged) const;

 private:
  const Sweep& sweep_;
  const Epilogue epilogue_;
  const int64_t staged_pitch_;
  Requantiser requantiser_;
  Target<T> fused_{};
  // The microkernel does what it can of it, and `flush` the rest, while the box is in the cache.
  UsualChain<T> chain_;
  bool is_fused_, are_staged_;
};

}  // namespace convprim::CP_ISA
