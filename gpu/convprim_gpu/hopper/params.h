// What Hopper fixes.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

constexpr int kWarpgroup = 128;
constexpr int kMapAlignment = 16;  // bytes that a tensor map's lines must start on
constexpr int kMostMapStride = 8;

}  // namespace convprim
