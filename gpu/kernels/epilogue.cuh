// Bias and post-ops on finished sums. A kernel is given its chain as Steps<...>, and supplies a loader that knows where
// in the output its values belong.
#pragma once

#include "common.cuh"

namespace convprim {

template <class Wide>
__device__ inline Wide value_of(const Constant& constant) {
  if constexpr (sizeof(Wide) == 8) {
    return constant.as_double;
  } else {
    return constant.as_float;
  }
}

// Each comparison is false for NaN, which therefore passes through.
namespace op {
struct relu {
  template <class T>
  __device__ static T of(T x, T, T) {
    return x < 0 ? T(0) : x;
  }
};
struct clip {
  template <class T>
  __device__ static T of(T x, T low, T high) {
    return x < low ? low : x > high ? high : x;
  }
};
struct linear {
  template <class T>
  __device__ static T of(T x, T scale, T shift) {
    return scale * x + shift;
  }
};
struct add {
  template <class T>
  __device__ static T of(T x, T other) {
    return x + other;
  }
};
}  // namespace op

template <class Op>
struct Unary {
  template <class Wide, int kCount, class Loader>
  __device__ static void apply(Wide (&values)[kCount], const StepParams& step, const Loader&) {
    const Wide alpha = value_of<Wide>(step.alpha), beta = value_of<Wide>(step.beta);
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = Op::of(values[i], alpha, beta);
  }
};

enum class Per { element, channel, sample_channel, tensor };

template <class Op, class Operand, Per kPer>
struct Binary {
  template <class Wide, int kCount, class Loader>
  __device__ static void apply(Wide (&values)[kCount], const StepParams& step, const Loader& loader) {
    const Wide scale = value_of<Wide>(step.alpha), zero_point = value_of<Wide>(step.beta);
    const auto combine = [&](int i, Wide other) { values[i] = Op::of(values[i], scale * (other - zero_point)); };
    if constexpr (kPer == Per::tensor) {
      const Operand* scalar = reinterpret_cast<const Operand*>(step.operand.data);
      const Wide other = scalar ? Wide(*scalar) : value_of<Wide>(step.value);
      UNROLL for (int i = 0; i < kCount; ++i) combine(i, other);
    } else {
      loader.template for_each<Operand, kPer != Per::channel>(step.operand, combine);
    }
  }
};

template <class... Step>
struct Steps {
  using Params = EpilogueParams<sizeof...(Step)>;

  template <class Wide, int kCount, class Loader>
  __device__ static void apply(Wide (&values)[kCount], const Params& params, const Loader& loader) {
    [[maybe_unused]] int index = 0;
    (Step::apply(values, params.steps[index++], loader), ...);
  }
};

}  // namespace convprim
