// The microkernel in every size, under up to four loops, with what can be done to the sums as they are stored.
#pragma once

#include "cpu/src/kernels/microkernel.h"

namespace convprim::CP_ISA {

struct Loops {
  Loop at[4];  // the innermost comes last

  // Joins the loops that run on from one another, and drops those of one step.
  Loops simplified() const;
  int64_t steps() const { return at[0].count * at[1].count * at[2].count * at[3].count; }
};

// A row's offsets in the source and in the target.
struct Row {
  int64_t in, out;
};

template <class T>
struct Target {
  T* data;
  const T* bias = nullptr;    // by column
  const T* addend = nullptr;  // laid out like `data`, which it may be
  bool clamps = false;
  T lowest = 0, highest = 0;

  bool only_stores() const { return !bias && !addend && !clamps; }
  template <int kVectors>
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> (&sums)[kVectors]) const {
    if (bias) CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(bias + column + v * kLanes<T>);
    if (addend) CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(addend + row + column + v * kLanes<T>);
    if (!kIsInteger<T> && clamps) CP_UNROLL for (auto& sum : sums) sum = clamp(sum, broadcast(lowest), broadcast(highest));
    CP_UNROLL for (int v = 0; v < kVectors; ++v) store(data + row + column + v * kLanes<T>, sums[v]);
  }
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> vector) const {
    Vector<T> sums[] = {vector};
    put(row, column, sums);
  }
};

template <class T>
class Tiles {
 public:
  Tiles() = default;
  Tiles(cp_form form, int vectors, int word_values = 1);

  // Of `left`, such that the last tile is not tiny.
  int next_rows(int64_t left) const {
    return int(left >= 2 * most_rows_ ? most_rows_ : left > most_rows_ ? (left + 1) / 2 : left);
  }
  // With CP_DOT, a vector of sums is added up into one column.
  void run(const T* source, const Row* rows, int count, const T* panel, const Loops& loops, const Target<T>& target,
           Ahead& ahead) const {
    by_rows_[count - 1](source, rows, panel, loops, target, ahead);
  }
  void run_all(const T* source, const Row* rows, int64_t count, const T* panel, const Loops& loops,
               const Target<T>& target, Ahead& ahead) const {
    for (int taken; count > 0; count -= taken, rows += taken)
      run(source, rows, taken = next_rows(count), panel, loops, target, ahead);
  }

  using Function = void (*)(const T*, const Row*, const T*, const Loops&, const Target<T>&, Ahead&);

 private:
  const Function* by_rows_;
  int most_rows_;
};

// Spreads the fetching of `bytes` over `steps`.
CP_INLINE Ahead fetching(const void* start, int64_t bytes, int64_t steps) {
  return {static_cast<const char*>(start), lesser<int64_t>(kVectorBytes, ceil_div(bytes, greater<int64_t>(steps, 1)))};
}

}  // namespace convprim::CP_ISA
