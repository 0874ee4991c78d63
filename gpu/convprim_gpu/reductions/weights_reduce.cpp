// Launches weights_reduce.
#include "convprim_gpu/reductions/params.h"
#include "convprim_gpu/runtime/launch.h"

namespace convprim {

void run_weights_reduce(const CudaCall& call, int parts, i64 part_pitch, i64 first_tail_cell, int extra_parts) {
  const cp_geometry& g = call.problem.geometry;
  ReduceParams p{.plain = plain_params(g, call.x(), call.y(), call.weights()),
                 .partials = call.region<float>(call.plan.partials),
                 .cells = weight_count(g),
                 .part_pitch = part_pitch,
                 .channels = divisor(g.x_channels),
                 .taps = {divisor(g.taps[0]), divisor(g.taps[1]), divisor(g.taps[2])},
                 .filter_size = divisor(volume(g.taps) * g.x_channels),
                 .first_tail_cell = first_tail_cell,
                 .parts = parts,
                 .tail_parts = parts + extra_parts,
                 .lanes_log2 = __builtin_ctz(kReduceThreads),
                 .accumulates = call.problem.accumulate != 0};
  p.plain.weights = on_device(call.weights(), kReduceVector);
  p.plain.weights.takes_vectors &= g.x_channels % kReduceVector == 0;
  // One round of loads should fetch all of a thread's parts, as long as the lanes still fill a cache line.
  constexpr int kPartsInFlight = 8, kFewestLanesLog2 = 3;
  while (p.lanes_log2 > kFewestLanesLog2 && parts > kPartsInFlight * (kReduceThreads >> p.lanes_log2)) --p.lanes_log2;
  launch(call.plan.reduce, ceil_div(p.cells, kReduceVector << p.lanes_log2), kReduceThreads, 0, call.stream, p);
}

}  // namespace convprim
