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

// A ReLU or a clip in the registers, or neither.
template <class T>
struct Bounds {
  bool clamps = false;
  T lowest = 0, highest = 0;

  // `activation` may be null, or another.
  static Bounds of(const cp_step* activation) {
    if (!activation || !Clamp::does(*activation)) return {};
    return {true, T(Clamp::of(*activation).lowest), T(Clamp::of(*activation).highest)};
  }

  template <int kVectors>
  CP_INLINE void apply(Vector<T> (&sums)[kVectors]) const {
    if (!kIsInteger<T> && clamps)
      CP_UNROLL for (auto& sum : sums) sum = clamp(sum, broadcast(lowest), broadcast(highest));
  }
  template <int kRows, int kVectors>
  CP_INLINE void apply(Vector<T> (&sums)[kRows][kVectors]) const {
    if (!kIsInteger<T> && clamps) CP_UNROLL for (auto& row : sums) apply(row);
  }
};

// What a kernel is built for, where tests for the rest would slow each pixel. Each also does what those before it do.
// kAddend must have one, and only kAny takes spare lanes.
enum class Finish { kOnlyStores, kBiasAndClamp, kAddend, kAny };

template <class T>
struct Target {
  T* data;
  const T* bias = nullptr;    // by column, or else for each of `biased_rows`
  const T* addend = nullptr;  // laid out like `data`, which it may be
  Bounds<T> bounds{};
  bool narrows = false;  // `data` and `addend` hold bfloat16, for an even number of channels
  // With a requantiser, `data` holds bytes, and column 0 is this channel.
  const Requantiser* requantiser = nullptr;
  int64_t channel = 0;
  bool is_fetched = false;           // an earlier tile has asked for `data`
  int spare = 0;                     // lanes of the last vector, which lie beyond the channels
  const Row* biased_rows = nullptr;  // which only the microkernel's `finish` heeds

  static Target summing(T* sums, bool adds) { return {.data = sums, .addend = adds ? sums : nullptr}; }
  bool requantises() const { return kIsInteger<T> && requantiser; }
  bool only_stores() const { return !bias && !bounds.clamps && only_adds_bias_and_clamps(); }
  bool only_adds_bias_and_clamps() const { return !addend && !spare && !narrows && !biased_rows && !requantises(); }
  int64_t value_bytes() const { return requantises() ? 1 : narrows ? 2 : sizeof(T); }

  template <class Stored>
  Stored* stored() const {
    return reinterpret_cast<Stored*>(data);
  }
  void move_by(int64_t values) {
    data = reinterpret_cast<T*>(stored<char>() + values * value_bytes());
    if (addend) addend = reinterpret_cast<const T*>(reinterpret_cast<const char*>(addend) + values * value_bytes());
  }

  // For one of several shares of the sum, which add up in `data`.
  void limit_to(int64_t share, int64_t shares) {
    if (share > 0) bias = nullptr, addend = data;
    if (share + 1 < shares) bounds.clamps = false;
  }

  // `Stored` is Bfloat16Bits if it narrows.
  template <class Stored = T, Finish kFinish = Finish::kAny, int kVectors>
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> (&sums)[kVectors]) const {
    add_and_clamp<Stored, kFinish>(row, column, sums), write<Stored, kFinish>(row + column, sums);
  }
  template <class Stored = T, Finish kFinish = Finish::kAny>
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> vector) const {
    Vector<T> sums[] = {vector};
    put<Stored, kFinish>(row, column, sums);
  }
  // For distinct rows. All loads come first, since one waits for any earlier store whose spare lanes cover it.
  template <int kRows>
  CP_INLINE void put(const Row* rows, Vector<T> (&sums)[kRows][1]) const {
    CP_UNROLL for (int r = 0; r < kRows; ++r) add_and_clamp<T, Finish::kAny>(rows[r].out, 0, sums[r]);
    CP_UNROLL for (int r = 0; r < kRows; ++r) write<T, Finish::kAny>(rows[r].out, sums[r]);
  }

  // What `put` does before its stores if it does only this, with one test for all rows. A row's vectors are kSpacing
  // columns apart.
  template <int kSpacing = kLanes<T>, int kRows, int kVectors>
  CP_INLINE void add_bias_and_clamp(int64_t column, Vector<T> (&sums)[kRows][kVectors]) const {
    if (bias) {
      CP_UNROLL for (auto& own : sums) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v) own[v] += load(bias + column + v * kSpacing);
      }
    }
    bounds.apply(sums);
  }

  // In place of `put`, with a requantiser. The stores come last, as one of bytes makes the compiler load all again.
  template <int kRows, int kVectors>
  CP_INLINE void requantise(const Row* rows, Vector<T> (&sums)[kRows][kVectors]) const {
    CP_UNROLL for (int v = 0; v < kVectors; ++v)
        requantiser->apply(sums, v, channel + v * kLanes<T>, bias ? bias + v * kLanes<T> : nullptr);
    CP_UNROLL for (int r = 0; r < kRows; ++r) store_low_bytes_of_each(stored<uint8_t>() + rows[r].out, sums[r], spare);
  }

 private:
  template <class Stored, Finish kFinish, int kVectors>
  CP_INLINE void add_and_clamp(int64_t row, int64_t column, Vector<T> (&sums)[kVectors]) const {
    constexpr bool kMayBias = kFinish != Finish::kOnlyStores, kIsAny = kFinish == Finish::kAny;
    const int unused = kIsAny ? spare : 0;
    if (kMayBias && bias) add(sums, bias + column, unused);
    if (kFinish == Finish::kAddend || (kIsAny && addend))
      add(sums, reinterpret_cast<const Stored*>(addend) + row + column, unused);
    if (kMayBias) bounds.apply(sums);
  }

  template <class Stored, Finish kFinish, int kVectors>
  CP_INLINE void write(int64_t offset, const Vector<T> (&sums)[kVectors]) const {
    Stored* const out = stored<Stored>() + offset;
    const int unused = kFinish == Finish::kAny ? spare : 0;
    if constexpr (!kSame<Stored, T>) {
      if (!unused) return store_bfloat16(out, sums);
    }
    constexpr int kLast = kVectors - 1;
    CP_UNROLL for (int v = 0; v < kLast; ++v) store_wide(out + v * kLanes<T>, sums[v]);
    unused ? store_part(out + kLast * kLanes<T>, sums[kLast], unused)
           : store_wide(out + kLast * kLanes<T>, sums[kLast]);
  }

  template <int kVectors, class Stored>
  CP_INLINE static void add(Vector<T> (&sums)[kVectors], const Stored* values, int spare) {
    CP_UNROLL for (int v = 0; v < kVectors - 1; ++v, values += kLanes<T>) sums[v] += load_wide<T>(values);
    sums[kVectors - 1] += spare ? load_part(values, spare) : load_wide<T>(values);
  }
};

}  // namespace convprim::CP_ISA
