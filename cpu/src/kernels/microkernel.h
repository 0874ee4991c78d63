// The register tile that every multiplication of this library's own goes through.
#pragma once

#include "cpu/convprim_cpu.h"
#include "cpu/src/kernels/simd.h"

namespace convprim::CP_ISA {

// conf/cpu_tiles.py plans with the same numbers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int kDotVectors = kVectorBytes == 64 ? 4 : 3, kMostSums = kTileRows * kTileVectors;
template <class T>
constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// Every row moves on by the same step, and so does the panel.
struct Loop {
  int64_t count = 1, row_step = 0, panel_step = 0;
};

// Memory that a later tile will want. Each step asks for a little of it.
struct Ahead {
  const char* next;
  int64_t step;
};

// A step adds row r times vector v of the panel to sums[r][v]. Of a row it takes one value for all lanes
// (CP_BROADCAST), a vector for each of the panel's (CP_LANEWISE), or one vector for all of them (CP_DOT).
// An integer is a word of kWordValues values, whose products are all added.
template <cp_form kForm, int kWordValues, class T, int kRows, int kVectors>
CP_INLINE void accumulate(Vector<T> (&sums)[kRows][kVectors], const T* const (&rows)[kRows], int64_t at, const T* panel,
                          const Loop& loop, Ahead& ahead) {
  constexpr int kPrefetchBytes = 1024;
#pragma GCC unroll 1
  for (int64_t left = loop.count; left > 0; --left, at += loop.row_step, panel += loop.panel_step) {
    Vector<T> columns[kVectors];
    CP_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = load(panel + v * kLanes<T>);
      if (kVectorBytes == 64 && kForm == CP_BROADCAST)
        __builtin_prefetch(panel + v * kLanes<T> + kPrefetchBytes / sizeof(T));
    }
    if (kForm == CP_BROADCAST && kVectors > 1) __builtin_prefetch(ahead.next += ahead.step, 0, 2);
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      CP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vector<T> row = kForm == CP_BROADCAST ? broadcast(rows[r][at])
                                                    : load(rows[r] + at + (kForm == CP_LANEWISE ? v * kLanes<T> : 0));
        sums[r][v] = multiply_add_words<kWordValues>(row, columns[v], sums[r][v]);
      }
    }
  }
}

}  // namespace convprim::CP_ISA
