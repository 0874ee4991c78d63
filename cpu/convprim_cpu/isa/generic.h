// The baseline, in the compiler's own vectors. Every instruction set's header has at least what this one has, and the
// planners read its constants. It may also overload the templates of simd.h.
#pragma once

#include "convprim_cpu/isa/numbers.h"

namespace convprim::CP_ISA {

constexpr int kVectorBytes = 16;
constexpr int kTileVectors = 2, kWideVectors = 3;  // across a tile of the microkernel, and one with fewer rows
constexpr int kExtraRows = 0;              // a tile keeps its rows in registers if it has so many more than vectors
constexpr int kLongRun = 6, kRunRows = 2;  // see micro/runs.h
constexpr int kSquareSide = 3;             // see rows/weights.cpp
constexpr int kMostWordValues = 1;         // that `add_product` takes in an integer lane
constexpr int kMostShuffled = 1;           // lanes that trade places; more than 1 needs `butterfly` and `permute`
constexpr bool kFusesProducts = false, kCanFetchPanels = false, kHasBfloat16Dots = false;

// Keeps the compiler from loading a vector again for each use, or from fusing its product with a later sum.
template <class V>
CP_INLINE V in_register(V value) {
#ifdef __FP_FAST_FMAF  // the baseline can fuse, as on Arm
  asm("" : "+m"(value));
#endif
  return value;
}

// sum += a * b. An integer lane is a word of one value, of two 16-bit ones, or of four bytes, which are unsigned in `a`
// and signed in `b`.
template <int kValues = 1, class V>
CP_INLINE void add_product(V& sum, V a, V b) {
  sum = sum + a * b;
}

template <class V>
CP_INLINE void store_low_bytes(uint8_t* to, V words) {
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) to[lane] = uint8_t(words[lane]);
}

}  // namespace convprim::CP_ISA
