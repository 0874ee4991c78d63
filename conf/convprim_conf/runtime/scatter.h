// How a scatter's indices are read, on either backend. NVRTC reads this file too.
#pragma once

#include "convprim_conf/problem/dtypes.h"

namespace convprim {

// The row that entry `at` of the indices names, or -1 for a pixel that is dropped.
CP_INLINE long long scattered_row(const void* indices, long long at, int bytes, bool is_signed, long long rows) {
  const unsigned long index = bytes == 8   ? static_cast<const unsigned long*>(indices)[at]
                              : bytes == 4 ? static_cast<const unsigned*>(indices)[at]
                              : bytes == 2 ? static_cast<const unsigned short*>(indices)[at]
                                           : static_cast<const uint8*>(indices)[at];
  const bool is_negative = is_signed && index >> (8 * bytes - 1);
  return is_negative || index >= static_cast<unsigned long>(rows) ? -1 : static_cast<long long>(index);
}

}  // namespace convprim
