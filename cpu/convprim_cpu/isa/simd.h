// A thin vector type. Everything in this folder lives in the namespace CP_ISA and uses no templates of the standard
// library, so that no function built for one instruction set can stand in for another's at link time.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "convprim_cpu/isa/numbers.h"

#define CP_UNROLL _Pragma("GCC unroll 16")

namespace convprim::CP_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
  typedef T unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
CP_INLINE Vector<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}
template <class T>
CP_INLINE void store(T* to, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}
// A word of bytes may lie at any address.
template <class T>
CP_INLINE T load_word(const T* from) {
  T word;
  __builtin_memcpy(&word, static_cast<const void*>(from), sizeof(T));
  return word;
}
template <class T>
CP_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

// Spelled out, as some compilers decline to fuse a chain of sums.
#if defined(__AVX512F__)
CP_INLINE __m512 multiply_add(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
CP_INLINE __m512d multiply_add(__m512d a, __m512d b, __m512d c) { return _mm512_fmadd_pd(a, b, c); }
#elif defined(__AVX2__)
CP_INLINE __m256 multiply_add(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
CP_INLINE __m256d multiply_add(__m256d a, __m256d b, __m256d c) { return _mm256_fmadd_pd(a, b, c); }
#endif
template <class V>
CP_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

// NaN passes through, since these instructions return their second operand for it.
#if defined(__AVX512F__)
CP_INLINE __m512 clamp(__m512 x, __m512 low, __m512 high) {
  return _mm512_maskz_min_ps(0xffff, high, _mm512_maskz_max_ps(0xffff, low, x));
}
#elif defined(__AVX2__)
CP_INLINE __m256 clamp(__m256 x, __m256 low, __m256 high) { return _mm256_min_ps(high, _mm256_max_ps(low, x)); }
#endif
template <class V>
CP_INLINE V clamp(V x, V low, V high) {
  const V raised = x < low ? low : x;
  return raised > high ? high : raised;
}

// Keeps the compiler from loading a vector again for each use.
template <class V>
CP_INLINE V in_register(V value) {
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

// sum += a * b. In assembly, since compilers that may move a sum between registers end up spilling some.
// An integer lane is a word of one value, of two 16-bit ones, or of four bytes, which are unsigned in `a` and signed in
// `b`.
template <int kValues = 1, class V>
CP_INLINE void add_product(V& sum, V a, V b) {
#if defined(__AVX2__)
  [[maybe_unused]] V product;
  if constexpr (kValues == 4) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kValues == 2) {
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
  } else if constexpr (kSame<V, Vector<float>>) {
    asm("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else if constexpr (kSame<V, Vector<double>>) {
    asm("vfmadd231pd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else
#endif
    sum = in_register(sum + a * b);
}

// The same with a vector from memory, which then takes no instruction of its own.
template <class T>
CP_INLINE void add_product(Vector<T>& sum, const T* a, Vector<T> b) {
#if defined(__AVX2__)
  if constexpr (kSame<T, float>) {
    asm("vfmadd231ps %1, %2, %0" : "+v"(sum) : "m"(*reinterpret_cast<const T(*)[kLanes<T>]>(a)), "v"(b));
    return;
  }
#endif
  add_product(sum, load(a), b);
}

template <class T, int kBytes = kVectorBytes, class V>
CP_INLINE T add_lanes(V lanes) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return lanes[0] + lanes[1];
  } else {
    typedef T Half __attribute__((vector_size(kBytes / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &lanes, kBytes);
    return add_lanes<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

// totals[i] is the sum of the lanes of vectors[i], by the same steps wherever it stands. `totals` is whole vectors.
template <int kCount, class T, int kLanesEach = kLanes<T>>
CP_INLINE void add_lanes_of_each(const Vector<T>* vectors, T* totals) {
#if defined(__AVX512F__)
  if constexpr (kSame<T, float> && kLanesEach == 1) {
    CP_UNROLL for (int i = 0; i < kCount; ++i) store(totals + i * kLanes<T>, vectors[i]);
  } else if constexpr (kSame<T, float>) {
    // Two vectors shrink into one by adding neighbouring lanes.
    const Vector<int32_t> even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30}, odd = even + 1;
    Vector<T> halved[(kCount + 1) / 2];
    CP_UNROLL for (int i = 0; i < kCount; i += 2) {
      const __m512 low = vectors[i], high = vectors[lesser(i + 1, kCount - 1)];
      halved[i / 2] =
          _mm512_permutex2var_ps(low, __m512i(even), high) + _mm512_permutex2var_ps(low, __m512i(odd), high);
    }
    add_lanes_of_each<(kCount + 1) / 2, T, kLanesEach / 2>(halved, totals);
  } else
#endif
    CP_UNROLL for (int i = 0; i < kCount; ++i) totals[i] = add_lanes<T>(vectors[i]);
}

CP_INLINE void store_low_bytes(uint8_t* to, Vector<uint32_t> words) {
#if defined(__AVX512F__)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(words)));
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to),
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
  for (int lane = 0; lane < kLanes<int32_t>; ++lane) to[lane] = uint8_t(words[lane]);
#endif
}

template <int kVectors>
CP_INLINE void store_low_bytes(uint8_t* to, const Vector<uint32_t> (&words)[kVectors]) {
#if defined(__AVX512F__)
  if constexpr (kVectors == 4) {
    // Each quarter takes a word of four bytes from each vector.
    const __m512i low_bytes = _mm512_set1_epi32(0x0c080400);
    __m512i quarters = _mm512_shuffle_epi8(__m512i(words[0]), low_bytes);
    CP_UNROLL for (int v = 1; v < 4; ++v) quarters =
        _mm512_mask_shuffle_epi8(quarters, 0x000f000f000f000full << 4 * v, __m512i(words[v]), low_bytes);
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_storeu_si512(to, _mm512_maskz_permutexvar_epi32(0xffff, order, quarters));
  }
#endif
  CP_UNROLL for (int v = 0; v < kVectors; ++v) store_low_bytes(to + v * kLanes<uint32_t>, words[v]);
}

// Fills a vector with kCount adjacent values, over and over.
template <int kCount, class T>
CP_INLINE Vector<T> repeat(const T* from) {
  static_assert(kCount == 1 || (sizeof(T) == 4 && (kCount == 2 || (kCount == 4 && kVectorBytes == 64))));
#if defined(__AVX512F__)
  if constexpr (kCount == 4) return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
#endif
  if constexpr (kCount == 2) return Vector<T>(broadcast(load_word(reinterpret_cast<const uint64_t*>(from))));
  if constexpr (kCount == 1) return broadcast(load_word(from));
}

#if defined(__AVX512F__)
CP_INLINE __m512 permute(__m512 lanes, Vector<int32_t> order) {
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(order), lanes);
}
#elif defined(__AVX2__)
CP_INLINE __m256 permute(__m256 lanes, Vector<int32_t> order) {
  return _mm256_permutevar8x32_ps(lanes, __m256i(order));
}
#endif

}  // namespace convprim::CP_ISA
