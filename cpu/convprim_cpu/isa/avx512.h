// AVX-512 F, BW, DQ and VL. Words of four bytes also need VNNI, and those of two bfloat16 need BF16. generic.h, avx2.h
// and simd.h say what each name means.
#pragma once

#include "convprim_cpu/isa/x86.h"

namespace convprim::CP_ISA {

constexpr int kVectorBytes = 64, kTileVectors = 4, kWideVectors = 5, kExtraRows = 2;
constexpr int kLongRun = 8, kRunRows = 4, kSquareSide = 5, kMostWordValues = 4, kMostShuffled = 8;
constexpr bool kFusesProducts = true, kCanFetchPanels = true, kHasBfloat16Dots = true;

typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));

CP_INLINE __m512 multiply_add(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
CP_INLINE __m512d multiply_add(__m512d a, __m512d b, __m512d c) { return _mm512_fmadd_pd(a, b, c); }
CP_INLINE __m512 clamp(__m512 x, __m512 low, __m512 high) {
  return _mm512_maskz_min_ps(0xffff, high, _mm512_maskz_max_ps(0xffff, low, x));
}

// A full row of a tile is one statement. With one for each product, GCC moves an unrolled tile's sums about.
template <int kValues, class V>
CP_INLINE void add_products(V (&sums)[4], V a, const V (&b)[4]) {
#define ALONG_ROW(op)                                                        \
  asm(op " %5, %4, %0;" op " %6, %4, %1;" op " %7, %4, %2;" op " %8, %4, %3" \
      : "+&v"(sums[0]), "+&v"(sums[1]), "+&v"(sums[2]), "+&v"(sums[3])       \
      : "v"(a), "v"(b[0]), "v"(b[1]), "v"(b[2]), "v"(b[3]))
  if constexpr (kValues == 4) {
    ALONG_ROW("vpdpbusd");
  } else if constexpr (kValues == 1 && kSame<decltype(+a[0]), float>) {
    ALONG_ROW("vfmadd231ps");
  } else {
    CP_UNROLL for (int i = 0; i < 4; ++i) add_product<kValues>(sums[i], a, b[i]);
  }
#undef ALONG_ROW
}

CP_INLINE Words load_first_words(const void* from, int count) {
  return Words(_mm512_maskz_loadu_epi32(__mmask16((1 << count) - 1), from));
}
CP_INLINE void store_first_words(void* to, Words words, int count) {
  _mm512_mask_storeu_epi32(to, __mmask16((1 << count) - 1), __m512i(words));
}

template <int kCount, int kLanesEach = 16, class V>
CP_INLINE void add_lanes_of_each(const V* vectors, float* totals) {
  if constexpr (kLanesEach == 1) {
    CP_UNROLL for (int i = 0; i < kCount; ++i) _mm512_storeu_ps(totals + i * 16, vectors[i]);
  } else {
    // Two vectors shrink into one by adding neighbouring lanes.
    const Words even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30}, odd = even + 1;
    V halved[(kCount + 1) / 2];
    CP_UNROLL for (int i = 0; i < kCount; i += 2) {
      const __m512 low = vectors[i], high = vectors[lesser(i + 1, kCount - 1)];
      halved[i / 2] =
          _mm512_permutex2var_ps(low, __m512i(even), high) + _mm512_permutex2var_ps(low, __m512i(odd), high);
    }
    add_lanes_of_each<(kCount + 1) / 2, kLanesEach / 2>(halved, totals);
  }
}

CP_INLINE void store_low_bytes(uint8_t* to, Words words) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(words)));
}

CP_INLINE void store_first_low_bytes(uint8_t* to, Words words, int count) {
  _mm_mask_storeu_epi8(to, __mmask16((1 << count) - 1), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(words)));
}

template <int kValues>
CP_INLINE void weave_bytes(const uint8_t* from, const int64_t (&lines)[kValues], uint32_t* words) {
  // Unpacking keeps to each quarter of a vector, so each first gets its share of all four results.
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  __m512i bytes[4] = {};
  CP_UNROLL for (int i = 0; i < kValues; ++i) bytes[i * 4 / kValues] =
      _mm512_maskz_permutexvar_epi32(0xffff, order, _mm512_loadu_si512(from + lines[i]));
  CP_UNROLL for (int half = 0; half < 2; ++half, words += 32) {
    const auto pairs = [=](__m512i a, __m512i b) {
      return half ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b);
    };
    const __m512i low = pairs(bytes[0], bytes[1]), high = pairs(bytes[2], bytes[3]);
    _mm512_storeu_si512(words, _mm512_unpacklo_epi16(low, high));
    _mm512_storeu_si512(words + 16, _mm512_unpackhi_epi16(low, high));
  }
}

CP_INLINE void store_low_bytes_of_each(uint8_t* to, const Words (&words)[4]) {
  // Each quarter takes a word of four bytes from each vector.
  const __m512i low_bytes = _mm512_set1_epi32(0x0c080400);
  __m512i quarters = _mm512_shuffle_epi8(__m512i(words[0]), low_bytes);
  CP_UNROLL for (int v = 1; v < 4; ++v) quarters =
      _mm512_mask_shuffle_epi8(quarters, 0x000f000f000f000full << 4 * v, __m512i(words[v]), low_bytes);
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(to, _mm512_maskz_permutexvar_epi32(0xffff, order, quarters));
}

template <class V>
CP_INLINE void store_low_halves(uint16_t* to, const V (&words)[2]) {
  const __m512i quarters = _mm512_packus_epi32(__m512i(words[0]), __m512i(words[1]));
  _mm512_storeu_si512(to, _mm512_maskz_permutexvar_epi64(0xff, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), quarters));
}

CP_INLINE __m512 repeat_four(const float* from) { return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from)); }

template <class V>
CP_INLINE V butterfly(V lanes, int bits) {
  if (bits & 4) lanes = _mm512_maskz_shuffle_f32x4(0xffff, lanes, lanes, 0xb1);
  if (bits % 4 == 1) return _mm512_maskz_permute_ps(0xffff, lanes, 0xb1);
  if (bits % 4 == 2) return _mm512_maskz_permute_ps(0xffff, lanes, 0x4e);
  if (bits % 4 == 3) return _mm512_maskz_permute_ps(0xffff, lanes, 0x1b);
  return lanes;
}

template <class V, class Order>
CP_INLINE V permute(V lanes, Order order) {
  return V(_mm512_maskz_permutexvar_ps(0xffff, __m512i(order), __m512(lanes)));
}

}  // namespace convprim::CP_ISA
