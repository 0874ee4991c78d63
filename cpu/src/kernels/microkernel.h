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

// Whether the outputs of all groups lie along the lanes, as if they were one group's.
constexpr bool joins_groups(cp_form form) { return form == CP_LANEWISE || form == CP_CROSSED; }

// Every row moves on by the same step, and so does the panel.
struct Loop {
  int64_t count = 1, row_step = 0, panel_step = 0;
};

// Memory that a later tile will want. Each step asks for a little of it.
struct Ahead {
  const char* next;
  int64_t step;
};

// Hides how a value changes, or the compiler would keep a pointer for each row and loop, and run out of registers.
template <class T>
CP_INLINE void hide(T& value) {
  asm("" : "+r"(value));
}

// Where a loop has got to. The kernels use this and no lambdas, which can keep the sums out of the registers.
template <class T>
struct Walk {
  const Loop& loop;
  int64_t at;  // the rows' offset
  const T* panel;
  int64_t left = loop.count;

  CP_INLINE bool goes_on() {
    hide(at), hide(panel);
    return left != 0;
  }
  CP_INLINE void step() { --left, at += loop.row_step, panel += loop.panel_step; }
  CP_INLINE Walk inside(const Loop& inner) const { return {inner, at, panel}; }
};

template <cp_form kForm, int kVector, class T>
CP_INLINE Vector<T> column_of(const T* panel) {
  if constexpr (kForm == CP_CROSSED_WEIGHTS) {
    return crossed<kVector>(load(panel));
  } else {
    return load(panel + kVector * kLanes<T>);
  }
}

template <cp_form kForm, int kVector = 0, class T, int kRows, int kVectors>
CP_INLINE void add_columns(Vector<T> (&sums)[kRows][kVectors], const Vector<T> (&rows)[kRows], const T* panel) {
  const Vector<T> column = column_of<kForm, kVector>(panel);
  CP_UNROLL for (int r = 0; r < kRows; ++r) add_product(sums[r][kVector], rows[r], column);
  if constexpr (kVector + 1 < kVectors) add_columns<kForm, kVector + 1>(sums, rows, panel);
}

// Adds row r times vector v of the panel to sums[r][v]. An integer is a word of kWordValues values, whose products are
// all added. Of a row it takes:
// - CP_BROADCAST: one value, for all lanes.
// - CP_LANEWISE: a vector for each of the panel's.
// - CP_DOT: one vector for all of them. Each vector of sums is one output.
// - CP_CROSSED: the same, for groups of kVectors channels. Lane l of vector v of the sums is for output l ^ v.
// - CP_CROSSED_WEIGHTS: the same for backward-weights, where the panel is one vector of y.
template <cp_form kForm, int kWordValues, class T, int kRows, int kVectors>
CP_INLINE void add_step(Vector<T> (&sums)[kRows][kVectors], const T* const (&rows)[kRows], int64_t at, const T* panel) {
  constexpr int kPrefetchValues = 1024 / sizeof(T);
  if constexpr (kForm >= CP_DOT && kRows <= kVectors + kVectorBytes / 32) {
    // The registers can hold the shorter side.
    Vector<T> vectors[kRows];
    CP_UNROLL for (int r = 0; r < kRows; ++r) vectors[r] = load(rows[r] + at);
    add_columns<kForm>(sums, vectors, panel);
  } else {
    static_assert(kForm != CP_CROSSED_WEIGHTS || kVectors == 2);
    Vector<T> columns[kVectors];
    CP_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = v && kForm == CP_CROSSED_WEIGHTS ? column_of<kForm, 1>(panel) : load(panel + v * kLanes<T>);
      if (kVectorBytes == 64 && kForm == CP_BROADCAST) __builtin_prefetch(panel + v * kLanes<T> + kPrefetchValues);
    }
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      CP_UNROLL for (int v = 0; v < kVectors; ++v) {
        if constexpr (kForm == CP_LANEWISE) {
          add_product<T>(sums[r][v], rows[r] + at + v * kLanes<T>, columns[v]);
        } else {
          add_product<kWordValues>(
              sums[r][v], kForm == CP_BROADCAST ? broadcast(load_word(rows[r] + at)) : load(rows[r] + at), columns[v]);
        }
      }
    }
  }
}

template <cp_form kForm, int kWordValues, class T, int kRows, int kVectors>
CP_INLINE void accumulate(Vector<T> (&sums)[kRows][kVectors], const T* const (&rows)[kRows], Walk<T> walk,
                          Ahead& ahead) {
  constexpr int kUnrolled = 4, kWidth = kVectors * kLanes<T>;
  constexpr bool kFetches = kForm != CP_LANEWISE && kVectors > 1;
  if (kForm == CP_BROADCAST && kRows >= 4 && walk.loop.row_step == 1 && walk.loop.panel_step == kWidth) {
    for (; walk.left >= kUnrolled; walk.left -= kUnrolled, walk.at += kUnrolled, walk.panel += kUnrolled * kWidth) {
      hide(walk.at), hide(walk.panel), hide(walk.left);
      CP_UNROLL for (int i = 0; i < kUnrolled; ++i) {
        add_step<kForm, kWordValues>(sums, rows, walk.at + i, walk.panel + i * kWidth);
        if (kFetches && i % 2) __builtin_prefetch(ahead.next += 2 * ahead.step, 0, 2);
      }
    }
  }
  for (; walk.goes_on(); walk.step()) {
    add_step<kForm, kWordValues>(sums, rows, walk.at, walk.panel);
    if (kFetches) __builtin_prefetch(ahead.next += ahead.step, 0, 2);
  }
}

}  // namespace convprim::CP_ISA
