// Moves values between arrays of any type and stride, and buffers of the wide type.
#pragma once

#include "cpu/src/kernels/simd.h"

namespace convprim::CP_ISA {

template <class To, class From>
CP_INLINE To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  CP_INLINE explicit BFloat16(float value) {
    const uint32_t wide = bits_as<uint32_t>(value);
    const uint32_t nearest_even = wide + 0x7fff + (wide >> 16 & 1);
    bits = (value != value ? wide | 0x400000 : nearest_even) >> 16;
  }
  CP_INLINE operator float() const { return bits_as<float>(uint32_t(bits) << 16); }
};

// Without branches, so that loops over it vectorise.
struct Float16 {
  uint16_t bits;

  CP_INLINE explicit Float16(float value) {
    const uint32_t wide = bits_as<uint32_t>(value), magnitude = wide & 0x7fffffff;
    const uint32_t normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Next to 0.5, a float's last place is worth 2^-24, so the addition does the rounding.
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) - bits_as<uint32_t>(0.5f);
    const uint32_t number = magnitude < bits_as<uint32_t>(0x1p-14f) ? subnormal : lesser(normal, kInfinity);
    bits = (wide >> 16 & 0x8000) | (magnitude > 0x7f800000 ? kQuietNan : number);
  }
  CP_INLINE operator float() const {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + (magnitude >= kInfinity ? 2 * kExponentGap : kExponentGap);
    const uint32_t subnormal = bits_as<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
    return bits_as<float>(uint32_t(bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }

 private:
  static constexpr uint32_t kExponentGap = (127 - 15) << 23, kInfinity = 0x7c00, kQuietNan = 0x7e00;
};

// Calls body(pointer) with the tensor's data as its own type.
template <class Body>
CP_INLINE void with_typed_data(const Tensor& tensor, const Body& body) {
  switch (tensor.dtype) {
    case CP_FLOAT64:
      return body(reinterpret_cast<double*>(tensor.data));
    case CP_FLOAT32:
      return body(reinterpret_cast<float*>(tensor.data));
    case CP_FLOAT16:
      return body(reinterpret_cast<Float16*>(tensor.data));
    case CP_BFLOAT16:
      return body(reinterpret_cast<BFloat16*>(tensor.data));
  }
}

template <class To, class From>
CP_INLINE void copy_run(const From* __restrict from, int64_t from_stride, To* __restrict to, int64_t to_stride,
                        int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = To(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = To(from[i * from_stride]);
  }
}

// Runs are often a vector or two long, too short for the memcpy that the loop above would become.
template <class T>
CP_INLINE void copy_run(const T* __restrict from, int64_t from_stride, T* __restrict to, int64_t to_stride,
                        int64_t count) {
  if (from_stride == 1 && to_stride == 1 && count >= kLanes<T>) {
    for (int64_t i = 0; i < count - kLanes<T>; i += kLanes<T>) store(to + i, load(from + i));
    store(to + count - kLanes<T>, load(from + count - kLanes<T>));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

}  // namespace convprim::CP_ISA
