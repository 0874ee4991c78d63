// Puts weights that are on the device in SciPy's order, as convprim_conf/problem/stencil.py does on the host.
//
// Given by builder.py: the types Weight and Sum; kNegligible and kTinyFilter.
#include "convprim_gpu/common/common.cuh"
#include "convprim_gpu/stencil/params.h"

template <class Test>
__device__ inline bool holds_for_any(int count, const Test& test) {
  bool holds = false;
  for (i64 tap = threadIdx.x; tap < count; tap += kStencilThreads) holds |= test(tap);
  return __syncthreads_or(holds);
}

extern "C" __global__ void order_terms(const __grid_constant__ OrderParams p) {
  const int last = p.taps - 1, half = p.taps / 2;
  const auto given = [&](int tap) { return double(static_cast<const Weight*>(p.given)[p.flip ? last - tap : tap]); };
  const bool is_tiny = !holds_for_any(p.taps, [&](int tap) { return !(fabs(given(tap)) < kTinyFilter); });
  const double tolerance = is_tiny ? 0 : kNegligible;
  Sum* const weights = static_cast<Sum*>(p.weights);
  if (!p.is_line) {
    for (i64 tap = threadIdx.x; tap < p.taps; tap += kStencilThreads)
      weights[tap] = fabs(given(tap)) > tolerance ? given(tap) : 0;
    return;
  }

  const auto has_symmetry = [&](int sign) {
    return !holds_for_any(half, [&](int tap) { return fabs(given(tap) - sign * given(last - tap)) > tolerance; });
  };
  const int mirror = p.taps % 2 == 0 ? 0 : has_symmetry(1) ? 1 : has_symmetry(-1) ? -1 : 0;
  const int first = mirror ? half : last;
  for (i64 term = threadIdx.x; term <= first; term += kStencilThreads) weights[term] = given(term ? term - 1 : first);
  if (threadIdx.x == 0) {
    int* const segments = p.terms->segments;
    p.terms->mirror = mirror, p.terms->segment_count = 2;
    segments[0] = 1, segments[1] = first - p.before, segments[2] = first, segments[3] = -p.before;
  }
}
