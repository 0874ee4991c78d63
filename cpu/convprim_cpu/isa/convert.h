// Moves values between arrays of any type and stride, and buffers of the wide type.
#pragma once

#include "convprim_cpu/isa/simd.h"

namespace convprim {

template <class To, class From>
CP_INLINE To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

using Bfloat16Bits = uint16_t;  // which are moved, and never summed

struct bfloat16 {
  Bfloat16Bits bits;

  // For one float or a vector of them. A NaN stays one.
  template <class Words, class Floats>
  static CP_INLINE Words rounded(Floats value) {
    const Words wide = bits_as<Words>(value), nearest_even = wide + 0x7fff + (wide >> 16 & 1);
    return (value != value ? wide | 0x400000 : nearest_even) >> 16;
  }
  CP_INLINE explicit bfloat16(float value) : bits(rounded<uint32_t>(value)) {}
  CP_INLINE operator float() const { return bits_as<float>(uint32_t(bits) << 16); }
};

// Without branches, so that loops over it vectorise.
struct float16 {
  uint16_t bits;

  CP_INLINE explicit float16(float value) {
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

}  // namespace convprim

namespace convprim::CP_ISA {

// Calls body(pointer) with the tensor's data as its own type, which is one of those that are summed in T.
template <class T, class Body>
CP_INLINE void with_typed_data(const Tensor& tensor, const Body& body) {
#define CP_CALL_IF_NARROWER(constant, name, bytes, bits, wide)                       \
  if constexpr (kDtype<wide> == kDtype<T> && !kSame<name, wide>) {                   \
    if (tensor.dtype == constant) return body(reinterpret_cast<name*>(tensor.data)); \
  }
  CP_FOR_TYPES(CP_CALL_IF_NARROWER)
  if constexpr (kIsInteger<T>) {
    body(reinterpret_cast<int32*>(tensor.data));
  } else {
    body(reinterpret_cast<T*>(tensor.data));
  }
}

// The same for a tensor of any real type.
template <class Body>
CP_INLINE void with_real_data(const Tensor& tensor, const Body& body) {
  if (tensor.dtype == CP_FLOAT64) return with_typed_data<double>(tensor, body);
  if (tensor.dtype >= CP_INT32) return with_typed_data<Integer>(tensor, body);
  with_typed_data<float>(tensor, body);
}

constexpr int kBlockValues = 8;

// Calls body(first) for blocks that cover `count` values, which are at least a block. The last overlaps the one before.
template <int kSize = kBlockValues, class Body>
CP_INLINE void for_each_whole_block(int64_t count, const Body& body) {
  for (int64_t first = 0; first < count - kSize; first += kSize) body(first);
  body(count - kSize);
}

template <class To, class From>
CP_INLINE void copy_run(const From* __restrict from, int64_t from_stride, To* __restrict to, int64_t to_stride,
                        int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    // The compiler's loop over bytes leaves a long tail to scalar code.
    constexpr int kBytes = 16;
    const int64_t tail = lesser(sizeof(From), sizeof(To)) == 1 && count >= kBytes ? count % kVectorBytes : 0;
    for (int64_t i = 0; i < count - tail; ++i) to[i] = To(from[i]);
    for (int64_t next = count - tail; next < count; next += kBytes) {
      const int64_t first = lesser(next, count - kBytes);
#pragma GCC unroll 1  // or it is unrolled before it can be vectorised
      for (int i = 0; i < kBytes; ++i) to[first + i] = To(from[first + i]);
    }
  } else if (from_stride == -1 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = To(from[-i]);
  } else if (from_stride == 2 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = To(from[2 * i]);
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = To(from[i * from_stride]);
  }
}

// They read nothing past the last value that they copy.
template <class T>
CP_INLINE void copy_evens(const T* __restrict from, T* __restrict to) {
  CP_UNROLL for (int i = 0; i < kBlockValues; ++i) to[i] = from[2 * i];
}
template <class T>
CP_INLINE void copy_thirds(const T* __restrict from, T* __restrict to) {
  CP_UNROLL for (int i = 0; i < kBlockValues; ++i) to[i] = from[3 * i];
}

// Runs are often a vector or two long, too short for the memcpy that the loop above becomes. Long ones do gain by it.
template <class T>
CP_INLINE void copy_run(const T* __restrict from, int64_t from_stride, T* __restrict to, int64_t to_stride,
                        int64_t count) {
  if constexpr (!__is_class(T)) {
    constexpr int64_t kMostShortValues = 1024 / sizeof(T);
    if (from_stride == 1 && to_stride == 1 && count >= kLanes<T> && count <= kMostShortValues)
      return for_each_whole_block<kLanes<T>>(count, [=](int64_t i) { store(to + i, load(from + i)); });
    if (kSame<T, float> && from_stride == 2 && to_stride == 1 && count >= kBlockValues)
      return for_each_whole_block(count, [=](int64_t i) { copy_evens(from + 2 * i, to + i); });
    if (kSame<T, float> && from_stride == 3 && to_stride == 1 && count >= kBlockValues)  // one colour of an image
      return for_each_whole_block(count, [=](int64_t i) { copy_thirds(from + 3 * i, to + i); });
    if (count < kLanes<T> && count * sizeof(T) % 4 == 0 && from_stride == 1 && to_stride == 1)
      return store_part(to, load_part(from, int(kLanes<T> - count)), int(kLanes<T> - count));
  }
  copy_run<T, T>(from, from_stride, to, to_stride, count);
}

CP_INLINE Vector<float> load_bfloat16(const Bfloat16Bits* from) {
  Halves halves;
  __builtin_memcpy(&halves, from, sizeof halves);
  return Vector<float>(__builtin_convertvector(halves, Vector<uint32_t>) << 16);
}

template <int kVectors>
CP_INLINE void store_bfloat16(Bfloat16Bits* to, const Vector<float> (&values)[kVectors]) {
  Vector<uint32_t> words[kVectors];
  CP_UNROLL for (int v = 0; v < kVectors; ++v) words[v] = bfloat16::rounded<Vector<uint32_t>>(values[v]);
  store_low_halves(to, words);
}

// All but the last `spare` lanes, which are an even number.
CP_INLINE Vector<float> load_part(const Bfloat16Bits* from, int spare) {
  const auto pairs = Vector<uint16_t>(load_first_words(static_cast<const void*>(from), (kLanes<float> - spare) / 2));
  return Vector<float>(zip<0>(Vector<uint16_t>{}, pairs));
}
CP_INLINE void store_part(Bfloat16Bits* to, Vector<float> values, int spare) {
  const auto halves = Vector<uint16_t>(bfloat16::rounded<Vector<uint32_t>>(values));
  store_first_words(static_cast<void*>(to), Vector<uint32_t>(unzip<0>(halves, halves)), (kLanes<float> - spare) / 2);
}

// A whole vector of the type that sums run in, from values of that type or of bfloat16.
template <class T, class Stored>
CP_INLINE Vector<T> load_wide(const Stored* from) {
  if constexpr (kSame<Stored, T>) {
    return load(from);
  } else {
    return load_bfloat16(from);
  }
}
template <class Stored, class V>
CP_INLINE void store_wide(Stored* to, V values) {
  if constexpr (sizeof(Stored) == sizeof values[0]) {
    store(to, values);
  } else {
    store_bfloat16<1>(to, {values});
  }
}

// The compiler's own loop would leave up to a vector's worth to scalar code.
CP_INLINE void copy_run(const bfloat16* from, int64_t from_stride, float* to, int64_t to_stride, int64_t count) {
  if (from_stride != 1 || to_stride != 1 || count < kLanes<float>)
    return copy_run<float, bfloat16>(from, from_stride, to, to_stride, count);
  for_each_whole_block<kLanes<float>>(count, [=](int64_t i) { store(to + i, load_bfloat16(&from[i].bits)); });
}
CP_INLINE void copy_run(const float* from, int64_t from_stride, bfloat16* to, int64_t to_stride, int64_t count) {
  constexpr int kWidth = kLanes<float>;
  if (from_stride != 1 || to_stride != 1 || count < kWidth)
    return copy_run<bfloat16, float>(from, from_stride, to, to_stride, count);
  if (count < 2 * kWidth)
    return for_each_whole_block<kWidth>(count, [=](int64_t i) { store_bfloat16<1>(&to[i].bits, {load(from + i)}); });
  for_each_whole_block<2 * kWidth>(
      count, [=](int64_t i) { store_bfloat16<2>(&to[i].bits, {load(from + i), load(from + i + kWidth)}); });
}

// Copies a run of an input, whose data is at `from`, taking its conjugate or subtracting its zero point.
template <class T, class From>
CP_INLINE void read_run([[maybe_unused]] const Tensor& tensor, const From* from, int64_t from_stride, T* to,
                        int64_t to_stride, int64_t count) {
  copy_run(from, from_stride, to, to_stride, count);
  if constexpr (kIsComplex<T>) {
    for (int64_t i = 0; tensor.conjugated && i < count; ++i) to[i * to_stride].imaginary *= -1;
  } else if constexpr (kIsInteger<T>) {
    const Integer zero_point = tensor.zero_point;
    for (int64_t i = 0; zero_point && i < count; ++i) to[i * to_stride] -= zero_point;
  }
}

// Copies sums to an output, after adding its old values to them if it accumulates.
template <class T, class Out>
CP_INLINE void write_run(bool accumulates, T* sums, Out* out, int64_t step, int64_t count) {
  for (int64_t i = 0; accumulates && i < count; ++i) sums[i] += T(out[i * step]);
  copy_run(sums, 1, out, step, count);
}

CP_INLINE uint32_t bfloat16_bits(Bfloat16Bits bits) { return bits; }
template <class T>
CP_INLINE uint32_t bfloat16_bits(T value) {
  return bfloat16(float(value)).bits;
}

// Words of two bfloat16 values. `words` may be `lows`, or lie before them.
template <class From, class T>
CP_INLINE void pair_up(const From* lows, const From* highs, int64_t step, T* words, int64_t count) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t word = bfloat16_bits(lows[i * step]) | bfloat16_bits(highs[i * step]) << 16;
    __builtin_memcpy(words + i, &word, sizeof word);
  }
}

}  // namespace convprim::CP_ISA
