#include "cpu/src/kernels/tiles.h"

namespace convprim::CP_ISA {
namespace {

template <class T, cp_form kForm, int kWordValues, int kVectors, int kRows>
void run_tile(const T* source, const Row* rows, const T* panel, const Loops& loops, const Target<T>& target,
              Ahead& ahead) {
  const T* starts[kRows];
  Vector<T> sums[kRows][kVectors];
  CP_UNROLL for (int r = 0; r < kRows; ++r) {
    starts[r] = source + rows[r].in;
    CP_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Vector<T>{};
      if (v * kVectorBytes % 64 || kForm != CP_BROADCAST) continue;
      __builtin_prefetch(target.data + rows[r].out + v * kLanes<T>, 1);
      if (target.addend) __builtin_prefetch(target.addend + rows[r].out + v * kLanes<T>);
    }
  }
  const Loop &outer = loops.at[0], &middle = loops.at[1], &inner = loops.at[2], innermost = loops.at[3];
  Ahead own_ahead = ahead;
  for (int64_t i = 0; i < outer.count; ++i) {
    for (int64_t j = 0; j < middle.count; ++j) {
      int64_t at = i * outer.row_step + j * middle.row_step;
      const T* columns = panel + i * outer.panel_step + j * middle.panel_step;
      for (int64_t left = inner.count; left > 0; --left, at += inner.row_step, columns += inner.panel_step) {
        accumulate<kForm, kWordValues>(sums, starts, at, columns, innermost, own_ahead);
      }
    }
  }
  ahead.next = own_ahead.next;

  const Target<T> to = target;
  const auto for_each_sum = [&](const auto& body) __attribute__((always_inline)) {
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      const int64_t row = rows[r].out;
      CP_UNROLL for (int v = 0; v < kVectors; ++v) body(row, v, sums[r][v]);
    }
  };
  if constexpr (kForm == CP_DOT) {
    for_each_sum([&](int64_t row, int v, Vector<T> sum) { to.data[row + v] = add_lanes<T>(sum); });
  } else {
    if (to.bias) for_each_sum([&](int64_t, int v, Vector<T>& sum) { sum += load(to.bias + v * kLanes<T>); });
    if (to.addend)
      for_each_sum([&](int64_t row, int v, Vector<T>& sum) { sum += load(to.addend + row + v * kLanes<T>); });
    if (!kIsInteger<T> && to.clamps) for_each_sum([&](int64_t, int, Vector<T>& sum) { sum = to.clamped(sum); });
    for_each_sum([&](int64_t row, int v, Vector<T> sum) { store(to.data + row + v * kLanes<T>, sum); });
  }
}

constexpr int rows_for(int vectors) { return lesser(kTileRows, kMostSums / vectors); }

template <class T, cp_form kForm, int kWordValues, int kVectors = kForm == CP_DOT ? kDotVectors : kTileVectors>
const typename Tiles<T>::Function* functions_for(int vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return functions_for<T, kForm, kWordValues, kVectors - 1>(vectors);
  }
#define WITH_ROWS(count) run_tile<T, kForm, kWordValues, kVectors, lesser(count, rows_for(kVectors))>
  static constexpr typename Tiles<T>::Function kByRows[kTileRows] = {WITH_ROWS(1), WITH_ROWS(2), WITH_ROWS(3),
                                                                     WITH_ROWS(4), WITH_ROWS(5), WITH_ROWS(6)};
#undef WITH_ROWS
  return kByRows;
}

template <class T>
const typename Tiles<T>::Function* functions_for(cp_form form, int vectors, [[maybe_unused]] int word_values) {
  if constexpr (kIsInteger<T>) {
    if constexpr (kVectorBytes == 64) {
      if (word_values == 4) return functions_for<T, CP_BROADCAST, 4>(vectors);
    }
    if constexpr (kVectorBytes > 16) {
      if (word_values == 2) return functions_for<T, CP_BROADCAST, 2>(vectors);
    }
  } else {
    if (form == CP_DOT) return functions_for<T, CP_DOT, 1>(vectors);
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
Tiles<T>::Tiles(cp_form form, int vectors, int word_values)
    : by_rows_(functions_for<T>(form, vectors, word_values)), most_rows_(rows_for(vectors)) {}

#define INSTANTIATE(T) template class Tiles<T>;
CP_FOR_REAL_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
