// The shuffled forms of the microkernel give each lane its own input. Where the usual order has vector i hold input i
// of all outputs, lane l of shuffled vector v holds input l % shuffle_factor of output l ^ v.
#pragma once

#include "convprim_cpu/isa/simd.h"

namespace convprim::CP_ISA {

template <class T>
constexpr int kMostShuffledOf = kMostShuffled * sizeof(float) / sizeof(T);

// `butterfly` for floats or doubles.
template <class V, class Floats = Vector<float>>
CP_INLINE V trade_lanes(V lanes, int bits) {
  return V(butterfly(Floats(lanes), bits * int(sizeof lanes[0] / sizeof(float))));
}

// Adds up kCount shuffled vectors of sums, each lane to its output.
template <int kCount, int kFirst = 0, class V, int kVectors>
CP_INLINE V add_shuffled(const V (&sums)[kVectors]) {
  if constexpr (kCount == 1) {
    return sums[kFirst];
  } else {
    constexpr int kHalf = kCount / 2;
    return add_shuffled<kHalf, kFirst>(sums) + trade_lanes(add_shuffled<kHalf, kFirst + kHalf>(sums), kHalf);
  }
}

enum class Order { kUsual, kShuffled };

// Brings `count` values of [input][output] from the other order to this one. An input has `width` outputs.
template <class T>
void rearrange([[maybe_unused]] Order order, [[maybe_unused]] T* values, [[maybe_unused]] int64_t count,
               [[maybe_unused]] int64_t width, [[maybe_unused]] int shuffle_factor) {
  if constexpr (!kIsInteger<T> && kMostShuffledOf<T> > 1) {
    decltype(Vector<T>{} < Vector<T>{}) numbers;
    for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
    const auto rearrange_set = [&](T* set) {
      const auto shuffle_lanes = [&] {
        for (int v = 1; v < shuffle_factor; ++v) store(set + v * width, trade_lanes(load(set + v * width), v));
      };
      if (order == Order::kUsual) shuffle_lanes();
      // Lane l of vector v trades places with that of vector v ^ l, one bit at a time.
      for (int bit = 1; bit < shuffle_factor; bit *= 2) {
        for (int v = bit; v < shuffle_factor; v = (v + 1) | bit) {
          const Vector<T> low = load(set + (v - bit) * width), high = load(set + v * width);
          store(set + (v - bit) * width, numbers & bit ? high : low),
              store(set + v * width, numbers & bit ? low : high);
        }
      }
      if (order == Order::kShuffled) shuffle_lanes();
    };
    for (int64_t first = 0; first < count; first += shuffle_factor * width) {
      for (int64_t output = 0; output < width; output += kLanes<T>) rearrange_set(values + first + output);
    }
  }
}

}  // namespace convprim::CP_ISA
