// The types that sums run in.
#pragma once

#include "convprim_conf/runtime/call.h"

namespace convprim::CP_ISA {

// Unsigned, since int32 sums must wrap.
using Integer = uint32_t;

template <class Real>
struct Complex {
  Real real, imaginary;

  Complex() = default;
  CP_INLINE Complex(Real real, Real imaginary = 0) : real(real), imaginary(imaginary) {}
  template <class Other>
  CP_INLINE Complex(Complex<Other> other) : real(Real(other.real)), imaginary(Real(other.imaginary)) {}

  CP_INLINE void operator+=(Complex other) { real += other.real, imaginary += other.imaginary; }
  CP_INLINE Complex operator*(Complex other) const {
    return {real * other.real - imaginary * other.imaginary, real * other.imaginary + imaginary * other.real};
  }
};

// clang-format off
template <class T> constexpr cp_dtype kDtype = CP_FLOAT32;
template <> inline constexpr cp_dtype kDtype<double> = CP_FLOAT64;
template <> inline constexpr cp_dtype kDtype<Integer> = CP_INT32;
template <> inline constexpr cp_dtype kDtype<Complex<float>> = CP_COMPLEX64;
template <> inline constexpr cp_dtype kDtype<Complex<double>> = CP_COMPLEX128;
// clang-format on

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsComplex = kDtype<T> == CP_COMPLEX64 || kDtype<T> == CP_COMPLEX128;
template <class T>
constexpr bool kIsInteger = kDtype<T> == CP_INT32;

constexpr int64_t kLineBytes = CP_LINE_BYTES;
template <class T>
constexpr int64_t kLineValues = kLineBytes / sizeof(T);

CP_INLINE int lowest_byte(cp_dtype dtype) { return dtype == CP_INT8 ? -128 : 0; }

// For explicit instantiations.
#define CP_FOR_FLOAT_TYPES(MACRO) MACRO(float) MACRO(double)
#define CP_FOR_REAL_TYPES(MACRO) CP_FOR_FLOAT_TYPES(MACRO) MACRO(Integer)
#define CP_FOR_INEXACT_TYPES(MACRO) MACRO(float) MACRO(double) MACRO(Complex<float>) MACRO(Complex<double>)
#define CP_FOR_WIDE_TYPES(MACRO) CP_FOR_INEXACT_TYPES(MACRO) MACRO(Integer)

}  // namespace convprim::CP_ISA
