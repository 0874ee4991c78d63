// AArch64's NEON. Words of four bytes also need I8MM. generic.h, avx2.h and simd.h say what each name means.
#pragma once

#include <arm_neon.h>

#include "convprim_cpu/isa/numbers.h"

namespace convprim::CP_ISA {

// Of the 32 registers, 24 hold sums: enough for four multipliers that each take four cycles.
constexpr int kVectorBytes = 16, kTileVectors = 4, kWideVectors = 4, kExtraRows = 0;
constexpr int kLongRun = 8, kRunRows = 4, kSquareSide = 5, kMostWordValues = 4, kMostShuffled = 4;
constexpr bool kFusesProducts = true, kCanFetchPanels = false, kHasBfloat16Dots = false;

// The types of arm_neon.h only convert to those of simd.h, so its templates would win over overloads that took them.
typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));

template <class V>
CP_INLINE V in_register(V value) {
  asm("" : "+w"(value));
  return value;
}

CP_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
CP_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
CP_INLINE Floats clamp(Floats x, Floats low, Floats high) { return vminq_f32(vmaxq_f32(x, low), high); }

asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".equ .Lnumber_v\\n, \\n\n"
    ".endr");

// Each word's first value goes to the low half.
CP_INLINE uint8x16_t sorted_halves(Words pairs) {
  return vqtbl1q_u8(uint8x16_t(pairs), uint8x16_t{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15});
}

// In assembly, since compilers that may move a sum between registers end up spilling some.
template <int kValues = 1, class V>
CP_INLINE void add_product(V& sum, V a, V b) {
  if constexpr (kValues == 4) {
    // usdot sum.4s, a.16b, b.16b. An assembler knows it only if the whole file may use more than Armv8.0.
    asm(".inst 0x4e809c00 | .Lnumber_%0 | (.Lnumber_%1 << 5) | (.Lnumber_%2 << 16)" : "+w"(sum) : "w"(a), "w"(b));
  } else if constexpr (kValues == 2) {
    asm("smlal %0.4s, %1.4h, %2.4h\n\tsmlal2 %0.4s, %1.8h, %2.8h"
        : "+&w"(sum)
        : "w"(sorted_halves(a)), "w"(sorted_halves(b)));
  } else if constexpr (kSame<V, Floats>) {
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  } else if constexpr (kSame<V, Doubles>) {
    asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(sum) : "w"(a), "w"(b));
  } else {
    asm("mla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  }
}

// A product can take one lane for all, whereas a load that fills the lanes would occupy a multiplier's pipe.
CP_INLINE float factor(const float* from) { return *from; }
CP_INLINE double factor(const double* from) { return *from; }
CP_INLINE uint32_t factor(const uint32_t* from) {
  uint32_t word;
  __builtin_memcpy(&word, static_cast<const void*>(from), sizeof word);
  return word;
}

template <int kValues = 1>
CP_INLINE void add_product(Floats& sum, float a, Floats b) {
  asm("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b));
}
template <int kValues = 1>
CP_INLINE void add_product(Doubles& sum, double a, Doubles b) {
  asm("fmla %0.2d, %2.2d, %1.d[0]" : "+w"(sum) : "w"(a), "w"(b));
}

template <int kValues = 1>
CP_INLINE void add_product(Words& sum, uint32_t a, Words b) {
  if constexpr (kValues == 4) {
    // sudot sum.4s, b.16b, a.4b[0]
    asm(".inst 0x4f00f000 | .Lnumber_%0 | (.Lnumber_%2 << 5) | (.Lnumber_%1 << 16)" : "+w"(sum) : "w"(a), "w"(b));
  } else if constexpr (kValues == 2) {
    // The rows of a tile share the sorting.
    asm("smlal %0.4s, %2.4h, %1.h[0]\n\tsmlal2 %0.4s, %2.8h, %1.h[1]" : "+&w"(sum) : "x"(a), "w"(sorted_halves(b)));
  } else {
    asm("mla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b));
  }
}

template <int kCount>
CP_INLINE void add_lanes_of_each(const Floats* vectors, float* totals) {
  CP_UNROLL for (int i = 0; i < kCount; i += 4) {
    const Floats low = vpaddq_f32(vectors[i], vectors[lesser(i + 1, kCount - 1)]);
    const Floats high = vpaddq_f32(vectors[lesser(i + 2, kCount - 1)], vectors[lesser(i + 3, kCount - 1)]);
    vst1q_f32(totals + i, vpaddq_f32(low, high));
  }
}

CP_INLINE void store_low_bytes(uint8_t* to, Words words) {
  const uint8x16_t bytes = vqtbl1q_u8(uint8x16_t(words), uint8x16_t(vdupq_n_u32(0x0c080400)));
  __builtin_memcpy(to, &bytes, 4);
}

CP_INLINE void store_low_bytes_of_each(uint8_t* to, const Words (&words)[4]) {
  const uint16x8_t low = vuzp1q_u16(uint16x8_t(words[0]), uint16x8_t(words[1]));
  const uint16x8_t high = vuzp1q_u16(uint16x8_t(words[2]), uint16x8_t(words[3]));
  vst1q_u8(to, vuzp1q_u8(uint8x16_t(low), uint8x16_t(high)));
}

CP_INLINE Floats repeat_four(const float* from) { return vld1q_f32(from); }

CP_INLINE Floats butterfly(Floats lanes, int bits) {
  if (bits & 1) lanes = vrev64q_f32(lanes);
  if (bits & 2) lanes = vextq_f32(lanes, lanes, 2);
  return lanes;
}

template <class V, class Order>
CP_INLINE V permute(V lanes, Order order) {
  return V(vqtbl1q_u8(uint8x16_t(lanes), uint8x16_t(order * 0x04040404 + 0x03020100)));
}

CP_INLINE void transpose_half_block(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  CP_UNROLL for (int line = 0; line < 8; line += 4) {
    Floats lines[4];
    CP_UNROLL for (int i = 0; i < 4; ++i) lines[i] = vld1q_f32(from + (line + i) * from_pitch);
    const float32x4x2_t even = vzipq_f32(lines[0], lines[2]), odd = vzipq_f32(lines[1], lines[3]);
    CP_UNROLL for (int half = 0; half < 2; ++half) {
      float* pair = to + 2 * half * to_pitch + line;
      vst1q_f32(pair, vzip1q_f32(even.val[half], odd.val[half]));
      vst1q_f32(pair + to_pitch, vzip2q_f32(even.val[half], odd.val[half]));
    }
  }
}

// These two overload the template of convert.h.
CP_INLINE void copy_run(const float16* from, int64_t from_stride, float* to, int64_t to_stride, int64_t count) {
  const auto* bits = reinterpret_cast<const uint16_t*>(from);
  int64_t i = 0;
  for (; from_stride == 1 && to_stride == 1 && i + 4 <= count; i += 4)
    vst1q_f32(to + i, vcvt_f32_f16(float16x4_t(vld1_u16(bits + i))));
  for (; i < count; ++i) to[i * to_stride] = vcvt_f32_f16(float16x4_t(vdup_n_u16(bits[i * from_stride])))[0];
}

CP_INLINE void copy_run(const float* from, int64_t from_stride, float16* to, int64_t to_stride, int64_t count) {
  auto* bits = reinterpret_cast<uint16_t*>(to);
  int64_t i = 0;
  for (; from_stride == 1 && to_stride == 1 && i + 4 <= count; i += 4)
    vst1_u16(bits + i, uint16x4_t(vcvt_f16_f32(vld1q_f32(from + i))));
  for (; i < count; ++i) bits[i * to_stride] = uint16x4_t(vcvt_f16_f32(vdupq_n_f32(from[i * from_stride])))[0];
}

}  // namespace convprim::CP_ISA
