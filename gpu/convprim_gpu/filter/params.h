// The parameters of cuda:filter.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

constexpr int kFilterThreads = 128, kSourceBytes = 16;

struct FilterParams {
  PER_CALL PlainParams plain;
  Divisor tiles[3], channels;
};

}  // namespace convprim
