// Where the microkernel stores its sums, and what it does to them on the way.
#pragma once

#include "cpu/src/kernels/requantise.h"

namespace convprim::CP_ISA {

template <class T>
struct Target {
  T* data;
  const T* bias = nullptr;    // by column
  const T* addend = nullptr;  // laid out like `data`, which it may be
  bool clamps = false;
  T lowest = 0, highest = 0;
  // With a requantiser, `data` holds bytes, and column 0 is this channel.
  const Requantiser* requantiser = nullptr;
  int64_t channel = 0;

  bool requantises() const { return kIsInteger<T> && requantiser; }
  bool only_stores() const { return !bias && !addend && !clamps && !requantises(); }
  int64_t value_bytes() const { return requantises() ? 1 : sizeof(T); }
  uint8_t* address(int64_t offset) const { return reinterpret_cast<uint8_t*>(data) + offset * value_bytes(); }

  template <int kVectors>
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> (&sums)[kVectors]) const {
    if (bias) CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(bias + column + v * kLanes<T>);
    if (addend) CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(addend + row + column + v * kLanes<T>);
    if constexpr (kIsInteger<T>) {
      if (requantiser) {
        const Requantiser own = *requantiser;
        CP_UNROLL for (int v = 0; v < kVectors; ++v)
            own.put(sums[v], channel + column + v * kLanes<T>, address(row + column) + v * kLanes<T>);
        return;
      }
    } else if (clamps) {
      CP_UNROLL for (auto& sum : sums) sum = clamp(sum, broadcast(lowest), broadcast(highest));
    }
    CP_UNROLL for (int v = 0; v < kVectors; ++v) store(data + row + column + v * kLanes<T>, sums[v]);
  }
  CP_INLINE void put(int64_t row, int64_t column, Vector<T> vector) const {
    Vector<T> sums[] = {vector};
    put(row, column, sums);
  }
};

}  // namespace convprim::CP_ISA
