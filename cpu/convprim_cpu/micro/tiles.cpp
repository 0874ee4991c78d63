// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/micro/tiles.h"

namespace convprim::CP_ISA {
namespace {

template <class T, int kRows, int kVectors>
CP_INLINE void start(Vector<T> (&sums)[kRows][kVectors], const T* (&starts)[kRows], const T* source, const Row* rows) {
  CP_UNROLL for (int r = 0; r < kRows; ++r) {
    starts[r] = source + rows[r].in;
    CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Vector<T>{};
  }
}

template <cp_form kForm, int kWordValues, bool kFetchesPanel, class T, int kRows, int kVectors>
CP_INLINE void run_loops(Vector<T> (&sums)[kRows][kVectors], const T* const (&rows)[kRows], const T* panel,
                         const Loops& loops, Ahead& ahead) {
  Ahead own_ahead = ahead;
  const Loop innermost = loops.at[3];
  for (Walk<T> outer{loops.at[0], 0, panel}; outer.goes_on(); outer.step()) {
    for (Walk<T> middle = outer.inside(loops.at[1]); middle.goes_on(); middle.step()) {
      for (Walk<T> inner = middle.inside(loops.at[2]); inner.goes_on(); inner.step())
        accumulate<kForm, kWordValues, kFetchesPanel>(sums, rows, inner.inside(innermost), own_ahead);
    }
  }
  ahead.next = own_ahead.next;
}

template <class T, cp_form kForm, int kWordValues, int kVectors, int kRows>
void run_tile(const T* source, const Row* rows, const T* panel, const Loops& loops, const Target<T>& target,
              Ahead& ahead, bool fetches_panel) {
  const T* starts[kRows];
  Vector<T> sums[kRows][kVectors];
  start(sums, starts, source, rows);
  if (kForm == CP_BROADCAST && (target.addend || !target.is_fetched)) {
    // An addend that is not the target itself waits longest, since a store does not hold the sums up.
    const T* slowest = target.addend ? target.addend : target.data;
    const int64_t bytes = target.value_bytes();
    for (int line = 0; line < kVectors * kLanes<T> * bytes; line += kLineBytes) {
      CP_UNROLL for (int r = 0; r < kRows; ++r)
          __builtin_prefetch(reinterpret_cast<const char*>(slowest) + rows[r].out * bytes + line);
    }
  }
  CP_UNROLL for (int r = 0; r < kRows; ++r) hide(starts[r]);
  constexpr bool kCanFetch = kCanFetchPanels && kForm == CP_BROADCAST;
  if (kCanFetch && fetches_panel) {
    run_loops<kForm, kWordValues, kCanFetch>(sums, starts, panel, loops, ahead);
  } else {
    run_loops<kForm, kWordValues, false>(sums, starts, panel, loops, ahead);
  }
  hide(rows);
  finish<kForm>(sums, rows, target);
}

// Many tiles in one call, which spares each its setting up.
template <class T, cp_form kForm, int kWordValues, int kVectors, int kRows>
void run_shallow(const T* source, const Row* rows, const Row* end, const T* panel, const Loops& loops,
                 const Target<T>& target, const RowsAhead& ahead) {
  const Loop outer = loops.at[2], inner = loops.at[3];
  [[maybe_unused]] const bool is_dense = inner.row_step == 1 && inner.panel_step == kVectors * kLanes<T>;
  for (; rows < end; rows += kRows) {
    const T* starts[kRows];
    Vector<T> sums[kRows][kVectors];
    start(sums, starts, source, rows);
    CP_UNROLL for (int r = 0; r < kRows; ++r) hide(starts[r]);
    for (Walk<T> line{outer, 0, panel}; line.goes_on(); line.step()) {
      Walk<T> walk = line.inside(inner);
      if constexpr (kForm == CP_BROADCAST) {
        if (is_dense) add_unrolled<kWordValues, false, true>(sums, starts, walk, nullptr);
      }
      for (; walk.goes_on(); walk.step()) add_step<kForm, kWordValues>(sums, starts, walk.at, walk.panel);
    }
    // Read anew for each tile, since the sums need the registers.
    const Target<T>* unread = &target;
    hide(rows), hide(unread);
    for (int64_t line = 0, at = ahead.in_bytes; line < ahead.in_lines; ++line, at += kLineBytes) {
      CP_UNROLL for (int r = 0; r < kRows; ++r) __builtin_prefetch(reinterpret_cast<const char*>(starts[r]) + at, 0, 2);
    }
    finish<kForm>(sums, rows, *unread, ahead.out_bytes);
  }
}

constexpr bool shuffles(cp_form form) { return form == CP_SHUFFLED || form == CP_SHUFFLED_WEIGHTS; }
template <class T, cp_form kForm, int kWordValues>
constexpr int most_vectors() {
  const bool may_be_wide = kForm == CP_DOT || (kForm == CP_BROADCAST && !kIsInteger<T> && kWordValues == 1);
  return shuffles(kForm) ? kMostShuffledOf<T> : may_be_wide ? kWideVectors : kTileVectors;
}
constexpr int rows_for(int vectors) { return lesser(kTileRows, kMostSums / vectors); }
static_assert(2 * kTileRows % rows_for(kWideVectors) == 0, "see multiply_shallow in macro/image.cpp");

template <class T, cp_form kForm, int kWordValues, int kVectors>
constexpr decltype(Tiles<T>::Functions::shallow) shallow_function() {
  if constexpr (shuffles_y(kForm)) {
    return nullptr;
  } else {
    return run_shallow<T, kForm, kWordValues, kVectors, rows_for(kVectors)>;
  }
}

template <class T, cp_form kForm, int kWordValues, int kVectors = most_vectors<T, kForm, kWordValues>()>
const typename Tiles<T>::Functions* functions_for(int vectors) {
  constexpr int kFewer = shuffles(kForm) ? kVectors / 2 : kVectors - 1;
  if constexpr (kFewer > int(shuffles(kForm)) && !repeats(kForm)) {
    if (vectors < kVectors) return functions_for<T, kForm, kWordValues, kFewer>(vectors);
  }
#define WITH_ROWS(count) run_tile<T, kForm, kWordValues, kVectors, lesser(count, rows_for(kVectors))>
  static constexpr typename Tiles<T>::Functions kFunctions{
      {WITH_ROWS(1), WITH_ROWS(2), WITH_ROWS(3), WITH_ROWS(4), WITH_ROWS(5), WITH_ROWS(6)},
      shallow_function<T, kForm, kWordValues, kVectors>()};
#undef WITH_ROWS
  return &kFunctions;
}

template <cp_form kForm, int kWordValues = kMostWordValues>
const Tiles<Integer>::Functions* word_functions_for(int vectors, int word_values) {
  if constexpr (kWordValues > 2) {
    if (word_values < kWordValues) return word_functions_for<kForm, kWordValues / 2>(vectors, word_values);
  }
  return functions_for<Integer, kForm, kWordValues>(vectors);
}

template <class T>
const typename Tiles<T>::Functions* functions_for(cp_form form, int vectors, [[maybe_unused]] int word_values) {
  if constexpr (kIsInteger<T>) {
    if (word_values > 1)
      return (form == CP_LANEWISE ? word_functions_for<CP_LANEWISE> : word_functions_for<CP_BROADCAST>)(vectors,
                                                                                                        word_values);
  } else {
    if constexpr (kHasBfloat16Dots && sizeof(T) == 4) {
      if (form == CP_BROADCAST && word_values == 2) return functions_for<T, CP_BROADCAST, 2>(vectors);
    }
    if (form == CP_DOT) return functions_for<T, CP_DOT, 1>(vectors);
    if constexpr (kMostShuffledOf<T> > 1) {
      if (form == CP_SHUFFLED) return functions_for<T, CP_SHUFFLED, 1>(vectors);
      if (form == CP_SHUFFLED_WEIGHTS) return functions_for<T, CP_SHUFFLED_WEIGHTS, 1>(vectors);
    }
    if constexpr (kMostShuffled > 1 && sizeof(T) == 4) {
      if (form == CP_REPEATED) return functions_for<T, CP_REPEATED, kTileVectors>(vectors);
      if (form == CP_REPEATED_WEIGHTS) {
        return word_values == 2 ? functions_for<T, CP_REPEATED_WEIGHTS, 2>(vectors)
                                : functions_for<T, CP_REPEATED_WEIGHTS, kTileVectors>(vectors);
      }
    }
  }
  return form == CP_LANEWISE ? functions_for<T, CP_LANEWISE, 1>(vectors) : functions_for<T, CP_BROADCAST, 1>(vectors);
}

}  // namespace

Loops Loops::simplified() const {
  Loops result;
  int outermost = 4;
  for (int i = 3; i >= 0; --i) {
    if (at[i].count == 1) continue;
    Loop* inside = outermost < 4 ? &result.at[outermost] : nullptr;
    if (inside && at[i].row_step == inside->count * inside->row_step &&
        at[i].panel_step == inside->count * inside->panel_step) {
      inside->count *= at[i].count;
    } else {
      result.at[--outermost] = at[i];
    }
  }
  return result;
}

template <class T>
Tiles<T>::Tiles(const cp_boxed_conf& conf, cp_form form, int vectors, int word_values, int64_t row_pitch)
    : functions_(functions_for<T>(form, vectors, word_values)),
      most_rows_(conf.tile_unit == CP_VECTORS ? rows_for(vectors) : kMostTakenRows),
      fetches_panel_(conf.fetches_panels),
      work_{conf.tile_unit, vectors, row_pitch} {}

template <class T>
void Tiles<T>::run_in_pieces(const T* source, const Row* rows, int count, const T* panel, Loops loops, Target<T> target,
                             Ahead& ahead) const {
  Loop* outermost = loops.at;
  while (outermost->count == 1) ++outermost;
  const int64_t all = outermost->count, most = ceil_div(all, ceil_div(loops.steps(), kLongestRun));
  for (int64_t first = 0; first < all; first += most, target.addend = target.data) {
    outermost->count = lesser(most, all - first);
    run_long(source + first * outermost->row_step, rows, count, panel + first * outermost->panel_step, loops, target,
             ahead);
  }
}

CP_FOR_REAL_TYPES(CP_INSTANTIATE_CLASS, Tiles)

}  // namespace convprim::CP_ISA
