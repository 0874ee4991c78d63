// Strided matrices and their product.
#pragma once

#include "convprim_cpu/isa/numbers.h"
#include "convprim_cpu/runtime/blas.h"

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

constexpr int kABlockBytes = 98304;  // of a thread's copy of part of `a`

// One call's products, by BLAS or else by the microkernel.
class Multiplier {
 public:
  Multiplier(const cp_cpu_plan& plan, const Call& call) : plan_(plan), call_(call), blas_(plan.gemm.uses_blas) {}

  // c = a * b, or c += a * b. All three must suit BLAS. `thread` names a share of the scratch.
  template <class T>
  void multiply(int thread, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool add) const;

 private:
  const cp_cpu_plan& plan_;
  const Call& call_;
  const blas::Access blas_;
};

}  // namespace convprim::CP_ISA
