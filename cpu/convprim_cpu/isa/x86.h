// What avx2.h and avx512.h share.
#pragma once

#include <immintrin.h>

#include "convprim_cpu/isa/numbers.h"

namespace convprim::CP_ISA {

template <class V>
CP_INLINE V in_register(V value) {
  asm("" : "+v"(value));
  return value;
}

// In assembly, since compilers that may move a sum between registers end up spilling some.
template <int kValues = 1, class V>
CP_INLINE void add_product(V& sum, V a, V b) {
  [[maybe_unused]] V product;
  if constexpr (kValues == 4) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kValues == 2 && kSame<decltype(+a[0]), float>) {
    asm("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kValues == 2) {
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
  } else if constexpr (kSame<decltype(+a[0]), float>) {
    asm("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kSame<decltype(+a[0]), double>) {
    asm("vfmadd231pd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    sum = in_register(sum + a * b);
  }
}

template <class V>
CP_INLINE void add_product_from(V& sum, const float* a, V b) {
  asm("vfmadd231ps %1, %2, %0" : "+v"(sum) : "m"(*reinterpret_cast<const float (*)[sizeof(V) / 4]>(a)), "v"(b));
}

// These two overload the template of convert.h.
CP_INLINE void copy_run(const float16* from, int64_t from_stride, float* to, int64_t to_stride, int64_t count) {
  const auto* bits = reinterpret_cast<const uint16_t*>(from);
  int64_t i = 0;
  for (; from_stride == 1 && to_stride == 1 && i + 8 <= count; i += 8)
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits + i))));
  for (; i < count; ++i) to[i * to_stride] = _cvtsh_ss(bits[i * from_stride]);
}

CP_INLINE void copy_run(const float* from, int64_t from_stride, float16* to, int64_t to_stride, int64_t count) {
  auto* bits = reinterpret_cast<uint16_t*>(to);
  int64_t i = 0;
  for (; from_stride == 1 && to_stride == 1 && i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(bits + i), halves);
  }
  for (; i < count; ++i) bits[i * to_stride] = _cvtss_sh(from[i * from_stride], _MM_FROUND_TO_NEAREST_INT);
}

// The rest overload templates of convert.h, transpose.h and matrix.h.
CP_INLINE void copy_evens(const float* from, float* to) {
  const __m256 quarters = _mm256_shuffle_ps(_mm256_loadu_ps(from), _mm256_loadu_ps(from + 7), 0xd8);
  _mm256_storeu_ps(to, _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(quarters), 0xd8)));
}

CP_INLINE void copy_thirds(const float* from, float* to) {
  const __m256i lanes = _mm256_setr_epi32(0, 3, 6, 1, 4, 7, 4, 7);
  const __m256 first_six = _mm256_blend_ps(_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8), 0x92);
  _mm256_storeu_ps(to, _mm256_blend_ps(_mm256_permutevar8x32_ps(first_six, lanes),
                                       _mm256_permutevar8x32_ps(_mm256_loadu_ps(from + 14), lanes), 0xc0));
}

CP_INLINE void interleave_block(const float* evens, const float* odds, float* to) {
  const __m256 first = _mm256_loadu_ps(evens), second = _mm256_loadu_ps(odds);
  _mm256_storeu_ps(to, zip<0>(first, second)), _mm256_storeu_ps(to + 8, zip<4>(first, second));
}

CP_INLINE __m256 load_halves(const float* low, const float* high) {
  return _mm256_set_m128(_mm_loadu_ps(high), _mm_loadu_ps(low));
}

CP_INLINE void deinterleave_block(const float* from, float* evens, float* odds) {
  const __m256 first = load_halves(from, from + 8), second = load_halves(from + 4, from + 12);
  _mm256_storeu_ps(evens, _mm256_shuffle_ps(first, second, 0x88));
  _mm256_storeu_ps(odds, _mm256_shuffle_ps(first, second, 0xdd));
}

CP_INLINE void transpose_half_block(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  // The loads leave two 4 x 4 blocks side by side.
  __m256 lines[4];
  CP_UNROLL for (int i = 0; i < 4; ++i) lines[i] = load_halves(from + i * from_pitch, from + (4 + i) * from_pitch);
  const __m256 low[] = {_mm256_unpacklo_ps(lines[0], lines[1]), _mm256_unpacklo_ps(lines[2], lines[3])};
  const __m256 high[] = {_mm256_unpackhi_ps(lines[0], lines[1]), _mm256_unpackhi_ps(lines[2], lines[3])};
  _mm256_storeu_ps(to, _mm256_shuffle_ps(low[0], low[1], 0x44));
  _mm256_storeu_ps(to + to_pitch, _mm256_shuffle_ps(low[0], low[1], 0xee));
  _mm256_storeu_ps(to + 2 * to_pitch, _mm256_shuffle_ps(high[0], high[1], 0x44));
  _mm256_storeu_ps(to + 3 * to_pitch, _mm256_shuffle_ps(high[0], high[1], 0xee));
}

}  // namespace convprim::CP_ISA
