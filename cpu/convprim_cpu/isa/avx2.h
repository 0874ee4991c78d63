// AVX2 with FMA. generic.h and simd.h say what each name means.
#pragma once

#include "convprim_cpu/isa/x86.h"

namespace convprim::CP_ISA {

constexpr int kVectorBytes = 32, kTileVectors = 2, kWideVectors = 3, kExtraRows = 0;
constexpr int kLongRun = 8, kRunRows = 2, kSquareSide = 3, kMostWordValues = 2, kMostShuffled = 4;
constexpr bool kFusesProducts = true, kCanFetchPanels = false, kHasBfloat16Dots = false;

CP_INLINE __m256 multiply_add(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
CP_INLINE __m256d multiply_add(__m256d a, __m256d b, __m256d c) { return _mm256_fmadd_pd(a, b, c); }
// These instructions return their second operand for NaN.
CP_INLINE __m256 clamp(__m256 x, __m256 low, __m256 high) { return _mm256_min_ps(high, _mm256_max_ps(low, x)); }

// Both products go ahead of their additions, which would otherwise take the multipliers' ports more often.
template <int kValues, class V>
CP_INLINE void add_products(V (&sums)[2], V a, const V (&b)[2]) {
  if constexpr (kValues == 2) {
    V product;
    asm("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
        : "+v"(sums[0]), "+v"(sums[1]), "+&v"(a), "=&v"(product)
        : "v"(b[0]), "v"(b[1]));
  } else {
    add_product(sums[0], a, b[0]), add_product(sums[1], a, b[1]);
  }
}

// A masked store is slow on AMD's processors, so only the load is masked.
CP_INLINE __m256i load_first_words(const void* from, int count) {
  const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return _mm256_maskload_epi32(static_cast<const int*>(from), mask);
}

template <class V>
CP_INLINE void store_low_bytes(uint8_t* to, V words) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to),
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

template <class V>
CP_INLINE void store_low_halves(uint16_t* to, const V (&words)[2]) {
  const __m256i quarters = _mm256_packus_epi32(__m256i(words[0]), __m256i(words[1]));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(quarters, 0xd8));
}

// Lane l takes lane l ^ bits. It is quick where `bits` is a constant.
template <class V>
CP_INLINE V butterfly(V lanes, int bits) {
  if (bits == 1) return _mm256_permute_ps(lanes, 0xb1);
  if (bits == 2) return _mm256_permute_ps(lanes, 0x4e);
  if (bits == 3) return _mm256_permute_ps(lanes, 0x1b);
  return lanes;
}

// Lane l takes lane order[l], of four bytes.
template <class V, class Order>
CP_INLINE V permute(V lanes, Order order) {
  return V(_mm256_permutevar8x32_ps(__m256(lanes), __m256i(order)));
}

}  // namespace convprim::CP_ISA
