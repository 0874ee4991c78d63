// The register tile of the tuned kernels.
#pragma once

#include "convprim_cpu/epilogue/target.h"
#include "convprim_cpu/micro/shuffled.h"
#include "convprim_cpu/tasks/conf.h"

namespace convprim::CP_ISA {

constexpr int kTileRows = 6, kMostSums = kTileRows * kTileVectors;

constexpr bool repeats(cp_form form) { return form == CP_REPEATED || form == CP_REPEATED_WEIGHTS; }
constexpr bool has_shuffled_panel(cp_form form) { return form == CP_SHUFFLED || form == CP_REPEATED; }
constexpr bool shuffles_y(cp_form form) { return form == CP_SHUFFLED_WEIGHTS || form == CP_REPEATED_WEIGHTS; }

// Every row moves on by the same step, and so does the panel.
struct Loop {
  int64_t count = 1, row_step = 0, panel_step = 0;
};

// Memory that a later tile will want. Each step asks for a little of it.
struct Ahead {
  const char* next;
  int64_t step;
};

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

template <cp_form kForm, int kWordValues, class T>
CP_INLINE auto row_of(const T* row) {
  if constexpr (kForm == CP_BROADCAST) {
    return factor(row);
  } else if constexpr (repeats(kForm)) {
    return repeat<kWordValues>(row);
  } else {
    return load(row);
  }
}

template <cp_form kForm, int kWordValues, class T>
CP_INLINE Vector<T> column_of(const T* panel, int vector) {
  if constexpr (shuffles_y(kForm)) {
    constexpr int kStored = repeats(kForm) ? kTileVectors / kWordValues : 1;
    return trade_lanes(load(panel + vector % kStored * kLanes<T>), vector / kStored);
  } else {
    return load(panel + vector * kLanes<T>);
  }
}

// Adds row r times vector v of the panel to sums[r][v]. An integer is a word of kWordValues values, whose products are
// all added, and so may a float be one of two bfloat16. Of a row it takes:
// - CP_BROADCAST: one value, for all lanes.
// - CP_LANEWISE: a vector for each of the panel's.
// - CP_DOT: one vector for all of them. Each vector of sums is one output.
// - CP_SHUFFLED: the same, for groups of kVectors channels. The panel and the sums are shuffled, as in shuffled.h.
// - CP_REPEATED: kWordValues floats, repeated along the lanes, and shuffled too. It gives a narrow panel a full tile.
// - CP_SHUFFLED_WEIGHTS and CP_REPEATED_WEIGHTS: the same for backward-weights, where the panel is y as it comes.
template <cp_form kForm, int kWordValues, bool kFetchesPanel = false, class T, int kRows, int kVectors>
CP_INLINE void add_step(Vector<T> (&sums)[kRows][kVectors], const T* const (&rows)[kRows], int64_t at, const T* panel) {
  constexpr int kPrefetchValues = 1024 / sizeof(T);
  if constexpr (kForm >= CP_DOT && kRows <= kVectors + kExtraRows) {
    // The registers can hold the shorter side.
    Vector<T> vectors[kRows];
    CP_UNROLL for (int r = 0; r < kRows; ++r) vectors[r] = row_of<kForm, kWordValues>(rows[r] + at);
    CP_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (shuffles_y(kForm) && !kExtraRows) hide(panel);  // loads y again, since no register is left to keep it
      const Vector<T> column = column_of<kForm, kWordValues>(panel, v);
      CP_UNROLL for (int r = 0; r < kRows; ++r) add_product(sums[r][v], vectors[r], column);
    }
  } else {
    Vector<T> columns[kVectors];
    CP_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = column_of<kForm, kWordValues>(panel, v);
      if (kFetchesPanel) __builtin_prefetch(panel + v * kLanes<T> + kPrefetchValues);
    }
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      if constexpr (kForm == CP_LANEWISE && kWordValues > 1) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v)
            add_product<kWordValues>(sums[r][v], load(rows[r] + at + v * kLanes<T>), columns[v]);
      } else if constexpr (kForm == CP_LANEWISE) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v)
            add_product_from(sums[r][v], rows[r] + at + v * kLanes<T>, columns[v]);
      } else {
        add_products<kForm == CP_BROADCAST ? kWordValues : 1>(sums[r], row_of<kForm, kWordValues>(rows[r] + at),
                                                              columns);
      }
    }
  }
}

constexpr int kUnrolledSteps = 4;

// Takes what it can of a walk over a dense panel. Where a row's values are adjacent, the addresses count the steps.
template <int kWordValues, bool kFetchesPanel, bool kIsAdjacent, class T, int kRows, int kVectors>
CP_INLINE void add_unrolled(Vector<T> (&sums)[kRows][kVectors], const T* const (&rows)[kRows], Walk<T>& walk,
                            Ahead* ahead) {
  constexpr int kWidth = kVectors * kLanes<T>;
  for (; walk.left >= kUnrolledSteps; walk.left -= kUnrolledSteps, walk.panel += kUnrolledSteps * kWidth) {
    hide(walk.at), hide(walk.panel), hide(walk.left);
    CP_UNROLL for (int i = 0; i < kUnrolledSteps; ++i, walk.at += kIsAdjacent ? 1 : walk.loop.row_step) {
      if (!kIsAdjacent) hide(walk.at);
      add_step<CP_BROADCAST, kWordValues, kFetchesPanel>(sums, rows, walk.at, walk.panel + i * kWidth);
      if (ahead && i % 2) __builtin_prefetch(ahead->next += 2 * ahead->step, 0, 2);
    }
  }
}

template <cp_form kForm, int kWordValues, bool kFetchesPanel, class T, int kRows, int kVectors>
CP_INLINE void accumulate(Vector<T> (&sums)[kRows][kVectors], const T* const (&rows)[kRows], Walk<T> walk,
                          Ahead& ahead) {
  if constexpr (kForm == CP_BROADCAST && kVectors == 1) {
    // So few sums would each wait for their last product, so every other step has sums of its own.
    if (walk.left >= 4 * kUnrolledSteps) {
      Vector<T> others[kRows][1] = {};
      for (; walk.left >= 2 && walk.goes_on(); walk.step()) {
        add_step<kForm, kWordValues>(sums, rows, walk.at, walk.panel), walk.step();
        add_step<kForm, kWordValues>(others, rows, walk.at, walk.panel);
      }
      CP_UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] += others[r][0];
    }
  } else if constexpr (kForm == CP_BROADCAST && kRows >= 4) {
    if (walk.loop.panel_step == kVectors * kLanes<T>) {
      walk.loop.row_step == 1 ? add_unrolled<kWordValues, kFetchesPanel, true>(sums, rows, walk, &ahead)
                              : add_unrolled<kWordValues, kFetchesPanel, false>(sums, rows, walk, &ahead);
    }
  }
  for (; walk.goes_on(); walk.step()) {
    add_step<kForm, kWordValues, kFetchesPanel>(sums, rows, walk.at, walk.panel);
    if (kForm != CP_LANEWISE && kVectors > 1) __builtin_prefetch(ahead.next += ahead.step, 0, 2);
  }
}

template <int kVectors>
__attribute__((noinline)) void put_narrowed(Vector<float> (*sums)[kVectors], int count, const Row* rows,
                                            const Target<float> to) {
  for (int r = 0; r < count; ++r) to.put<Bfloat16Bits>(rows[r].out, 0, sums[r]);
}

// For each row, what lies `distance` bytes beyond its results.
template <int kRows, int kVectors>
CP_INLINE void fetch_outputs(const void* data, const Row* rows, int64_t value_bytes, int64_t distance) {
  if (!distance) return;
  CP_UNROLL for (int r = 0; r < kRows; ++r) {
    const char* later = static_cast<const char*>(data) + distance + rows[r].out * value_bytes;
    hide(later);
    CP_UNROLL for (int line = 0; line < kVectors * kVectorBytes; line += kLineBytes)
        __builtin_prefetch(later + line, 0, 2);
  }
}

template <cp_form kForm, class T, int kRows, int kVectors>
CP_INLINE void finish(Vector<T> (&sums)[kRows][kVectors], const Row* rows, const Target<T>& target,
                      int64_t fetch_distance = 0) {
  // The usual case reads little of the target, since a shallow tile feels each instruction.
  if (!has_shuffled_panel(kForm) && kForm != CP_DOT && __builtin_expect(target.only_adds_bias_and_clamps(), 1)) {
    T* const data = target.data;
    fetch_outputs<kRows, kVectors>(data, rows, sizeof(T), fetch_distance);
    target.add_bias_and_clamp(0, sums);
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      T* out = data + rows[r].out;
      hide(out);
      CP_UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes<T>, sums[r][v]);
    }
    return;
  }
  Target<T> to = target;  // which no store can change
  if (kForm == CP_BROADCAST && !kIsInteger<T> && to.biased_rows) {
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      CP_UNROLL for (auto& sum : sums[r]) sum += to.bias[rows + r - to.biased_rows];
    }
    to.bias = nullptr;
  }
  const int64_t value_bytes = kForm == CP_BROADCAST || kIsInteger<T> ? to.value_bytes() : sizeof(T);
  fetch_outputs<kRows, has_shuffled_panel(kForm) ? 1 : kVectors>(to.data, rows, value_bytes, fetch_distance);
  if constexpr (kIsInteger<T>) {
    if (to.requantises()) return to.requantise(rows, sums);
  }
  if constexpr (kSame<T, float> && kForm == CP_BROADCAST) {
    if (to.narrows) {
      // By way of memory. Rounding needs registers, for which GCC would spill some sums through all the steps.
      Vector<T> waiting[kRows][kVectors];
      CP_UNROLL for (int r = 0; r < kRows; ++r) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v) waiting[r][v] = sums[r][v];
      }
      return put_narrowed(waiting, kRows, rows, to);
    }
  }
  if constexpr (has_shuffled_panel(kForm)) {
    Vector<T> totals[kRows][1];
    CP_UNROLL for (int r = 0; r < kRows; ++r) totals[r][0] = add_shuffled<kVectors>(sums[r]);
    to.put(rows, totals);
  } else if constexpr (kForm == CP_DOT) {
    Vector<T> all[kRows * kVectors];
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      CP_UNROLL for (int v = 0; v < kVectors; ++v) all[r * kVectors + v] = sums[r][v];
    }
    T totals[round_up(kRows * kVectors, kLanes<T>)];
    add_lanes_of_each<kRows * kVectors>(all, totals);
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      __builtin_memcpy(to.data + rows[r].out, totals + r * kVectors, kVectors * sizeof(T));
    }
  } else if constexpr (kVectors == 1) {
    to.put(rows, sums);
  } else {
    CP_UNROLL for (int r = 0; r < kRows; ++r) to.put(rows[r].out, 0, sums[r]);
  }
}

}  // namespace convprim::CP_ISA
