// Where the sums of a box go: straight from the registers into the output, or through a buffer and the epilogue.
#pragma once

#include "cpu/src/kernels/box.h"
#include "cpu/src/kernels/epilogue.h"
#include "cpu/src/kernels/tiles.h"

namespace convprim::CP_ISA {

template <class T>
class Results {
 public:
  // `fills_vectors` if no vector of sums has lanes to spare. A buffer has `staged_pitch` values for each pixel.
  Results(const Call& call, const Sweep& sweep, bool fills_vectors, int64_t staged_pitch);

  bool are_staged() const { return are_staged_; }
  Pitches pitches(const Box& box) const {
    return are_staged_ ? Pitches::dense(box, staged_pitch_) : Pitches::of(epilogue_.out());
  }
  // For the box's first pixel. `staged` is where this channel lies in the buffer.
  Target<T> target(const Box& box, int64_t channel, T* staged) const;
  void flush(const Box& box, Range channels, const T* staged) const;

 private:
  // Whether the microkernel can do all of the chain: a bias, an addend and a clamp, in that order.
  bool fuse(const cp_problem& problem, bool can_store);

  const cp_problem& problem_;
  const Sweep& sweep_;
  const Epilogue epilogue_;
  const int64_t staged_pitch_;
  Target<T> fused_{};
  bool is_fused_, are_staged_;
};

}  // namespace convprim::CP_ISA
