#include "cpu/src/kernels/matrix.h"

#include "cpu/src/kernels/copy_matrix.h"
#include "cpu/src/kernels/tiles.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
blas::Operand as_operand(const Matrix<T>& matrix) {
  const bool transposed = !matrix.is_row_major();
  const Matrix<T> stored = transposed ? matrix.transposed() : matrix;
  return {stored.data, stored.rows == 1 ? stored.columns : stored.row_stride, transposed};
}

template <class T>
struct PartOf {
  using type = T;
};
template <class Real>
struct PartOf<Complex<Real>> {
  using type = Real;
};

// The real microkernel serves complex numbers too: a's real part meets b, and its imaginary part meets i times b.
template <class T>
void multiply_in_registers(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, bool add) {
  using Part = typename PartOf<T>::type;
  constexpr int kParts = sizeof(T) / sizeof(Part), kDepth = (kVectorBytes == 64 ? 128 : kLongestRun) / kParts;
  constexpr int kRowsAtOnce = 40 * kTileRows;  // of a, that stay in L2 while the panels pass
  alignas(64) T panel[kDepth * kPanelWidth<Part>], tile[kTileRows * kPanelWidth<Part> / kParts] = {};
  const auto parts = [](T* values) { return reinterpret_cast<Part*>(values); };

  const auto add_block = [&](Range rows, Range depth, Range columns) {
    const int vectors = int(ceil_div(columns.count * kParts, kLanes<Part>));
    const int64_t width = vectors * kLanes<Part> / kParts;
    const bool is_whole = width == columns.count, keeps = add || depth.first > 0;
    if (!is_whole) __builtin_memset(static_cast<void*>(panel), 0, depth.count * width * sizeof(T));
    const Matrix<T> own = b.take_rows(depth.first, depth.count).take_columns(columns.first, columns.count);
    if constexpr (kIsComplex<T>) {
      for (int64_t i = 0; i < depth.count; ++i)
        copy_run(own.at(i, 0), own.column_stride, panel + i * width, 1, own.columns);
      for (int64_t i = 0; i < depth.count * width; ++i)
        panel[depth.count * width + i] = {-panel[i].imaginary, panel[i].real};
    } else {
      copy_matrix(own, matrix_at(panel, depth.count, columns.count, width, 1));
    }
    const Loop steps{depth.count, a.column_stride * kParts, width * kParts};
    const Loops loops{{{}, {}, {kParts, 1, depth.count * width * kParts}, steps}};
    const Tiles<Part> tiles(CP_BROADCAST, vectors);
    Ahead ahead = fetching(panel, 0, 1);
    for (int64_t first = rows.first, count; first < rows.end(); first += count) {
      count = tiles.next_rows(rows.end() - first);
      Row offsets[kTileRows];
      for (int r = 0; r < count; ++r)
        offsets[r] = {r * a.row_stride * kParts, r * (is_whole ? c.row_stride : width) * kParts};
      T* out = c.at(first, columns.first);
      Target<Part> target{parts(is_whole ? out : tile), nullptr, is_whole && keeps ? parts(out) : nullptr};
      tiles.run(parts(a.at(first, depth.first)), offsets, int(count), parts(panel), loops, target, ahead);
      for (int r = 0; !is_whole && r < count; ++r)
        write_run(keeps, tile + r * width, out + r * c.row_stride, 1, columns.count);
    }
  };
  for_each_block({0, c.rows}, ceil_div(c.rows, ceil_div(c.rows, kRowsAtOnce)), [&](Range rows) {
    checkpoint_before(rows.count * a.columns * c.columns);
    for_each_block({0, a.columns}, kDepth, [&](Range depth) {
      for_each_block({0, c.columns}, kPanelWidth<Part> / kParts,
                     [&](Range columns) { add_block(rows, depth, columns); });
    });
  });
}

}  // namespace

template <class T>
void multiply(const blas::Access& blas, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool add) {
  if (c.rows == 0 || c.columns == 0) return;
  if (!c.is_row_major()) return multiply(blas, b.transposed(), a.transposed(), c.transposed(), add);
  checkpoint();
  const int64_t c_leading = as_operand(c).leading;
  if (!blas.gemm(kDtype<T>, c.rows, c.columns, a.columns, as_operand(a), as_operand(b), c.data, c_leading, add)) {
    multiply_in_registers(a, b, c, add);
  }
}

#define INSTANTIATE(T) template void multiply(const blas::Access&, Matrix<T>, Matrix<T>, Matrix<T>, bool);
CP_FOR_WIDE_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
