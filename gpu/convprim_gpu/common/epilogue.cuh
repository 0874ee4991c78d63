// Bias and post-ops on finished sums. A kernel is given its chain as Steps<...>, and supplies a loader that knows where
// in the output its values belong.
#pragma once

#include "convprim_gpu/common/common.cuh"
#include "convprim_gpu/common/post_ops.cuh"

template <class Wide>
__device__ inline Wide value_of(const Constant& constant) {
  return sizeof(Wide) == 8 ? Wide(constant.as_double) : Wide(constant.as_float);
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
  static constexpr int kLength = sizeof...(Step);
  using Params = EpilogueParams<kLength>;

  template <class Wide, int kCount, class Loader>
  __device__ static void apply(Wide (&values)[kCount], const Params& params, const Loader& loader) {
    [[maybe_unused]] int index = 0;
    (Step::apply(values, params.steps[index++], loader), ...);
  }
};

__device__ inline int weights_zero_point(const QuantParams& quant, i64 channel) {
  const int* table = reinterpret_cast<const int*>(quant.weights_zero_points.data);
  return table ? table[channel] : quant.weights_zero_point;
}

// How far the value lies above Out's lowest, or some negative number.
template <class Out, bool kMayBeNan>
__device__ inline int level_of(float value, const QuantParams& quant) {
  if (kMayBeNan && is_nan(value)) value = 0;
  const float quotient = fmaf(value, quant.dst_inverse[0], value * quant.dst_inverse[1]);
  // A subnormal's bits count units of the smallest, so this sum is rounded half to even and is its own conversion.
  const u32 zero_level = quant.dst_zero_point + (kSame<Out, int8> ? 128 : 0);
  return __float_as_uint(fmaf(quotient, __uint_as_float(1), __uint_as_float(zero_level)));
}

template <class Out>
__device__ inline unsigned short saturated_pair(int low_level, int high_level) {
  u32 pair;
#if __CUDA_ARCH__ >= 720
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(high_level), "r"(low_level));
#else
  pair = min(max(high_level, 0), 255) << 8 | min(max(low_level, 0), 255);
#endif
  return kSame<Out, int8> ? pair ^ 0x8080 : pair;
}

// Takes sums through the chain, and through quantisation where there is any. They stay wide unless Out is an integer.
template <class Out, class Chain, class Sum, int kCount, class Loader>
__device__ inline auto finish(Sum (&sums)[kCount], const typename Chain::Params& params, const Loader& loader) {
  const QuantParams& quant = params.quant;
  if constexpr (!kSame<Sum, u32>) {
    Chain::apply(sums, params, loader);
    Pack<Sum, kCount> results;
    UNROLL for (int i = 0; i < kCount; ++i) results.at[i] = sums[i];
    return results;
  } else {
    if (quant.integer_bias.data)
      loader.template for_each<u32, false>(quant.integer_bias, [&](int i, u32 bias) { sums[i] += bias; });
    if constexpr (kSame<Out, int32>) {
      int exact[kCount];
      UNROLL for (int i = 0; i < kCount; ++i) exact[i] = sums[i];
      return finish<Out, Chain>(exact, params, loader);
    } else {
      float values[kCount];
      const auto scale = [&](int i, float weights_scale) {
        values[i] = float(int(sums[i])) * quant.src_scale * weights_scale;
      };
      if (quant.weights_scales.data) {
        loader.template for_each<float, false>(quant.weights_scales, scale);
      } else {
        UNROLL for (int i = 0; i < kCount; ++i) scale(i, quant.weights_scale);
      }
      auto wide = finish<Out, Chain>(values, params, loader);
      if constexpr (sizeof(Out) > 1) {
        return wide;
      } else {
        // Without a chain, only a product that overflowed and then met a scale of 0 is NaN.
        if (quant.dst_boost != 1 || fabsf(quant.src_scale) > 0x1p96f) {
          UNROLL for (float& value : wide.at) value = is_nan(value) ? 0 : value * quant.dst_boost;
        }
        const auto level = [&](int i) { return level_of<Out, (Chain::kLength > 0)>(wide.at[i], quant); };
        Pack<Out, kCount> levels;
        if (kCount == 1) levels.at[0] = Out(saturated_pair<Out>(level(0), 0));
        UNROLL for (int i = 0; i < kCount / 2; ++i) {
          reinterpret_cast<unsigned short*>(levels.at)[i] = saturated_pair<Out>(level(2 * i), level(2 * i + 1));
        }
        return levels;
      }
    }
  }
}

// The loader for adjacent channels of one pixel.
template <class Coordinate, int kCount>
struct PixelChannels {
  const Position<Coordinate>& pixel;
  i64 channel;

  template <class T, bool kByPixel, class Body>
  __device__ void for_each(const DeviceTensor& operand, const Body& body) const {
    const T* first = reinterpret_cast<const T*>(operand.data) + (kByPixel ? pixel.offset_in(operand) : 0);
    if (kCount > 1 && operand.takes_vectors) {
      const auto values = *reinterpret_cast<const Pack<T, kCount>*>(first + channel);
      UNROLL for (int i = 0; i < kCount; ++i) body(i, values.at[i]);
    } else {
      UNROLL for (int i = 0; i < kCount; ++i) body(i, first[(channel + i) * operand.stride[1]]);
    }
  }
};
