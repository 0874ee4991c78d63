#include "convprim_gpu/runtime/launch.h"

namespace convprim {

int64_t part_pitch(const cp_geometry& g) { return round_up(weight_count(g), kReduceVector); }

void run_weights_reduce(void* kernel, const Call& call, const float* partials, int parts, cp_stream stream,
                        int64_t first_tail_cell, int extra_parts) {
  const cp_geometry& g = call.problem.geometry;
  ReduceParams p{plain_params(g, call.x(), call.y(), call.tensor(CP_WEIGHTS)),
                 partials,
                 weight_count(g),
                 part_pitch(g),
                 divisor(g.x_channels),
                 {divisor(g.taps[0]), divisor(g.taps[1]), divisor(g.taps[2])},
                 divisor(volume(g.taps) * g.x_channels),
                 first_tail_cell,
                 parts,
                 parts + extra_parts,
                 __builtin_ctz(kReduceThreads),
                 call.problem.accumulate != 0};
  p.plain.weights = on_device(call.tensor(CP_WEIGHTS), kReduceVector);
  p.plain.weights.takes_vectors &= g.x_channels % kReduceVector == 0;
  // One round of loads should fetch all of a thread's parts, as long as the lanes still fill a cache line.
  constexpr int kPartsInFlight = 8, kFewestLanesLog2 = 3;
  while (p.lanes_log2 > kFewestLanesLog2 && parts > kPartsInFlight * (kReduceThreads >> p.lanes_log2)) --p.lanes_log2;
  launch(kernel, ceil_div(p.cells, kReduceVector << p.lanes_log2), kReduceThreads, 0, stream, p);
}

}  // namespace convprim
