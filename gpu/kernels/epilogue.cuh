// Bias and post-ops on finished sums. A kernel is given its chain as Steps<...>, and supplies a loader that knows where
// in the output its values belong.
#pragma once

#include "common.cuh"
#include "post_ops.cuh"

namespace convprim {

template <class Wide>
__device__ inline Wide value_of(const Constant& constant) {
  if constexpr (sizeof(Wide) == 8) {
    return constant.as_double;
  } else {
    return constant.as_float;
  }
}

template <class Out, class Wide>
__device__ inline Out to_output(Wide value, const QuantParams& quant) {
  if constexpr (sizeof(Out) == 1) {
    constexpr float kLowest = kSame<Out, int8> ? -128 : 0;
    // Only the zero point's last bit bears on a tie. Adding the rest first would cost the quotient its low bits.
    const int odd = quant.dst_zero_point & 1;
    const float level =
        op::clip::of(::rint(value / quant.dst_scale + odd) + (quant.dst_zero_point - odd), kLowest, kLowest + 255);
    return Out(level == level ? int(level) : quant.dst_zero_point);
  } else {
    return Out(value);
  }
}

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
    const auto combine = [&](int i, auto other) {
      if constexpr (kSame<Op, op::sum>) {
        values[i] += Wide(other);
      } else {
        values[i] = Op::of(values[i], value_of<Wide>(step.alpha) * (Wide(other) - value_of<Wide>(step.beta)));
      }
    };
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
