// The types that sums run in, and what the header of any instruction set may use.
#pragma once

#include "convprim_conf/runtime/call.h"

#define CP_UNROLL _Pragma("GCC unroll 16")

namespace convprim::CP_ISA {

// Unsigned, since int32 sums must wrap.
using Integer = uint32_t;

template <class T>
constexpr bool kIsInteger = kDtype<T> == CP_INT32;

constexpr int64_t kLineBytes = 64;
template <class T>
constexpr int64_t kLineValues = kLineBytes / sizeof(T);

CP_INLINE int lowest_byte(cp_dtype dtype) { return dtype == CP_INT8 ? -128 : 0; }

// The lanes of both in turn, from lane kFirst of each on. Compilers make a permutation of a list, but not of a loop.
template <int kFirst, int... kListed, class V>
CP_INLINE V zip(V evens, V odds) {
  if constexpr (sizeof...(kListed) == sizeof(V) / sizeof(evens[0])) {
    return V{(kListed % 2 ? odds[kFirst + kListed / 2] : evens[kFirst + kListed / 2])...};
  } else {
    return zip<kFirst, kListed..., sizeof...(kListed)>(evens, odds);
  }
}

// Every other lane of both, from lane kFirst on.
template <int kFirst, int... kListed, class V>
CP_INLINE V unzip(V low, V high) {
  constexpr int kCount = sizeof(V) / sizeof(low[0]);
  if constexpr (sizeof...(kListed) == kCount) {
    return V{(kListed < kCount ? low[kListed % kCount] : high[kListed % kCount])...};
  } else {
    return unzip<kFirst, kListed..., kFirst + 2 * sizeof...(kListed)>(low, high);
  }
}

// For explicit instantiations, and for CP_KERNEL, whose symbols have these names in them.
#define CP_FOR_FLOAT_TYPES(MACRO, ...) MACRO(float32, ##__VA_ARGS__) MACRO(float64, ##__VA_ARGS__)
#define CP_FOR_REAL_TYPES(MACRO, ...) CP_FOR_FLOAT_TYPES(MACRO, ##__VA_ARGS__) MACRO(Integer, ##__VA_ARGS__)
#define CP_FOR_INEXACT_TYPES(MACRO, ...) \
  CP_FOR_FLOAT_TYPES(MACRO, ##__VA_ARGS__) MACRO(complex64, ##__VA_ARGS__) MACRO(complex128, ##__VA_ARGS__)
#define CP_FOR_WIDE_TYPES(MACRO, ...) CP_FOR_INEXACT_TYPES(MACRO, ##__VA_ARGS__) MACRO(Integer, ##__VA_ARGS__)
#define CP_INSTANTIATE(T, function) template decltype(function<T>) function<T>;
#define CP_INSTANTIATE_CLASS(T, name) template class name<T>;

}  // namespace convprim::CP_ISA
