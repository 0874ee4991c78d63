// Transposes blocks that are small enough for the registers.
#pragma once

#include "convprim_cpu/isa/convert.h"

namespace convprim::CP_ISA {

constexpr int kTransposedSide = 8, kHalfSide = kTransposedSide / 2;

// Writes half of a block's rows.
template <class From, class To>
CP_INLINE void transpose_half_block(const From* from, int64_t from_pitch, To* to, int64_t to_pitch) {
  for (int i = 0; i < kHalfSide; ++i) {
    for (int j = 0; j < kTransposedSide; ++j) to[i * to_pitch + j] = To(from[j * from_pitch + i]);
  }
}

// By perfect shuffles of the square's halves.
template <class Line, int kSide>
CP_INLINE void transpose_in_registers(Line (&lines)[kSide]) {
  constexpr int kHalf = kSide / 2;
  CP_UNROLL for (int left = kHalf; left > 0; left /= 2) {
    Line next[kSide];
    CP_UNROLL for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = zip<0>(lines[i], lines[kHalf + i]);
      next[2 * i + 1] = zip<kHalf>(lines[i], lines[kHalf + i]);
    }
    CP_UNROLL for (int i = 0; i < kSide; ++i) lines[i] = next[i];
  }
}

// A square whose lines are vectors, of either type.
template <int kSide, class From, class To>
CP_INLINE void transpose_square(const From* from, int64_t from_pitch, To* to, int64_t to_pitch) {
  typedef From Source __attribute__((vector_size(kSide * sizeof(From))));
  typedef To Line __attribute__((vector_size(kSide * sizeof(To))));
  Line lines[kSide];
  CP_UNROLL for (Line& line : lines) {
    Source source;
    hide(from), __builtin_memcpy(&source, from, sizeof source), from += from_pitch;
    line = __builtin_convertvector(source, Line);
  }
  transpose_in_registers(lines);
  CP_UNROLL for (const Line line : lines) hide(to), __builtin_memcpy(to, &line, sizeof line), to += to_pitch;
}

template <class T>
constexpr bool kHasNoFraction =
    kSame<const T, const uint8_t> || kSame<const T, const int8_t> || kSame<const T, const int16_t> ||
    kSame<const T, const uint16_t> || kSame<const T, const int32_t> || kSame<const T, const Integer>;

template <class From, class To>
CP_INLINE void transpose_block(const From* from, int64_t from_pitch, To* to, int64_t to_pitch) {
  constexpr int kSide = kTransposedSide;
  constexpr bool kIsPlain = (kHasNoFraction<From> && kHasNoFraction<To>) || (kSame<From, double> && kSame<To, double>);
  if constexpr (kIsPlain && kSide * sizeof(To) <= kVectorBytes && sizeof(To) >= sizeof(From) &&
                sizeof(To) <= 2 * sizeof(From)) {
    transpose_square<kSide>(from, from_pitch, to, to_pitch);
  } else if constexpr (kSame<From, float> && sizeof(To) == 2) {
    // Only floats transpose quickly, and only adjacent ones are rounded quickly.
    float block[kSide * kSide];
    transpose_block(from, from_pitch, block, kSide);
    for (int i = 0; i < kSide; ++i)
      copy_run(static_cast<const float*>(block) + i * kSide, 1, to + i * to_pitch, 1, kSide);
  } else {
    transpose_half_block(from, from_pitch, to, to_pitch);
    transpose_half_block(from + kHalfSide, from_pitch, to + kHalfSide * to_pitch, to_pitch);
  }
}

// Where a vector is a cache line, a wide block writes whole ones. Those of planes often crowd into one set of L1.
template <class T>
constexpr bool kIsFloatOrBfloat16 = kSame<const T, const float> || kSame<const T, const bfloat16>;
template <class From, class To>
constexpr bool kMovesWords =
    kVectorBytes == kLineBytes &&
    ((kIsFloatOrBfloat16<From> && kIsFloatOrBfloat16<To>) ||
     (kHasNoFraction<From> && kHasNoFraction<To> && sizeof(From) == sizeof(To) && sizeof(To) > 1));

// Of a wide block, or 0 where there is none. Bytes have one in any set.
template <class From, class To>
constexpr int kWideRows = kMovesWords<From, To> || (sizeof(From) == 1 && sizeof(To) == 1) ? 16 : 0;
template <class From, class To>
constexpr int kWideColumns = kMovesWords<From, To> ? kLanes<To> : kWideRows<From, To>;

// It moves words, each of which is one value, or two of 16 bits from neighbouring columns.
template <class From, class To>
CP_INLINE void transpose_words(const From* from, int64_t from_pitch, To* to, int64_t to_pitch) {
  using Words = Vector<uint32_t>;
  Words lines[kLanes<float>];
  CP_UNROLL for (Words& line : lines) {
    Words columns[4 / sizeof(To)];  // with their values in the upper bits
    CP_UNROLL for (Words& column : columns) {
      if constexpr (hide(from); sizeof(From) == 2) {
        column = Words(load_bfloat16(reinterpret_cast<const Bfloat16Bits*>(from)));
      } else if constexpr (sizeof(To) == 2) {
        column = bfloat16::rounded<Words>(load(from)) << 16;
      } else {
        column = Words(in_register(load(from)));
      }
      from += from_pitch;
    }
    line = sizeof(To) == 2 ? columns[0] >> 16 | columns[4 / sizeof(To) - 1] : columns[0];
  }
  transpose_in_registers(lines);
  CP_UNROLL for (const Words line : lines) {
    hide(to), __builtin_memcpy(static_cast<void*>(to), &line, sizeof line), to += to_pitch;
  }
}

}  // namespace convprim::CP_ISA
