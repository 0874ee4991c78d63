// Elementary functions on vectors of float or double, to within a few units in the last place. NaN gives NaN.
#pragma once

#include "convprim_cpu/isa/simd.h"

namespace convprim::CP_ISA {

uint32_t unsigned_like(float);
uint64_t unsigned_like(double);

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
    // In two steps, to reach the subnormals and Inf.
    const auto [exponents, rest, slope] = reduce(clamp(x, -kBeyondRange, kBeyondRange), 2 * kExponentBias);
    return (slope * rest + 1) * power_of_two(exponents >> 1) * power_of_two(exponents - (exponents >> 1));
  }

  // Saturates above 40, which is past anything that tanh and elu need.
  static CP_INLINE V expm1(V x) {
    const auto [exponent, rest, slope] = reduce(clamp(x, -40, 40), kExponentBias);
    const V scale = power_of_two(exponent);
    return scale * rest * slope + (scale - 1);
  }

  // 1 + exp(-x). It is Inf below -88.4, or -709.4 in float64, where its reciprocal would be subnormal.
  static CP_INLINE V sigmoid_divisor(V x) {
    const auto [exponent, rest, slope] = reduce(-clamp(x, kIsDouble ? -710 : -89, 40), kExponentBias);
    return power_of_two(exponent) * (slope * rest + 1) + 1;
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

  static CP_INLINE V sigmoid(V x) { return 1 / sigmoid_divisor(x); }
  static CP_INLINE V softplus(V x) { return x > 20 ? x : log1p(exp(x)); }

  // tanh(log(s)) is (s^2 - 1) / (s^2 + 1), here with s = 1 + exp(x).
  static CP_INLINE V mish(V x) {
    const V grown = exp(clamp(x, -kInfinity, 20)), above_one = grown * (grown + 2);
    return x * (above_one / (above_one + 2));
  }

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
  using Unsigned = Vector<decltype(unsigned_like(T()))>;

  // Adding this leaves a small integer in the low bits of a float.
  static constexpr T kIntegerShift = T(1.5) * kFirstWithoutFraction;

  static CP_INLINE V to_float(Bits small) { return (V)(small + (Bits)all(kIntegerShift)) - kIntegerShift; }
  // Only the low bits of `biased` count.
  static CP_INLINE V power_of_two(Unsigned biased) { return (V)(biased << kFractionBits); }

  template <int kCount>
  static CP_INLINE V polynomial(V x, const T (&coefficients)[kCount]) {
    V sum = all(coefficients[0]);
    _Pragma("GCC unroll 32") for (int i = 1; i < kCount; ++i) sum = sum * x + coefficients[i];
    return sum;
  }

  // exp(x) = 2^power * (1 + slope * rest)
  struct Reduced {
    Unsigned biased_power;
    V rest, slope;
  };
  static CP_INLINE Reduced reduce(V x, int bias) {
    // A minimax fit, to 1.3e-8 of exp(rest) - 1, and that function's Taylor series.
    constexpr T kFloatFit[] = {0.00138825174, 0.00836654713, 0.0416672007, 0.166665434, 0.499999981, 1};
    // clang-format off
    constexpr T kDoubleFit[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320,
        1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1};
    // clang-format on
    const V shifted = x * T(1.4426950408889634) + (kIntegerShift + bias), power = shifted - (kIntegerShift + bias);
    const V rest = x - power * kLog2High - power * kLog2Low;
    return {(Unsigned)shifted, rest, kIsDouble ? polynomial(rest, kDoubleFit) : polynomial(rest, kFloatFit)};
  }
};

}  // namespace convprim::CP_ISA
