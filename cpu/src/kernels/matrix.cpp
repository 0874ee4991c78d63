#include "cpu/src/kernels/matrix.h"

#include "cpu/src/blas.h"
#include "cpu/src/kernels/convert.h"
#include "cpu/src/kernels/index.h"
#include "cpu/src/kernels/microkernel.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
blas::Operand as_operand(const Matrix<T>& matrix) {
  const bool transposed = !matrix.is_row_major();
  const Matrix<T> stored = transposed ? matrix.transposed() : matrix;
  return {stored.data, stored.rows == 1 ? stored.columns : stored.row_stride, transposed};
}

template <class T>
void multiply_without_blas(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, bool add) {
  constexpr int kDepth = 128;
  alignas(64) T panel[kDepth][kPanelWidth<T>] = {};
  alignas(64) T copied_rows[kTileRows][kDepth];
  for_each_block({0, a.columns}, kDepth, [&](Range depth) {
    for_each_block({0, c.columns}, kPanelWidth<T>, [&](Range columns) {
      for (int64_t i = 0; i < depth.count; ++i) {
        copy_run(b.at(depth.first + i, columns.first), b.column_stride, panel[i], 1, columns.count);
      }
      for_each_block({0, c.rows}, kTileRows, [&](Range rows) {
        const T* row[kTileRows];
        for (int r = 0; r < kTileRows; ++r) {
          row[r] = a.at(lesser(rows.first + r, rows.end() - 1), depth.first);
          if (a.column_stride == 1) continue;
          copy_run(row[r], a.column_stride, copied_rows[r], 1, depth.count);
          row[r] = copied_rows[r];
        }
        Vector<T> sums[kTileRows][kTileVectors] = {};
        Ahead ahead{reinterpret_cast<const char*>(panel), 0};
        const Loop steps{depth.count, 1, kPanelWidth<T>};
        accumulate<CP_BROADCAST, 1>(sums, row, Walk<T>{steps, 0, panel[0]}, ahead);
        alignas(64) T tile[kTileRows][kPanelWidth<T>];
        __builtin_memcpy(tile, sums, sizeof tile);
        const bool keep = add || depth.first > 0;
        for (int r = 0; r < rows.count; ++r) {
          T* out = c.at(rows.first + r, columns.first);
          for (int j = 0; j < columns.count; ++j) out[j] = keep ? out[j] + tile[r][j] : tile[r][j];
        }
      });
    });
  });
}

template <class Real>
void multiply_without_blas(const Matrix<Complex<Real>>& a, const Matrix<Complex<Real>>& b,
                           const Matrix<Complex<Real>>& c, bool add) {
  for (int64_t row = 0; row < c.rows; ++row) {
    for (int64_t column = 0; column < c.columns; ++column) {
      Complex<Real> sum = add ? *c.at(row, column) : 0;
      for (int64_t i = 0; i < a.columns; ++i) sum += *a.at(row, i) * *b.at(i, column);
      *c.at(row, column) = sum;
    }
  }
}

}  // namespace

template <class T>
void multiply(Matrix<T> a, Matrix<T> b, Matrix<T> c, bool add) {
  if (c.rows == 0 || c.columns == 0) return;
  if (!c.is_row_major()) return multiply(b.transposed(), a.transposed(), c.transposed(), add);
  const int64_t c_leading = as_operand(c).leading;
  if (!blas::gemm(kDtype<T>, c.rows, c.columns, a.columns, as_operand(a), as_operand(b), c.data, c_leading, add)) {
    multiply_without_blas(a, b, c, add);
  }
}

#define INSTANTIATE(T) template void multiply(Matrix<T>, Matrix<T>, Matrix<T>, bool);
CP_FOR_WIDE_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
