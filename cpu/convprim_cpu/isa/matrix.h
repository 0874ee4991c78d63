// Strided matrices, and copies between those of any types.
#pragma once

#include "convprim_cpu/isa/transpose.h"

namespace convprim::CP_ISA {

template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, row_stride, column_stride;

  static Matrix dense(T* data, int64_t rows, int64_t columns, bool row_major) {
    return {data, rows, columns, row_major ? columns : 1, row_major ? 1 : rows};
  }
  T* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix take_rows(int64_t first, int64_t count) const {
    return {at(first, 0), count, columns, row_stride, column_stride};
  }
  Matrix take_columns(int64_t first, int64_t count) const { return transposed().take_rows(first, count).transposed(); }
  bool is_row_major() const { return (columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns); }
  bool suits_blas() const { return is_row_major() || transposed().is_row_major(); }
};

template <class T>
Matrix(T*, int64_t, int64_t, int64_t, int64_t) -> Matrix<T>;

template <class From, class To>
CP_INLINE bool takes_wide_blocks(const Matrix<To>& to) {
  constexpr int kRows = kWideRows<From, To>, kColumns = kWideColumns<From, To>;
  if (!kRows || to.rows < kRows || to.columns < kColumns) return false;
  const auto covered = [&](int rows, int columns) { return round_up(to.rows, rows) * round_up(to.columns, columns); };
  const bool overlaps_little = 8 * covered(kRows, kColumns) <= 9 * covered(kTransposedSide, kTransposedSide);
  return overlaps_little || sizeof(From) < 4 || sizeof(To) < 4;
}

// There must be a block of columns, and half a block of rows. The last blocks overlap the ones before.
template <bool kIsWide = false, class From, class To>
__attribute__((noinline)) void transpose(const Matrix<From>& from, const Matrix<To>& to) {
  if constexpr (kWideRows<From, To> && !kIsWide) {
    if (takes_wide_blocks<From>(to)) return transpose<true>(from, to);
  }
  constexpr int64_t kSide = kTransposedSide, kBand = (sizeof(To) == 2 ? 4 : 2) * kSide;  // a cache line or more
  struct Side {
    int64_t count, block, from_step, to_step;
  };
  const int64_t from_pitch = from.column_stride, to_pitch = to.row_stride;
  if (!kIsWide && to.rows < kSide) {
    return for_each_whole_block<kSide>(to.columns, [=](int64_t column) {
      for_each_whole_block<kHalfSide>(to.rows, [=](int64_t row) {
        transpose_half_block(static_cast<const From*>(from.at(row, column)), from_pitch, to.at(row, column), to_pitch);
      });
    });
  }
  const Side rows{to.rows, kIsWide ? kWideRows<From, To> : kSide, 1, to_pitch};
  const Side columns{to.columns, kIsWide ? kWideColumns<From, To> : kSide, from_pitch, 1};
  // The side whose lines are farther apart is likely in memory, so those lines are followed to their ends.
  const bool reads_far = from_pitch > to_pitch;
  const Side outer = reads_far ? columns : rows, inner = reads_far ? rows : columns;
  // Short ones end before the processor has learnt to follow them, so each band fetches the next.
  constexpr int64_t kLeastFarBytes = 2048, kMostShortValues = 256;
  const int64_t far_bytes = reads_far ? from_pitch * sizeof(From) : to_pitch * sizeof(To);
  const bool fetches = far_bytes >= kLeastFarBytes && inner.count <= kMostShortValues;
  for (int64_t band = 0; band < outer.count; band += kBand) {
    const int64_t end = lesser(band + kBand, outer.count);
    for (int64_t next = 0; next < inner.count; next += inner.block) {
      const int64_t along = lesser(next, inner.count - inner.block);
      const From* source = from.data + along * inner.from_step;
      To* target = to.data + along * inner.to_step;
      if (fetches && end < outer.count && next % (2 * kSide) == 0) {
        uintptr_t at = (reads_far ? uintptr_t(source) : uintptr_t(target)) + end * far_bytes;
        CP_UNROLL for (int i = 0; i < kBand; ++i, at += far_bytes) __builtin_prefetch(reinterpret_cast<void*>(at));
      }
      for (int64_t line = band; line < end; line += outer.block) {
        const int64_t across = lesser(line, outer.count - outer.block);
        const From* corner = source + across * outer.from_step;
        if constexpr (kIsWide && sizeof(To) == 1) {
          transpose_square<kWideRows<From, To>>(corner, from_pitch, target + across * outer.to_step, to_pitch);
        } else if constexpr (kIsWide) {
          transpose_words(corner, from_pitch, target + across * outer.to_step, to_pitch);
        } else {
          transpose_block(corner, from_pitch, target + across * outer.to_step, to_pitch);
        }
      }
    }
  }
}

// By way of a small dense block, since only adjacent floats transpose quickly.
template <class From>
CP_INLINE void transpose_to_floats(const Matrix<From>& from, const Matrix<float>& to) {
  constexpr int64_t kRows = 64, kColumns = 2 * kTransposedSide;
  float block[kColumns][kRows];
  for (int64_t next_column = 0; next_column < to.columns; next_column += kColumns) {
    for (int64_t next_row = 0; next_row < to.rows; next_row += kRows) {
      const int64_t row = lesser(next_row, to.rows - kTransposedSide), rows = lesser(kRows, to.rows - row);
      const int64_t column = lesser(next_column, to.columns - kTransposedSide),
                    columns = lesser(kColumns, to.columns - column);
      for (int64_t i = 0; i < columns; ++i) {
        const From* line = from.at(row, column + i);
        if (from.row_stride == 2) {  // which copy_run takes value by value for float16
          for (int64_t j = 0; j < rows; ++j) block[i][j] = line[2 * j];
        } else {
          copy_run(line, from.row_stride, block[i], 1, rows);
        }
      }
      transpose(Matrix<float>{block[0], rows, columns, 1, kRows},
                to.take_rows(row, rows).take_columns(column, columns));
    }
  }
}

template <class From, class To>
CP_INLINE void interleave_block(const From* __restrict evens, const From* __restrict odds, To* __restrict to,
                                int64_t count = kBlockValues) {
  for (int64_t i = 0; i < count; ++i) to[2 * i] = To(evens[i]), to[2 * i + 1] = To(odds[i]);
}

template <class From, class To>
CP_INLINE void interleave(const From* evens, const From* odds, To* to, int64_t count) {
  if (!kSame<To, float> || count < kBlockValues) return interleave_block(evens, odds, to, count);
  for_each_whole_block(count, [=](int64_t i) { interleave_block(evens + i, odds + i, to + 2 * i); });
}

template <class From, class To>
CP_INLINE void deinterleave_block(const From* __restrict from, To* __restrict evens, To* __restrict odds,
                                  int64_t count = kBlockValues) {
  for (int64_t i = 0; i < count; ++i) evens[i] = To(from[2 * i]), odds[i] = To(from[2 * i + 1]);
}

// `count` values in all.
template <class From, class To>
CP_INLINE void deinterleave(const From* from, To* evens, To* odds, int64_t count) {
  if (count % 2) evens[count / 2] = To(from[count - 1]);
  if constexpr (kSame<From, To> && kSame<To, float> && kLanes<To> > kBlockValues) {
    if (count >= 2 * kLanes<To>)
      return for_each_whole_block<kLanes<To>>(count / 2, [=](int64_t i) {
        const Vector<To> low = in_register(load(from + 2 * i)), high = in_register(load(from + 2 * i + kLanes<To>));
        store(evens + i, unzip<0>(low, high)), store(odds + i, unzip<1>(low, high));
      });
  }
  if (!kSame<To, float> || count < 2 * kBlockValues) return deinterleave_block(from, evens, odds, count / 2);
  for_each_whole_block(count / 2, [=](int64_t i) {
    if constexpr (kSame<From, To>) return deinterleave_block(from + 2 * i, evens + i, odds + i);
    To widened[2 * kBlockValues];  // since only adjacent values are widened quickly
    copy_run(from + 2 * i, 1, widened, 1, 2 * kBlockValues);
    deinterleave_block(static_cast<const To*>(widened), evens + i, odds + i);
  });
}

template <class From, class To>
__attribute__((noinline)) void copy_matrix(Matrix<From> from, Matrix<To> to) {
  if (to.columns == 1 || (to.column_stride != 1 && to.row_stride == 1 && to.rows > 1)) {
    from = from.transposed(), to = to.transposed();
  }
  const int least_rows =
      kSame<const From, const float> && kSame<To, float> && from.row_stride == 1 ? kHalfSide : kTransposedSide;
  const bool has_runs = from.column_stride == 1 && to.column_stride == 1;
  if (has_runs && from.row_stride == to.columns && to.row_stride == to.columns) to.columns *= to.rows, to.rows = 1;
  if (has_runs && to.columns >= kHalfSide) {
    for (int64_t row = 0; row < to.rows; ++row) copy_run(from.at(row, 0), 1, to.at(row, 0), 1, to.columns);
  } else if (from.row_stride <= 2 && from.row_stride > 0 && to.column_stride == 1 && to.rows >= least_rows &&
             to.columns >= kTransposedSide && (kSame<To, float> || from.row_stride == 1)) {
    if constexpr (kSame<To, float>) {
      const bool widens_apart = sizeof(From) != sizeof(float) && !takes_wide_blocks<From>(to);
      if (widens_apart || from.row_stride != 1) return transpose_to_floats(from, to);
    }
    transpose(from, to);
  } else if (to.columns == 2 && to.row_stride == 2 && to.column_stride == 1 && from.row_stride == 1) {
    interleave(from.at(0, 0), from.at(0, 1), to.data, to.rows);
  } else {
    if (to.columns < lesser<int64_t>(to.rows, kTransposedSide)) from = from.transposed(), to = to.transposed();
    for (int64_t row = 0; row < to.rows; ++row) {
      copy_run(from.at(row, 0), from.column_stride, to.at(row, 0), to.column_stride, to.columns);
    }
  }
}

// Where `from` has adjacent values of type T, the rest of each row's last vector becomes zeros.
template <class From, class T>
__attribute__((noinline)) void read_rows(const Matrix<From> from, T* to, int64_t pitch) {
  if constexpr (kSame<const From, const T>) {
    const int64_t whole = from.columns / kLanes<T> * kLanes<T>;
    const int spare = int(whole + kLanes<T> - from.columns);
    if (from.column_stride == 1) {
      const T* row = from.data;
      for (int64_t left = from.rows; left > 0; --left, row += from.row_stride, to += pitch) {
        for (int64_t at = 0; at < whole; at += kLanes<T>) store(to + at, load(row + at));
        if (spare < kLanes<T>) store(to + whole, load_part(row + whole, spare));
      }
      return;
    }
  }
  copy_matrix(from, Matrix{to, from.rows, from.columns, pitch, 1});
}

// Each row of `from` has a whole vector to read.
template <class T, class To>
__attribute__((noinline)) void write_rows(T* from, int64_t pitch, const Matrix<To> to) {
  if constexpr (kSame<To, T>) {
    if (to.column_stride == 1 && to.columns < kLanes<T>) {
      for (int64_t row = 0; row < to.rows; ++row)
        store_part(to.at(row, 0), load(from + row * pitch), int(kLanes<T> - to.columns));
      return;
    }
  }
  copy_matrix(Matrix{from, to.rows, to.columns, pitch, 1}, to);
}

template <class From, class T>
void add_matrix(Matrix<From> from, Matrix<T> to) {
  if (to.column_stride != 1 && to.rows > 1) from = from.transposed(), to = to.transposed();
  const auto add = [](auto terms, Matrix<T> sums) {
    for (int64_t row = 0; row < sums.rows; ++row) {
      for (int64_t column = 0; column < sums.columns; ++column) *sums.at(row, column) += T(*terms.at(row, column));
    }
  };
  const bool transposes = from.row_stride == 1 && lesser(to.rows, to.columns) >= kTransposedSide;
  if (!transposes && (kSame<const From, const T> || from.column_stride != 1)) return add(from, to);
  // Only a copy transposes or widens quickly.
  constexpr int64_t kSide = sizeof(T) > 4 ? 32 : 64;
  alignas(kLineBytes) T block[kSide * kSide];
  for (int64_t row = 0; row < to.rows; row += kSide) {
    for (int64_t column = 0; column < to.columns; column += kSide) {
      const auto copy = Matrix<T>::dense(block, lesser(kSide, to.rows - row), lesser(kSide, to.columns - column), true);
      copy_matrix(from.take_rows(row, copy.rows).take_columns(column, copy.columns), copy);
      add(copy, to.take_rows(row, copy.rows).take_columns(column, copy.columns));
    }
  }
}

}  // namespace convprim::CP_ISA
