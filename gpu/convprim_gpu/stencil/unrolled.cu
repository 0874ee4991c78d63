// A pass of a stencil with few terms, whose padding is shorter than what it repeats. The offsets are constants, so the
// compiler reads and widens each value once for the whole run.
//
// Given by builder.py: kListedWeights and kResidentBlocks; kReach, which no offset passes; and kSequential and
// kMirrored, the terms in each order. Each term is the index of its weight, and then its offsets.
#include "convprim_gpu/stencil/run.cuh"

// The pixels that a run's window covers on each column. Those that no term reads cost nothing.
class Window {
 public:
  __device__ Window(const StencilParams& p, const Run& run) : p_(p), run_(run) {
    UNROLL for (int i = 0; i < kColumns; ++i) {
      UNROLL for (int offset = -kReach; offset < kReach + kRun; ++offset) {
        const int size = p.columns[i].size, place = run.at[i] + offset;
        pixels_[i][kReach + offset] = kPads ? max(0, min(place, size - 1)) : nearby_pixel_for(place, 0, size);
      }
    }
  }

  __device__ Sum at(const int (&offsets)[kColumns], int result) const {
    const char* from = run_.src;
    bool exists = true;
    UNROLL for (int i = 0; i < kColumns; ++i) {
      const int offset = offsets[i] + (i == kLast ? result : 0), pixel = pixels_[i][kReach + offset];
      from = stepped(from, pixel, p_.columns[i].src_stride), exists &= pixel == run_.at[i] + offset;
    }
    const Sum value = Sum(load_global(reinterpret_cast<const Src*>(from)));
    return !kPads || exists ? value : Sum(p_.padding_value);
  }

 private:
  const StencilParams& p_;
  const Run& run_;
  int pixels_[kColumns][2 * kReach + kRun];
};

// By halves, since the compiler would not unroll so long a loop.
template <const auto& kTerms, bool kMirrors, int kFirst = 0, int kEnd = sizeof kTerms / sizeof kTerms[0], class Weights>
__device__ __forceinline__ void add_terms(const Window& window, const Weights& weights, Run& run) {
  if constexpr (kEnd - kFirst > 1) {
    add_terms<kTerms, kMirrors, kFirst, (kFirst + kEnd) / 2>(window, weights, run);
    add_terms<kTerms, kMirrors, (kFirst + kEnd) / 2, kEnd>(window, weights, run);
  } else {
    int own[kColumns], mirrored[kColumns];
    UNROLL for (int i = 0; i < kColumns; ++i) own[i] = kTerms[kFirst][1 + i],
                                              mirrored[i] = 2 * kTerms[0][1 + i] - own[i];
    Sum values[kRun];
    UNROLL for (int i = 0; i < kRun; ++i) {
      values[i] = window.at(own, i);
      if (kMirrors && kFirst > 0) values[i] += Sum(weights.mirror) * window.at(mirrored, i);  // an exact product
    }
    run.add(weights, kTerms[kFirst][0], values);
  }
}

struct Listed {
  Sum at[kListedWeights];
};

extern "C" __global__ void __launch_bounds__(kStencilThreads, kResidentBlocks)
    stencil_sums(const __grid_constant__ StencilParams p, const __grid_constant__ Listed listed) {
  Run run(p);
  const Window window(p, run);
  const auto weights = weights_of(p, listed.at);
  if (kMayMirror && (kWeightStep == 0 || weights.mirror)) {
    add_terms<kMirrored, true>(window, weights, run);
  } else {
    add_terms<kSequential, false>(window, weights, run);
  }
  run.store();
}
