// A thin vector type, over the header of one instruction set. Every folder but runtime/ is built once for each set, in
// the namespace CP_ISA. They use no templates of the standard library, so that no function built for one set can stand
// in for another's at link time.
#pragma once

#include CP_ISA_HEADER

namespace convprim::CP_ISA {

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
constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// Of the last vector that holds `count` values.
template <class T>
constexpr int spare_lanes(int64_t count) {
  return int(-count & (kLanes<T> - 1));
}

template <class T>
CP_INLINE Vector<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}
template <class T>
CP_INLINE void store(T* to, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}
// The first `count` words of four bytes, and then zeros. They touch no other memory.
template <class Words = Vector<uint32_t>>
CP_INLINE Words load_first_words(const void* from, int count) {
  Words words{};
  CP_UNROLL for (int i = 0; i < kVectorBytes / 4; ++i) {
    if (uint32_t word; i < count) __builtin_memcpy(&word, static_cast<const char*>(from) + 4 * i, 4), words[i] = word;
  }
  return words;
}
template <int kBytes = kVectorBytes, class Words>
CP_INLINE void store_first_words(void* to, Words words, int count) {
  if constexpr (kBytes > 4) {
    typedef uint32_t Half __attribute__((vector_size(kBytes / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &words, kBytes);
    if (4 * count < kBytes / 2) return store_first_words<kBytes / 2>(to, halves[0], count);
    __builtin_memcpy(to, halves, kBytes / 2);
    store_first_words<kBytes / 2>(static_cast<char*>(to) + kBytes / 2, halves[1], count - kBytes / 8);
  }
}
// All but the last `spare` lanes, of which there is one at least.
template <class T>
CP_INLINE Vector<T> load_part(const T* from, int spare) {
  return Vector<T>(load_first_words(static_cast<const void*>(from), (kVectorBytes - spare * sizeof(T)) / 4));
}
template <class T>
CP_INLINE void store_part(T* to, Vector<T> value, int spare) {
  store_first_words(static_cast<void*>(to), Vector<uint32_t>(value), (kVectorBytes - spare * sizeof(T)) / 4);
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

// A set with kFusesProducts overloads it, as some compilers decline to fuse a chain of sums.
template <class V>
CP_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

// NaN passes through.
template <class V>
CP_INLINE V clamp(V x, V low, V high) {
  const V raised = x < low ? low : x;
  return raised > high ? high : raised;
}

// `add_product` along a row of a tile.
template <int kValues, class V, int kCount, class Factor>
CP_INLINE void add_products(V (&sums)[kCount], Factor a, const V (&b)[kCount]) {
  CP_UNROLL for (int i = 0; i < kCount; ++i) add_product<kValues>(sums[i], a, b[i]);
}

// `add_product` with a vector from memory, which may then take no instruction of its own.
template <class T, class V>
CP_INLINE void add_product_from(V& sum, const T* a, V b) {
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
template <int kCount, class V, class T>
CP_INLINE void add_lanes_of_each(const V* vectors, T* totals) {
  CP_UNROLL for (int i = 0; i < kCount; ++i) totals[i] = add_lanes<T>(vectors[i]);
}

template <int kVectors>
CP_INLINE void store_low_bytes_of_each(uint8_t* to, const Vector<uint32_t> (&words)[kVectors]) {
  CP_UNROLL for (int v = 0; v < kVectors; ++v) store_low_bytes(to + v * kLanes<uint32_t>, words[v]);
}

// In pieces of falling size.
template <class Words>
CP_INLINE void store_first_low_bytes(uint8_t* to, Words words, int count) {
  uint8_t bytes[kLanes<uint32_t>];
  store_low_bytes(bytes, words);
  CP_UNROLL for (int size = kLanes<uint32_t> / 2; size > 0; size /= 2) {
    if (const int at = count & -2 * size; count & size) __builtin_memcpy(to + at, bytes + at, size);
  }
}

// All but the last `spare` lanes.
template <int kVectors>
CP_INLINE void store_low_bytes_of_each(uint8_t* to, const Vector<uint32_t> (&words)[kVectors], int spare) {
  constexpr int kCount = kLanes<uint32_t>, kLast = kVectors - 1;
  if (__builtin_expect(!spare, 1)) return store_low_bytes_of_each(to, words);
  CP_UNROLL for (int v = 0; v < kLast; ++v) store_low_bytes(to + v * kCount, words[v]);
  store_first_low_bytes(to + kLast * kCount, words[kLast], kCount - spare);
}

// Word i of a panel's width gets byte i from each of these offsets, as its unsigned values. It reads 16 bytes at least.
template <class Offsets>
CP_INLINE void weave_bytes(const uint8_t* from, const Offsets& lines, uint32_t* words) {
  typedef uint8_t Bytes __attribute__((vector_size(16)));
  typedef uint16_t Pairs __attribute__((vector_size(16)));
  constexpr int kValues = sizeof lines / sizeof *lines;
  static_assert(kPanelWidth<uint32_t> <= 16 || !kValues, "a wider set has its own");
  Bytes bytes[4] = {};
  CP_UNROLL for (int i = 0; i < kValues; ++i) __builtin_memcpy(bytes + i * 4 / kValues, from + lines[i], 16);
  CP_UNROLL for (int i = 0; i < kPanelWidth<uint32_t>; i += 4) {
    const auto pairs = [=](Bytes a, Bytes b) { return Pairs(i < 8 ? zip<0>(a, b) : zip<8>(a, b)); };
    const Pairs low = pairs(bytes[0], bytes[1]), high = pairs(bytes[2], bytes[3]);
    const Pairs four = i % 8 ? zip<4>(low, high) : zip<0>(low, high);
    __builtin_memcpy(words + i, &four, sizeof four);
  }
}

typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));  // one for each word of a vector

// Each word is below 2^16.
template <class V, int kVectors>
CP_INLINE void store_low_halves(uint16_t* to, const V (&words)[kVectors]) {
  CP_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Halves halves = __builtin_convertvector(words[v], Halves);
    __builtin_memcpy(to + v * kLanes<uint32_t>, &halves, sizeof halves);
  }
}

// Fills a vector with kCount adjacent values, over and over. Only a set with four kTileVectors is asked for four.
template <int kCount, class T>
CP_INLINE Vector<T> repeat(const T* from) {
  static_assert(kCount == 1 || (sizeof(T) == 4 && (kCount == 2 || kCount == 4)));
  if constexpr (kCount == 4) return repeat_four(from);
  if constexpr (kCount == 2) return Vector<T>(broadcast(load_word(reinterpret_cast<const uint64_t*>(from))));
  if constexpr (kCount == 1) return broadcast(load_word(from));
}

// One value for all lanes, in the form that `add_product` likes best.
template <class T>
CP_INLINE Vector<T> factor(const T* from) {
  return repeat<1>(from);
}

// Hides how a value changes, or the compiler would keep a pointer for each row and loop, and run out of registers.
template <class T>
CP_INLINE void hide(T& value) {
  asm("" : "+r"(value));
}

}  // namespace convprim::CP_ISA
