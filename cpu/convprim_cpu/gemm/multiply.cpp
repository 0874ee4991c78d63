// The product of two matrices, by BLAS or else by the microkernel.
#include "convprim_cpu/gemm/gemm.h"
#include "convprim_cpu/micro/tiles.h"

namespace convprim::CP_ISA {
namespace {

constexpr int kL1Bytes = 32 << 10;
constexpr int kMostTurnRows = 5 * kTileRows;  // that share a call of the microkernel, and an activation
constexpr int kBytesAhead = 512;              // along a row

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

// A panel takes a little of many planes, which are more streams than the processor can follow.
template <class T>
CP_INLINE void fetch_ahead(const Matrix<T>& panel) {
  for (int64_t row = 0; row < panel.rows; ++row) {
    const char* later = reinterpret_cast<const char*>(panel.at(row, 0)) + kBytesAhead;
    CP_UNROLL for (int at = 0; at < kTileVectors * kVectorBytes; at += kLineBytes) __builtin_prefetch(later + at, 0, 2);
  }
}

// Activations work on whole vectors, so a narrower panel goes through a copy.
template <class T>
void activate(const Matrix<T>& sums, const cp_step& activation) {
  if (sums.columns % kLanes<T> == 0) return apply_unary(sums, activation);
  alignas(64) T values[kMostTurnRows][kPanelWidth<T>] = {};
  const Matrix<T> copy{values[0], sums.rows, sums.columns, kPanelWidth<T>, 1};
  copy_matrix(sums, copy), apply_unary(copy, activation), copy_matrix(copy, sums);
}

// One panel of b, with whole vectors in each row, times a. The sums go from the registers straight to c.
template <class T>
void multiply_panel(const Matrix<T>& a, const Matrix<T>& panel, const Matrix<T>& c, const RowChain<T>& chain,
                    bool looks_ahead) {
  const Tiles<T> tiles(kPlainConf, CP_BROADCAST, int(ceil_div(c.columns, kLanes<T>)));
  const Loops loops{{{}, {}, {}, {a.columns, a.column_stride, panel.row_stride}}};
  Row rows[kMostTurnRows];
  for (int r = 0; r < lesser<int64_t>(c.rows, kMostTurnRows); ++r) rows[r] = {r * a.row_stride, r * c.row_stride};
  Target<T> target{.data = c.data, .bounds = Bounds<T>::of(chain.activation), .spare = spare_lanes<T>(c.columns)};
  target.biased_rows = chain.bias ? rows : nullptr;
  Ahead ahead = fetching(rows, 0, 1);
  for (int64_t first = 0, count; first < c.rows; first += count) {
    count = c.rows - first > kMostTurnRows ? kMostTurnRows - kTileRows : c.rows - first;
    const RowChain<T> own = chain.from(first, first * c.row_stride);
    target.data = c.at(first, 0), target.bias = own.bias, target.addend = own.addend;
    // A last tile of very few rows would wait for its sums, so it evens out with the one before.
    const int64_t shallow = tiles.shallow_rows(loops, count % kTileRows ? count - kTileRows : count);
    tiles.run_shallow(a.at(first, 0), rows, shallow, panel.data, loops, target,
                      {.out_bytes = looks_ahead * kBytesAhead});
    if (looks_ahead && a.columns <= kShallowSteps) fetch_ahead(c.take_rows(first + shallow, count - shallow));
    tiles.run_all(a.at(first, 0), rows + shallow, count - shallow, panel.data, loops, target, ahead);
    if constexpr (!kIsInteger<T>) {
      if (chain.activation && !target.bounds.clamps) activate(c.take_rows(first, count), *chain.activation);
    }
  }
}

// The same through a buffer. The real microkernel serves complex numbers too: the real and the imaginary parts of a row
// of a are two rows to it, whose sums are then joined.
template <class T>
void multiply_staged(const Matrix<T>& a, const Matrix<T>& panel, const Matrix<T>& c, bool add) {
  using Part = decltype(part_of(T{}));
  constexpr int kParts = sizeof(T) / sizeof(Part), kWidth = kPanelWidth<Part> / kParts;
  const auto parts = [](T* values) { return reinterpret_cast<Part*>(values); };
  const int vectors = int(ceil_div(c.columns * kParts, kLanes<Part>));
  const Tiles<Part> tiles(kPlainConf, CP_BROADCAST, vectors);
  const Loops loops{{{}, {}, {}, {a.columns, a.column_stride * kParts, panel.row_stride * kParts}}};
  alignas(64) T tile[kTileRows][kWidth];
  Row rows[kTileRows];
  for (int r = 0; r < kTileRows; ++r)
    rows[r] = {r / kParts * a.row_stride * kParts + r % kParts, r * kPanelWidth<Part>};
  Ahead ahead = fetching(tile, 0, 1);
  for_each_block({0, c.rows}, kTileRows / kParts, [&](Range own) {
    tiles.run(parts(a.at(own.first, 0)), rows, int(own.count) * kParts, parts(panel.data), loops, {parts(tile[0])},
              ahead);
    for (int64_t r = 0; r < own.count; ++r) {
      T* sums = tile[r * kParts];
      // Don't add to c under a test in this loop: GCC 12 makes that test a mask of only AVX-512's first lane.
      for (int v = 0; kIsComplex<T> && v < vectors * kLanes<Part>; v += kLanes<Part>)
        store(parts(sums) + v, load(parts(sums) + v) + times_i<Part>(load(parts(sums + kWidth) + v)));
      write_run(add, sums, c.at(own.first + r, 0), c.column_stride, c.columns);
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

// For operands that both run along the depth, which is whole vectors. It transposes nothing, and leaves no lane idle.
template <class T>
void multiply_by_dots(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, bool add) {
  if (c.rows < c.columns) return multiply_by_dots(b.transposed(), a.transposed(), c.transposed(), add);
  constexpr int kSteps = kL1Bytes / 2 / (kTileVectors * kVectorBytes);
  alignas(kLineBytes) T panel[kSteps * kTileVectors * kLanes<T>];
  T tile[kTileRows][kTileVectors];
  Row rows[kTileRows];
  for (int r = 0; r < kTileRows; ++r) rows[r] = {r * a.row_stride, r * kTileVectors};
  const Range all_steps{0, a.columns / kLanes<T>}, all_columns{0, c.columns};
  for (int64_t part = 0, parts = all_steps.blocks(kSteps); part < parts; ++part, add = true) {
    const Range steps = all_steps.part(part, parts);
    const int64_t first = steps.first * kLanes<T>;
    for (int64_t index = 0, panels = all_columns.blocks(kTileVectors); index < panels; ++index) {
      const Range columns = all_columns.part(index, panels);
      const int64_t width = columns.count * kLanes<T>;
      for (int64_t v = 0; v < columns.count; ++v) {
        const T* const column = b.at(first, columns.first + v);
        for (int64_t step = 0; step < steps.count; ++step)
          store(panel + step * width + v * kLanes<T>, load(column + step * kLanes<T>));
      }
      const Tiles<T> tiles(kPlainConf, CP_DOT, int(columns.count));
      const Loops loops{{{}, {}, {}, {steps.count, kLanes<T>, width}}};
      Ahead ahead = fetching(tile, 0, 1);
      for (int64_t row = 0, count; row < c.rows; row += count) {
        tiles.run(a.at(row, first), rows, int(count = tiles.next_rows(c.rows - row)), panel, loops, {tile[0]}, ahead);
        for (int64_t r = 0; r < count; ++r)
          write_run(add, tile[r], c.at(row + r, columns.first), c.column_stride, columns.count);
      }
    }
  }
}

template <class T>
void multiply_in_registers(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, const RowChain<T>& chain,
                           T* a_block, bool looks_ahead) {
  using Part = decltype(part_of(T{}));
  constexpr int kVector = kVectorBytes / sizeof(T), kWidth = kTileVectors * kVector;
  constexpr int kDepth = lesser<int>(kLongestRun, kL1Bytes / (kWidth * sizeof(T)));
  constexpr int kCopiedRows = 6 * kLineValues<T>, kRowsInPlace = 40 * kTileRows * sizeof(Part) / sizeof(T);
  const bool only_stores = !chain.bias && !chain.addend && !chain.activation;
  if (a.columns == 1 && b.column_stride == 1 && c.column_stride == 1 && only_stores) return multiply_outer(a, b, c);
  // Columns of a that lie far apart would crowd into a few sets of the cache.
  const bool copies_a = a_block && a.row_stride == 1 && a.column_stride > kCopiedRows && c.columns > kWidth;
  const bool has_few_rows = c.rows <= 4 * kTileRows && b.column_stride == 1;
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
        if (looks_ahead) fetch_ahead(panel);
        if (const int64_t width = round_up(columns.count, kVector); !has_few_rows || width > columns.count) {
          const Matrix<T> copy{b_panel, panel.rows, panel.columns, width, 1};
          if (width > columns.count) __builtin_memset(static_cast<void*>(b_panel), 0, panel.rows * width * sizeof(T));
          copy_matrix(panel, copy);
          panel = copy;
        }
        const Matrix<T> sums = c.take_rows(rows.first, rows.count).take_columns(columns.first, columns.count);
        const RowChain<T> own = chain.for_terms(c, depth, a.columns).from(rows.first, sums.data - c.data);
        if constexpr (!kIsComplex<T>) {
          if (c.column_stride == 1) return multiply_panel(left, panel, sums, own, looks_ahead);
        }
        multiply_staged(left, panel, sums, own.addend);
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
  if constexpr (!kIsInteger<T> && !kIsComplex<T>) {
    const bool is_narrow = lesser(c.rows, c.columns) <= greater(kLanes<T> / 2, kShortSide);
    if (is_narrow && a.column_stride == 1 && b.row_stride == 1 && a.columns >= kLeastDotDepth) {
      const int64_t whole = a.columns / kLanes<T> * kLanes<T>, rest = a.columns - whole;
      multiply_by_dots(a.take_columns(0, whole), b, c, add);
      if (!rest) return;
      a = a.take_columns(whole, rest), b = b.take_rows(whole, rest), add = true;
    }
  }
  // A matrix that meets one vector is read just once, so it goes where it needs no copy.
  const bool turns = (c.rows == 1 && b.column_stride != 1) || (c.columns == 1 && a.column_stride != 1);
  if (turns) return multiply(thread, b.transposed(), a.transposed(), c.transposed(), RowChain<T>::adding(c, add));
  multiply(thread, a, b, c, RowChain<T>::adding(c, add));
}

template <class T>
void GemmPass::multiply(int thread, const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                        const RowChain<T>& chain) const {
  multiply_in_registers(a, b, c, chain, call_.region<T>(conf_.a_block, thread), conf_.looks_ahead);
}

#define INSTANTIATE(T)                                                                \
  template void GemmPass::multiply(int, Matrix<T>, Matrix<T>, Matrix<T>, bool) const; \
  template void GemmPass::multiply(int, const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, const RowChain<T>&) const;
CP_FOR_WIDE_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
