// The product of two matrices, by BLAS or else by the microkernel.
#include "convprim_cpu/gemm/gemm.h"
#include "convprim_cpu/micro/tiles.h"

namespace convprim::CP_ISA {
namespace {

constexpr int kL1Bytes = 32 << 10;

template <class T>
blas::Operand as_operand(const Matrix<T>& matrix) {
  const bool transposed = !matrix.is_row_major();
  const Matrix<T> stored = transposed ? matrix.transposed() : matrix;
  return {stored.data, stored.rows == 1 ? stored.columns : stored.row_stride, transposed};
}

// For decltype.
template <class T>
T part_of(T);
template <class Real>
Real part_of(Complex<Real>);

// Of complex numbers, each in two lanes.
template <class Part>
CP_INLINE Vector<Part> times_i(Vector<Part> numbers) {
  Vector<Part> swapped{}, signs{};
  CP_UNROLL for (int i = 0; i < kLanes<Part>; ++i) swapped[i] = numbers[i ^ 1], signs[i] = i % 2 ? 1 : -1;
  return swapped * signs;
}

// One panel of b, with whole vectors in each row, times a. The real microkernel serves complex numbers too: the real
// and the imaginary parts of a row of a are two rows to it, whose sums are then joined.
template <class T>
void multiply_panel(const Matrix<T>& a, const Matrix<T>& panel, const Matrix<T>& c, bool add) {
  using Part = decltype(part_of(T{}));
  constexpr int kParts = sizeof(T) / sizeof(Part), kWidth = kPanelWidth<Part> / kParts;
  const auto parts = [](T* values) { return reinterpret_cast<Part*>(values); };
  const int vectors = int(ceil_div(c.columns * kParts, kLanes<Part>));
  const Tiles<Part> tiles(kPlainConf, CP_BROADCAST, vectors);
  const Loops loops{{{}, {}, {}, {a.columns, a.column_stride * kParts, panel.row_stride * kParts}}};
  const bool is_whole = c.columns * kParts % kLanes<Part> == 0 && c.column_stride == 1;
  const bool is_staged = kIsComplex<T> || !is_whole;
  alignas(64) T tile[kTileRows][kWidth];
  Row rows[kTileRows];
  for (int r = 0; r < kTileRows; ++r)
    rows[r] = {r / kParts * a.row_stride * kParts + r % kParts, r * (is_staged ? kPanelWidth<Part> : c.row_stride)};
  Ahead ahead = fetching(tile, 0, 1);
  for_each_block({0, c.rows}, kTileRows / kParts, [&](Range own) {
    Part* out = parts(is_staged ? tile[0] : c.at(own.first, 0));
    const auto target = Target<Part>::summing(out, add && !is_staged);
    tiles.run(parts(a.at(own.first, 0)), rows, int(own.count) * kParts, parts(panel.data), loops, target, ahead);
    for (int64_t r = 0; is_staged && r < own.count; ++r) {
      T *sums = tile[r * kParts], *row = c.at(own.first + r, 0);
      for (int v = 0; kIsComplex<T> && v < vectors * kLanes<Part>; v += kLanes<Part>) {
        Vector<Part> joined = load(parts(sums) + v) + times_i<Part>(load(parts(sums + kWidth) + v));
        if (is_whole && add) joined += load(parts(row) + v);
        store(parts(is_whole ? row : sums) + v, joined);
      }
      if (!is_whole) write_run(add, sums, row, c.column_stride, c.columns);
    }
  });
}

// With a depth of 1 there is nothing for registers to sum.
template <class T>
void multiply_outer(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c) {
  for (int64_t i = 0; i < c.rows; ++i) {
    const T factor = *a.at(i, 0), *__restrict row = b.data;
    T* __restrict out = c.at(i, 0);
    for (int64_t j = 0; j < c.columns; ++j) out[j] = factor * row[j];
  }
}

template <class T>
void multiply_in_registers(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, bool add, T* a_block) {
  using Part = decltype(part_of(T{}));
  constexpr int kVector = kVectorBytes / sizeof(T), kWidth = kTileVectors * kVector;
  constexpr int kDepth = lesser<int>(kLongestRun, kL1Bytes / (kWidth * sizeof(T)));
  constexpr int kCopiedRows = 6 * kLineValues<T>, kRowsInPlace = 40 * kTileRows * sizeof(Part) / sizeof(T);
  if (a.columns == 1 && b.column_stride == 1 && c.column_stride == 1 && !add) return multiply_outer(a, b, c);
  // Columns of a that lie far apart would crowd into a few sets of the cache.
  const bool copies_a = a_block && a.row_stride == 1 && a.column_stride > kCopiedRows && c.columns > kWidth;
  const bool has_few_rows = c.rows <= kTileRows && b.column_stride == 1;
  static_assert(kDepth * kCopiedRows * sizeof(T) <= kABlockBytes);
  alignas(64) T b_panel[kDepth * kWidth];

  for_each_block({0, c.rows}, copies_a ? kCopiedRows : kRowsInPlace, [&](Range rows) {
    checkpoint_before(rows.count * a.columns * c.columns);
    for_each_block({0, a.columns}, kDepth, [&](Range depth) {
      Matrix<T> left = a.take_rows(rows.first, rows.count).take_columns(depth.first, depth.count);
      if (copies_a) {
        const auto copy = Matrix<T>::dense(a_block, left.rows, left.columns, false);
        copy_matrix(left.transposed(), copy.transposed());
        left = copy;
      }
      for_each_block({0, c.columns}, kWidth, [&](Range columns) {
        Matrix<T> panel = b.take_rows(depth.first, depth.count).take_columns(columns.first, columns.count);
        if (const int64_t width = round_up(columns.count, kVector); !has_few_rows || width > columns.count) {
          const Matrix<T> copy{b_panel, panel.rows, panel.columns, width, 1};
          if (width > columns.count) __builtin_memset(static_cast<void*>(b_panel), 0, panel.rows * width * sizeof(T));
          copy_matrix(panel, copy);
          panel = copy;
        }
        multiply_panel(left, panel, c.take_rows(rows.first, rows.count).take_columns(columns.first, columns.count),
                       add || depth.first > 0);
      });
    });
  });
}

}  // namespace

template <class T>
void GemmPass::multiply(int thread, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool add) const {
  if (c.rows == 0 || c.columns == 0) return;
  if (!c.is_row_major()) return multiply(thread, b.transposed(), a.transposed(), c.transposed(), add);
  checkpoint();
  const int64_t c_leading = as_operand(c).leading;
  if (blas_.gemm(kDtype<T>, c.rows, c.columns, a.columns, as_operand(a), as_operand(b), c.data, c_leading, add)) return;
  T* a_block = call_.region<T>(conf_.a_block, thread, conf_.threads);
  // A matrix that meets one vector is read just once, so it goes where it needs no copy.
  const bool turns = (c.rows == 1 && b.column_stride != 1) || (c.columns == 1 && a.column_stride != 1);
  if (turns) return multiply_in_registers(b.transposed(), a.transposed(), c.transposed(), add, a_block);
  multiply_in_registers(a, b, c, add, a_block);
}

#define INSTANTIATE(T) template void GemmPass::multiply(int, Matrix<T>, Matrix<T>, Matrix<T>, bool) const;
CP_FOR_WIDE_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
