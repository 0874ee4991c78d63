// The register tile that every multiplication of this library's own goes through.
#pragma once

#include "cpu/src/kernels/simd.h"

namespace convprim::CP_ISA {

// conf/cpu_direct.py plans with the same numbers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;
template <class T>
constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// sums[r] += rows[r][i] * panel[i] for each i below depth, where panel[i] is kVectors vectors.
template <class T, int kVectors>
CP_INLINE void accumulate(Vector<T> (&sums)[kTileRows][kVectors], const T* const* rows, const T* panel, int64_t depth) {
  constexpr int kWidth = kVectors * kLanes<T>;
  constexpr int kPrefetchSteps = 16;
  const T* row[kTileRows];
  CP_UNROLL for (int r = 0; r < kTileRows; ++r) row[r] = rows[r];
#pragma GCC unroll 4
  for (int64_t i = 0; i < depth; ++i, panel += kWidth) {
    Vector<T> weights[kVectors];
    CP_UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] = load(panel + v * kLanes<T>);
      if (v * kVectorBytes % 64 == 0) __builtin_prefetch(panel + v * kLanes<T> + kPrefetchSteps * kWidth);
    }
    CP_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const Vector<T> value = broadcast(row[r][i]);
      CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(value, weights[v], sums[r][v]);
    }
  }
}

}  // namespace convprim::CP_ISA
