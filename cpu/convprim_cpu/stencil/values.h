// Copies rows between an array of any real type and a buffer of sums.
#pragma once

#include "convprim_conf/runtime/stencil_results.h"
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

template <class Value, class T>
void read_as(const Rows<T>& rows) {
  constexpr int64_t kRows = 16;
  if (rows.row_step != sizeof(Value) || rows.rows < kRows)
    return for_each_value<Value>(rows, [](Value& value, T& cell) { cell = T(value); });
  // Where the rows are adjacent, as in Fortran order, a few go together, so that each cache line is fetched once.
  for (int64_t first = 0, end; first < rows.rows; first = end) {
    end = lesser(first + kRows, rows.rows);
    for (int64_t i = 0; i < rows.count; ++i) {
      const Value* const values = reinterpret_cast<Value*>(rows.array + i * rows.step);
      for (int64_t row = first; row < end; ++row) rows.buffer[row * rows.pitch + i] = T(values[row]);
    }
  }
}

template <class T>
struct Copier {
  void (*read)(const Rows<T>&);
  void (*write)(const Rows<T>&, Join);

  template <class Value, class Stored = Value>
  static Copier of() {
    return {read_as<Value>, write_as<Stored>};
  }

  // Each join gets a loop of its own, without branches. Only squares have a root.
  template <class Value>
  static void write_as(const Rows<T>& rows, Join join) {
    constexpr void (*kByJoin[][2])(const Rows<T>&) = {
        {write_joined<Value, false, false, false>, write_joined<Value, false, true, false>},
        {write_joined<Value, true, false, false>, write_joined<Value, true, true, false>},
        {write_joined<Value, true, false, true>, write_joined<Value, true, true, true>}};
    kByJoin[join.squares + join.takes_root][join.adds](rows);
  }
  template <class Value, bool... kJoin>
  static void write_joined(const Rows<T>& rows) {
    for_each_value<Value>(rows, [](Value& to, T& cell) { to = joined(stored_as<Value>(cell), to, {kJoin...}); });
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
