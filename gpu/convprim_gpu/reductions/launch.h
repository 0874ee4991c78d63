// Launches the reductions.
#pragma once

#include "convprim_gpu/reductions/params.h"
#include "convprim_gpu/runtime/launch.h"

namespace convprim {

// For a kernel that adds up `vector` cells in each lane, and takes `params` after the parts.
template <int64_t kUnusedSharedBytes = 0, class... Params>
void launch_reduction(const CudaCall& call, void* kernel, Parts parts, int vector, Params&... params) {
  // One round of loads should fetch all of a thread's parts, as long as a block still reads runs of a useful length.
  const int fewest_log2 = vector > 1 ? 3 : 2;
  int& lanes_log2 = parts.lanes_log2 = __builtin_ctz(kReduceThreads);
  while (lanes_log2 > fewest_log2 && parts.count > kPartsInFlight * (kReduceThreads >> lanes_log2)) --lanes_log2;
  const bool early = call.plan.may_start_early;
  const Grid grid{ceil_div(parts.cells, vector << lanes_log2), kReduceThreads, early * kUnusedSharedBytes, early};
  launch(kernel, grid, call.stream, parts, params...);
}

void run_bias_gradient(const CudaCall& call);

// From `first_tail_cell` on, each filter has `extra_parts` more.
void run_weights_reduce(const CudaCall& call, int count, i64 part_pitch, i64 first_tail_cell = 0, int extra_parts = 0);

}  // namespace convprim
