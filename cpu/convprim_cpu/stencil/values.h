// Copies rows between an array of any real type and a buffer of sums.
#pragma once

#include <type_traits>

#include "convprim_cpu/isa/convert.h"

namespace convprim::CP_ISA {

// Rows of an array, and their place in a buffer. The array's steps are in bytes.
template <class T>
struct Rows {
  char* array;
  int64_t row_step, step;
  T* buffer;
  int64_t pitch, rows, count;
};

enum class Truth : uint8_t {};

// What a chain's last pass does with each result, in the array's type and in this order.
struct Join {
  bool squares, adds, takes_root;
};

// As C casts on x86-64: truncated, and wrapped by way of the next signed type. A bool is a byte that is not zero.
template <class To, class T>
CP_INLINE To stored_as(T sum) {
  if constexpr (kSame<To, Truth>) {
    return Truth(uint8_t(int32_t(sum)) != 0);
  } else if constexpr (kSame<To, float16>) {
    return float16(float(sum));
  } else if constexpr (kSame<To, uint64_t>) {
    return sum < T(0x1p63) ? To(int64_t(sum)) : To(int64_t(sum - T(0x1p63))) ^ To(1) << 63;
  } else if constexpr (kSame<To, uint32_t>) {
    return To(int64_t(sum));
  } else if constexpr (sizeof(To) < 4) {
    return To(int32_t(sum));
  } else {
    return To(sum);
  }
}

// As NumPy's multiply, add and sqrt would give it.
template <class Value>
CP_INLINE Value joined(Value result, Value earlier, Join join) {
  if constexpr (kSame<Value, Truth>) {
    return Truth(uint8_t(result) | (join.adds && uint8_t(earlier)));
  } else {
    using Real = std::conditional_t<sizeof(Value) <= 2 || kSame<Value, float>, float, double>;
    using Whole = std::conditional_t<sizeof(Value) == 8, uint64_t, uint32_t>;  // which may wrap
    using Wide = std::conditional_t<std::is_integral_v<Value>, Whole, Real>;
    if (join.squares) result = Value(Wide(result) * Wide(result));
    if (join.adds) result = Value(Wide(earlier) + Wide(result));
    if (!join.takes_root) return result;
    return stored_as<Value>(kSame<Real, float> ? __builtin_sqrtf(Real(result)) : Real(__builtin_sqrt(Real(result))));
  }
}

// Calls body(value, cell) for each pair.
template <class Value, class T, class Body>
CP_INLINE void for_each_value(const Rows<T> own, const Body& body) {
  for (int64_t row = 0; row < own.rows; ++row) {
    Value* __restrict values = reinterpret_cast<Value*>(own.array + row * own.row_step);
    T* __restrict cells = own.buffer + row * own.pitch;
    if (const int64_t step = own.step / int64_t(sizeof(Value)); step == 1) {
      for (int64_t i = 0; i < own.count; ++i) body(values[i], cells[i]);
    } else {
      for (int64_t i = 0; i < own.count; ++i) body(values[i * step], cells[i]);
    }
  }
}

template <class T>
struct Copier {
  void (*read)(const Rows<T>&);
  void (*write)(const Rows<T>&, Join);

  template <class Value, class Stored = Value>
  static Copier of() {
    return {[](const Rows<T>& rows) { for_each_value<Value>(rows, [](Value& value, T& cell) { cell = T(value); }); },
            write_as<Stored>};
  }

  // Each join gets a loop of its own, without branches.
  template <class Value, bool... kJoin>
  static void write_as(const Rows<T>& rows, Join join) {
    if constexpr (sizeof...(kJoin) < 3) {
      const bool next[] = {join.squares, join.adds, join.takes_root};
      (next[sizeof...(kJoin)] ? write_as<Value, kJoin..., true> : write_as<Value, kJoin..., false>)(rows, join);
    } else {
      for_each_value<Value>(rows, [](Value& to, T& cell) { to = joined(stored_as<Value>(cell), to, {kJoin...}); });
    }
  }

  static Copier of(int type) {
    // clang-format off
    switch (type) {
      case '?': return of<uint8_t, Truth>();
      case 'b': return of<int8_t>();
      case 'B': return of<uint8_t>();
      case 'h': return of<int16_t>();
      case 'H': return of<uint16_t>();
      case 'i': return of<int32_t>();
      case 'I': return of<uint32_t>();
      case 'l': case 'q': return of<int64_t>();
      case 'L': case 'Q': return of<uint64_t>();
      case 'e': return of<float16>();
      case 'f': return of<float>();
      default: return of<double>();
    }
    // clang-format on
  }
};

}  // namespace convprim::CP_ISA
