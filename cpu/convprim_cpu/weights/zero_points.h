// The zero points of 8-bit weights: one for all, or a table.
#pragma once

#include "convprim_cpu/isa/numbers.h"

namespace convprim::CP_ISA {

CP_INLINE Integer weights_zero_point(const cp_quant& quant, int64_t out_channel) {
  const auto* table = static_cast<const int32_t*>(quant.weights_zero_points);
  return table ? table[out_channel] : quant.weights_zero_point;
}

inline bool has_weights_zero_points(const cp_quant& quant, int64_t channels) {
  Integer any = 0;
  for (int64_t i = 0; i < channels; ++i) any |= weights_zero_point(quant, i);
  return any;
}

}  // namespace convprim::CP_ISA
