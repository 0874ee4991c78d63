// Where the sums of a box go: from the registers into the output or a buffer, where the epilogue finishes them.
#pragma once

#include "convprim_cpu/epilogue/target.h"
#include "convprim_cpu/tasks/sweep.h"

namespace convprim::CP_ISA {

// The epilogue's first steps: a bias, an addend and an activation, or some of them, in that order.
template <class T>
struct UsualChain {
  const T* bias = nullptr;
  const T* addend = nullptr;  // of the output's strides, and of its type even where that is not T
  const cp_step* activation = nullptr;

  // `table` is booked where the bias has 16 bits, and is otherwise null.
  static UsualChain of(const Call& call, T* table, const Epilogue& epilogue, const Sweep& sweep, bool takes_addend);

  int steps() const { return !!bias + !!addend + !!activation; }
  // Less an activation that is no clamp.
  UsualChain for_registers() const { return {bias, addend, Bounds<T>::of(activation).clamps ? activation : nullptr}; }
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
  Epilogue epilogue_;
  const int64_t staged_pitch_;
  Requantiser requantiser_;
  // The microkernel does what it can, and `flush` the rest, while the box is in the cache.
  Target<T> fused_{};
  bool are_staged_;
};

}  // namespace convprim::CP_ISA
