// The usual end of an 8-bit layer, done in the registers: a bias of either type, a clamp, and an 8-bit output.
#pragma once

#include "convprim_cpu/epilogue/epilogue.h"

namespace convprim::CP_ISA {

constexpr int kRequantiserWords = 3;

class Requantiser {
 public:
  // Returns whether the chain is of that form. `tables` has room for kRequantiserWords for each channel, and for
  // a vector more, or is null.
  bool prepare(const cp_problem& problem, const Epilogue& epilogue, int64_t channels, void* tables);

  // Turns one column of a tile into levels, each in its lane's low byte. `more` is a further integer bias, or null.
  // It is rounded step by step like the epilogue, so that both give the same levels. Unless the lanes are channels,
  // all are of this one.
  template <bool kLanesAreChannels = true, int kRows, int kVectors>
  CP_INLINE void apply(Vector<Integer> (&sums)[kRows][kVectors], int column, int64_t channel,
                       const Integer* more) const {
    const auto from = [=](const auto* table) {
      return kLanesAreChannels ? load(table + channel) : broadcast(table[channel]);
    };
    if (offsets_ || more) {
      Vector<Integer> offset = offsets_ ? from(offsets_) : Vector<Integer>{};
      if (more) offset += load(more);
      CP_UNROLL for (auto& row : sums) row[column] += offset;
    }
    Floats values[kRows];
    CP_UNROLL for (int r = 0; r < kRows; ++r) values[r] =
        in_register(__builtin_convertvector(Signed(sums[r][column]), Floats));
    CP_UNROLL for (auto& value : values) value = in_register(value * src_scale_);
    CP_UNROLL for (auto& value : values) value = in_register(value * from(scales_));
    if (shifts_) CP_UNROLL for (auto& value : values) value += from(shifts_);
    CP_UNROLL for (auto& value : values) value = in_register(divided(value));
    CP_UNROLL for (int r = 0; r < kRows; ++r) sums[r][column] =
        Vector<Integer>(in_register(clamp(Signed(values[r] + anchor_), broadcast(lowest_), broadcast(highest_))));
  }

 private:
  using Floats = Vector<float>;
  using Signed = Vector<int32_t>;

  // Two terms make the inverse good enough to find exact ties, if the product is fused.
  CP_INLINE Floats divided(Floats value) const {
    return kFusesProducts ? multiply_add(value, broadcast(inverse_[0]), value * inverse_[1]) : value / scale_;
  }

  const Integer* offsets_ = nullptr;  // the integer bias, if any
  const float *scales_, *shifts_ = nullptr;
  float src_scale_, scale_, inverse_[2];
  float anchor_;              // kLevelAnchor plus the zero point
  int32_t lowest_, highest_;  // the bits of such sums, which are in the same order
};

}  // namespace convprim::CP_ISA
