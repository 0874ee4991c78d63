// float32 on 16-bit tensor cores. A value is the sum of kLimbs bfloat16 limbs, of which three hold all its 24 bits.
// Limb i of one operand meets limb j of the other where i + j < kLimbs. Tensor cores truncate as they add, so they
// sum only a short run of products, smallest first, and float32 registers add up the runs.
//
// Given by the builder: kLimbs, which is 0 for operands that are not split.
#pragma once

#include "convprim_gpu/common/common.cuh"

constexpr int kPlanes = kLimbs ? kLimbs : 1;

// Both operands are lifted, so that bfloat16 reaches the last bit of a subnormal. The largest values overflow instead.
constexpr float kLift = 65536;

__device__ inline float without_lift(float sum) { return kLimbs ? sum * (1 / (kLift * kLift)) : sum; }

// Whether the sum must be done again by a plain loop.
__device__ inline bool is_doubtful(float sum) { return kLimbs ? !(fabsf(sum) <= kLargestFloat) : is_nan(sum); }

// Each limb of two values, as one word.
struct Limbs {
  u32 at[kPlanes];
};

__device__ inline Limbs split_pair(float low, float high) {
  Limbs limbs;
  low *= kLift, high *= kLift;
  UNROLL for (int i = 0; i < kPlanes - 1; ++i) {
    const u32 low_bits = __float_as_uint(low), high_bits = __float_as_uint(high);
    limbs.at[i] = __byte_perm(low_bits, high_bits, 0x7632);
    low -= __uint_as_float(low_bits & 0xffff0000);
    high -= __uint_as_float(high_bits & 0xffff0000);
  }
  limbs.at[kPlanes - 1] = round_pair(bfloat16{}, low, high);
  return limbs;
}

// Eight adjacent values, as the tensor cores take them. 8-bit values are exact in bfloat16.
struct Operands {
  Piece planes[kPlanes];

  template <class T>
  __device__ explicit Operands(const Pack<T, kPieceValues>& values, int zero_point = 0) {
    UNROLL for (int i = 0; i < kPieceValues / 2; ++i) {
      const T low = values.at[2 * i], high = values.at[2 * i + 1];
      if constexpr (sizeof(T) == 4) {
        const Limbs limbs = split_pair(low, high);
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) planes[plane].at[i] = limbs.at[plane];
      } else if constexpr (sizeof(T) == 2) {
        planes[0].at[i] = low.bits | u32(high.bits) << 16;
      } else {
        planes[0].at[i] = round_pair(bfloat16{}, low - zero_point, high - zero_point);
      }
    }
  }
};

// Calls body(limb of a, limb of b), for the smallest products first.
template <class Body>
__device__ inline void for_each_limb_pair(const Body& body) {
  UNROLL for (int order = kPlanes - 1; order >= 0; --order) {
    UNROLL for (int i = 0; i < kPlanes; ++i) {
      if (i <= order) body(i, order - i);
    }
  }
}
