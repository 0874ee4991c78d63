// Where the microkernel stores its sums, and what it does to them on the way.
#pragma once

#include "convprim_cpu/epilogue/requantise.h"

namespace convprim::CP_ISA {

// A row's offsets in the source and in the target.
struct Row {
  int64_t in, out;
};
constexpr int kRowBytes = 16;
static_assert(sizeof(Row) == kRowBytes);

template <class T>
struct Target {
  T* data;
  const T* bias = nullptr;    // by column
  const T* addend = nullptr;  // laid out like `data`, which it may be
  bool clamps = false;
  T lowest = 0, highest = 0;
  bool narrows = false;  // `data` and `addend` hold bfloat16, in whole vectors
  // With a requantiser, `data` holds bytes, and column 0 is this channel.
  const Requantiser* requantiser = nullptr;
  int64_t channel = 0;
  bool is_fetched = false;  // an earlier tile has asked for `data`
  int spare = 0;            // lanes of the last vector, which lie beyond the channels

  static Target summing(T* sums, bool adds) { return {.data = sums, .addend = adds ? sums : nullptr}; }
  bool requantises() const { return kIsInteger<T> && requantiser; }
  bool only_stores() const { return !bias && !addend && !clamps && !spare && !requantises(); }
  int64_t value_bytes() const { return requantises() ? 1 : narrows ? 2 : sizeof(T); }

  // For one of several shares of the sum, which add up in `data`.
  void limit_to(int64_t share, int64_t shares) {
    if (share > 0) bias = nullptr, addend = data;
    if (share + 1 < shares) clamps = false;
  }

  template <int kVectors>
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> (&sums)[kVectors]) const {
    constexpr int kLast = kVectors - 1;
    if (bias) add(sums, bias + column);
    if (addend) add(sums, addend + row + column);
    if constexpr (!kIsInteger<T>) apply_clamp(sums);
    T* const last = data + row + column + kLast * kLanes<T>;
    CP_UNROLL for (int v = 0; v < kLast; ++v) store(data + row + column + v * kLanes<T>, sums[v]);
    has_spare() ? store_part(last, sums[kLast], spare) : store(last, sums[kLast]);
  }
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> vector) const {
    Vector<T> sums[] = {vector};
    put(row, column, sums);
  }

  // In place of `put`, if it narrows.
  template <int kVectors>
  CP_INLINE void put_narrow(int64_t row, Vector<T> (&sums)[kVectors]) const {
    if (bias) CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(bias + v * kLanes<T>);
    if (const auto* others = reinterpret_cast<const Bfloat16Bits*>(addend))
      CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load_bfloat16(others + row + v * kLanes<T>);
    apply_clamp(sums);
    store_bfloat16(reinterpret_cast<Bfloat16Bits*>(data) + row, sums);
  }

  // In place of `put`, with a requantiser. The stores come last, as one of bytes makes the compiler load all again.
  template <int kRows, int kVectors>
  CP_INLINE void requantise(const Row* rows, Vector<T> (&sums)[kRows][kVectors]) const {
    CP_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t first = channel + v * kLanes<T>;
      Vector<T> offset = requantiser->integer_bias(first);
      if (bias) offset += load(bias + v * kLanes<T>);
      CP_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] =
          in_register(requantiser->levels(sums[r][v] + offset, first));
    }
    CP_UNROLL for (int r = 0; r < kRows; ++r)
        store_low_bytes_of_each(reinterpret_cast<uint8_t*>(data) + rows[r].out, sums[r]);
  }

 private:
  CP_INLINE bool has_spare() const { return !kIsInteger<T> && spare; }

  template <int kVectors>
  CP_INLINE void apply_clamp(Vector<T> (&sums)[kVectors]) const {
    if (clamps) CP_UNROLL for (auto& sum : sums) sum = clamp(sum, broadcast(lowest), broadcast(highest));
  }

  template <int kVectors>
  CP_INLINE void add(Vector<T> (&sums)[kVectors], const T* values) const {
    CP_UNROLL for (int v = 0; v < kVectors - 1; ++v, values += kLanes<T>) sums[v] += load(values);
    sums[kVectors - 1] += has_spare() ? load_part(values, spare) : load(values);
  }
};

}  // namespace convprim::CP_ISA
