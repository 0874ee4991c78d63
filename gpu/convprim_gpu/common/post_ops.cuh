// The formulas of the post-ops. Each comparison is false for NaN, which therefore passes through.
#pragma once

// A unary one is of(x, alpha, beta), with the constants of convprim_conf/problem/post_ops.py. A binary one is of(x, y).
#define POST_OP(name, parameters, formula) \
  struct name {                            \
    template <class T>                     \
    __device__ static T of parameters {    \
      return formula;                      \
    }                                      \
  };
#define UNARY(name, formula) POST_OP(name, (T x, [[maybe_unused]] T alpha = 0, [[maybe_unused]] T beta = 0), formula)
#define BINARY(name, formula) POST_OP(name, (T x, T y), formula)

// Within one unit in the last place. A true division has a branch, which keeps a thread from overlapping its values.
__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline double reciprocal(double x) { return 1 / x; }

namespace op {

// clang-format off
UNARY(relu,        x < 0 ? T(0) : x)
UNARY(leaky_relu,  x > 0 ? x : alpha * x)
UNARY(clip,        x < alpha ? alpha : x > beta ? beta : x)
UNARY(linear,      alpha * x + beta)
UNARY(sigmoid,     reciprocal(1 + ::exp(-x)))
UNARY(tanh,        ::tanh(x))
UNARY(gelu,        x / 2 * ::erfc(x * T(-0.70710678118654752)))
// (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 sqrt(2 / pi).
UNARY(gelu_tanh,   x * sigmoid::of(T(1.5957691216057308) * (x + T(0.044715) * x * x * x)))
UNARY(silu,        x * sigmoid::of(x))
UNARY(elu,         x > 0 ? x : alpha * ::expm1(x))
UNARY(softplus,    x > 20 ? x : ::log1p(::exp(x)))
UNARY(mish,        x * ::tanh(softplus::of(x)))
UNARY(hardsigmoid, clip::of(x + 3, T(0), T(6)) * T(1. / 6))
UNARY(hardswish,   x * hardsigmoid::of(x))
UNARY(abs,         ::fabs(x))
UNARY(exp,         ::exp(x))
UNARY(log,         ::log(x))
UNARY(sqrt,        ::sqrt(x))
UNARY(square,      x * x)
UNARY(pow,         alpha == T(0.5) ? ::sqrt(x) : alpha == T(-0.5) ? 1 / ::sqrt(x) : ::pow(x, alpha))
UNARY(round,       ::rint(x))

BINARY(add,     x + y)
BINARY(sub,     x - y)
BINARY(mul,     x * y)
BINARY(div,     x / y)
BINARY(maximum, x < y || y != y ? y : x)
BINARY(minimum, x > y || y != y ? y : x)
BINARY(prelu,   x > 0 ? x : x * y)
// clang-format on

// Adds its operand as it is: the bias, or the output when accumulating.
struct sum {};

}  // namespace op

#undef POST_OP
#undef UNARY
#undef BINARY
