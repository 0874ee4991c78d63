// Element types and index arithmetic for all kernels.
#pragma once

#include "convprim_conf/problem/dtypes.h"
#include "convprim_gpu/common/params.h"

#define UNROLL _Pragma("unroll")

namespace convprim {

// Python gives these by name.
enum class PaddingMode { zeros, reflect, symmetric, edge, wrap };
enum class Pass { forward, backward_data, backward_weights };

struct PerAxis {
  int at[3];
};

// An argument that is known at compile time.
template <int kValue>
struct Index {
  static constexpr int kAt = kValue;
};

struct float16 {
  unsigned short bits;

  float16() = default;
  explicit __device__ float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat16 {
  unsigned short bits;

  bfloat16() = default;
  explicit __device__ bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// These need compute capability 8.0.
__device__ inline u32 round_pair(bfloat16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
__device__ inline u32 round_pair(float16, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Adjacent elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];

  __device__ void operator+=(const Pack more) { UNROLL for (int i = 0; i < kCount; ++i) at[i] += more.at[i]; }
};

using Piece = Pack<u32, kPieceBytes / 4>;

// Shared-memory addresses are 32-bit offsets, as PTX takes them.
template <class T>
__device__ inline T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}
template <class T>
__device__ inline void store_shared(u32 address, const T& value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Tells the compiler the address space, where it can't follow a pointer.
template <class T>
__device__ inline T load_global(const T* from) {
  __builtin_assume(__isGlobal(from));
  return *from;
}

// Of this thread's warp, or run of warps. The shuffle tells the compiler that the whole warp agrees.
__device__ inline int warp_index(u32 threads = 32) { return __shfl_sync(~0u, threadIdx.x / threads, 0); }

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Programmatic dependent launch: a kernel that starts early touches no global memory until the previous one has ended.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class T>
__device__ constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__device__ inline bool is_nan(T value) {
  return value != value;
}
template <class Real>
__device__ inline bool is_nan(Complex<Real> value) {
  return is_nan(value.real) || is_nan(value.imaginary);
}

// Returns index % by, and leaves index / by in its place.
__device__ inline i64 peel(i64& index, const Divisor& by) {
  const i64 quotient = __umul64hi(u64(index) << 1, by.multiplier) >> by.shift;
  const i64 remainder = index - quotient * by.divisor;
  index = quotient;
  return remainder;
}

// For an index and a divisor below 2^31, the multiplier's high half serves, rounded up.
__device__ inline int peel(int& index, const Divisor& by) {
  const int quotient = __umulhi(u32(index) << 1, u32(by.multiplier >> 32) + 1) >> by.shift;
  const int remainder = index - quotient * int(by.divisor);
  index = quotient;
  return remainder;
}

__device__ inline int peel(int& index, const SmallDivisor& by) {
  const int quotient = __umulhi(u32(index) << 1, by.multiplier), remainder = index - quotient * by.divisor;
  index = quotient;
  return remainder;
}

constexpr float kLargestFloat = 3.4028235e38f;
constexpr i64 kNoOffset = 1ll << 62;  // of a pixel that the tensor lacks

// A pixel (n, d, h, w), or a channel and a tap.
template <class Coordinate>
struct Position {
  i64 lead;
  Coordinate at[3];

  __device__ static Position of_pixel(i64 index, const Divisor& depth, const Divisor& height, const Divisor& width) {
    const Coordinate w = peel(index, width), h = peel(index, height), d = peel(index, depth);
    return {index, {d, h, w}};
  }
  __device__ i64 spatial_offset_in(const DeviceTensor& tensor) const {
    return at[0] * tensor.stride[2] + at[1] * tensor.stride[3] + at[2] * tensor.stride[4];
  }
  __device__ i64 offset_in(const DeviceTensor& tensor) const {
    return lead * tensor.stride[0] + spatial_offset_in(tensor);
  }
};

}  // namespace convprim

// Each kernel is compiled alone, so the files that follow need no namespace.
using namespace convprim;
