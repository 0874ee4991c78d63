// Elementary functions on vectors of float or double, to within a few units in the last place. NaN gives NaN.
#pragma once

#include "convprim_cpu/isa/simd.h"

namespace convprim::CP_ISA {

template <class T>
struct Math {
  using V = Vector<T>;
  using Bits = decltype(V{} < V{});  // integer lanes of the same width

  static constexpr bool kIsDouble = sizeof(T) == 8;
  static constexpr int kFractionBits = kIsDouble ? 52 : 23, kExponentBias = kIsDouble ? 1023 : 127;
  static constexpr T kInfinity = __builtin_inf(), kNan = __builtin_nan("");
  // From here on, every value is an integer.
  static constexpr T kFirstWithoutFraction = kIsDouble ? 0x1p52 : 0x1p23;
  // The high part is short enough that its multiples are exact.
  static constexpr T kLog2High = kIsDouble ? 0x1.62e42fefp-1 : 0x1.62e4p-1;
  static constexpr T kLog2Low = T(0.693147180559945309417232121458176568L - kLog2High);

  static CP_INLINE V all(T value) { return broadcast(value); }
  static CP_INLINE V clamp(V x, T low, T high) { return CP_ISA::clamp(x, all(low), all(high)); }
  static CP_INLINE Bits sign(V x) { return (Bits)x & (Bits)all(-T(0)); }
  static CP_INLINE V abs(V x) { return (V)((Bits)x ^ sign(x)); }
  static CP_INLINE V with_sign(V magnitude, V x) { return (V)((Bits)magnitude | sign(x)); }

  static CP_INLINE V round(V x) {
    const V size = abs(x);
    return with_sign(size < kFirstWithoutFraction ? size + kFirstWithoutFraction - kFirstWithoutFraction : size, x);
  }

  static CP_INLINE V sqrt(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane)
      x[lane] = kIsDouble ? __builtin_sqrt(x[lane]) : __builtin_sqrtf(x[lane]);
    return x;
  }

  static CP_INLINE V exp(V x) {
    constexpr T kBeyondRange = kIsDouble ? 760 : 110;
    Bits power;
    const V rest = reduced_expm1(clamp(x, -kBeyondRange, kBeyondRange), power) + 1;
    // In two steps, to reach the subnormals and Inf.
    return rest * two_to_the(power >> 1) * two_to_the(power - (power >> 1));
  }

  // Saturates above 40, which is past anything that tanh and elu need.
  static CP_INLINE V expm1(V x) {
    Bits power;
    const V rest = reduced_expm1(clamp(x, -40, 40), power), scale = two_to_the(power);
    return scale * rest + (scale - 1);
  }

  static CP_INLINE V log(V x) {
    const Bits is_small = x < T(0x1p-100);
    const V normal = is_small ? x * T(0x1p60) : x;
    // normal = fraction * 2^power, with the fraction within a factor of sqrt(2) of 1.
    const Bits power = ((Bits)abs(normal) - (Bits)all(T(0.70710678118654752))) >> kFractionBits;
    const V fraction = (V)((Bits)abs(normal) - power * ((Bits{} + 1) << kFractionBits));
    const V exponent = to_float(power - (is_small & 60));
    // log(fraction) = 2 atanh(s).
    const V s = (fraction - 1) / (fraction + 1), square = s * s;
    V series{};
    CP_UNROLL for (int odd = kIsDouble ? 21 : 9; odd > 1; odd -= 2) series = (series + T(2) / odd) * square;
    const V result = exponent * kLog2High + (2 * s + (s * series + exponent * kLog2Low));
    return x > 0 ? (x < kInfinity ? result : x) : x == 0 ? all(-kInfinity) : all(kNan);
  }

  // For finite x above -1.
  static CP_INLINE V log1p(V x) {
    const V sum = 1 + x;
    return log(sum) + (x - (sum - 1)) / sum;
  }

  static CP_INLINE V tanh(V x) {
    const V grown = expm1(2 * abs(x));
    return with_sign(grown / (grown + 2), x);
  }

  static CP_INLINE V sigmoid(V x) { return 1 / (1 + exp(-x)); }
  static CP_INLINE V softplus(V x) { return x > 20 ? x : log1p(exp(x)); }

  static CP_INLINE V erfc(V x) {
    // Chebyshev fits of exp(z^2) erfc(z) / t in u = 2t - 1, where t = 3 / (3 + z), for z up to 30.
    // clang-format off
    constexpr T kFloatFit[] = {9.32674843e-5, -0.000132491165, -0.00102737138, -0.000431795532, 0.00895300819,
        0.0398490371, 0.103486847, 0.196742244, 0.29446494, 0.35800231};
    constexpr T kDoubleFit[] = {1.0662399062690185e-9, -6.1815066816371717e-10, -1.2482255298255007e-8,
        1.4690358733183686e-8, 7.1905039242692319e-8, -1.3434522142816199e-7, -3.2812401593897476e-7,
        9.2023306021276509e-7, 1.5805625756135636e-6, -5.8226994477469897e-6, -1.013187660276534e-5,
        3.5853570707961477e-5, 9.2259100502616373e-5, -0.00018276984889123267, -0.0010113539764818448,
        -0.00040413888087025695, 0.008942411539730679, 0.039842587096037005, 0.10348908730024971, 0.1967427857013617,
        0.29446481772329392, 0.35800230236277992};
    // clang-format on
    const V z = clamp(abs(x), 0, 30), t = 3 / (3 + z), u = 2 * t - 1;
    const V tail = exp(-z * z) * t * (kIsDouble ? polynomial(u, kDoubleFit) : polynomial(u, kFloatFit));
    return x < 0 ? 2 - tail : tail;
  }

  // exp(y log x) magnifies the logarithm's rounding, so floats go through doubles, and doubles to the C library.
  static CP_INLINE V pow(V x, T exponent) {
    if (exponent == 2) return x * x;
    if (exponent == T(0.5) || exponent == T(-0.5)) return exponent > 0 ? sqrt(x) : 1 / sqrt(x);
    if constexpr (kIsDouble) {
      for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = __builtin_pow(x[lane], exponent);
    } else {
      double wide[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane) wide[lane] = x[lane];
      for (int at = 0; at < kLanes<T>; at += kLanes<double>) {
        store(wide + at, Math<double>::pow_by_log(load(wide + at), exponent));
      }
      for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = T(wide[lane]);
    }
    return x;
  }

  static CP_INLINE V pow_by_log(V x, T exponent) {
    if (exponent == 0) return all(1);
    const int64_t whole = int64_t(exponent);
    const V size = exp(exponent * log(abs(x)));
    if (whole == exponent) return whole % 2 ? with_sign(size, x) : size;
    return (x < 0) & (x > -kInfinity) ? all(kNan) : size;
  }

 private:
  // Adding this leaves a small integer in the low bits of a float.
  static constexpr T kIntegerShift = T(1.5) * kFirstWithoutFraction;

  static CP_INLINE V to_float(Bits small) { return (V)(small + (Bits)all(kIntegerShift)) - kIntegerShift; }
  static CP_INLINE V two_to_the(Bits power) { return (V)((power + kExponentBias) << kFractionBits); }

  template <int kCount>
  static CP_INLINE V polynomial(V x, const T (&coefficients)[kCount]) {
    V sum{};
    _Pragma("GCC unroll 32") for (const T coefficient : coefficients) sum = sum * x + coefficient;
    return sum;
  }

  // Splits x into power * log(2) + rest, and returns exp(rest) - 1 by its Taylor series.
  static CP_INLINE V reduced_expm1(V x, Bits& power) {
    const V shifted = (x == x ? x : V{}) * T(1.4426950408889634) + kIntegerShift, multiple = shifted - kIntegerShift;
    power = (Bits)shifted - (Bits)all(kIntegerShift);
    const V rest = x - multiple * kLog2High - multiple * kLog2Low;
    constexpr int kTerms = kIsDouble ? 13 : 8;
    double factorial = kIsDouble ? 6227020800.0 : 40320.0;
    V series{};
    CP_UNROLL for (int term = kTerms; term > 1; --term) {
      series = (series + T(1 / factorial)) * rest;
      factorial /= term;
    }
    return rest + rest * series;
  }
};

}  // namespace convprim::CP_ISA
