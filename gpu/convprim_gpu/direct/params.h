// The parameters of cuda:direct.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

constexpr int kDirectThreads = 128;

// `a` is the image that windows slide over. Backward-weights reads y as `b`, and `out_size` is then y's.
struct DirectParams {
  PER_CALL DeviceTensor a, b, out;
  PER_CALL const void* weights;
  int a_size[3], out_size[3], pad[3], kept_first[3], kept_size[3];
  int a_channels, out_blocks, run_shift;
  Divisor runs[3], group_blocks, near_blocks, far_blocks;
  i64 all_threads;
  // Backward-weights only.
  Divisor parts;
  i64 run_count;
  int cells;
  bool accumulate;
  PER_CALL void* partials;
};

struct DirectConf {
  DirectParams params;
  int in_vector, out_vector;
};

}  // namespace convprim
