// The bias gradient, which every implementation of backward-weights sums the same way.
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/runtime/library.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/tasks/im2col.h"
#include "convprim_cpu/tasks/long_sums.h"

namespace convprim::CP_ISA {
namespace {

// In several sums, since each addition waits for the last.
template <class Sum, class T>
CP_INLINE Sum sum_of(const T* values, int64_t count, int64_t step) {
  constexpr int kSums = 16;
  Sum sums[kSums] = {}, rest = 0;
  for (; count >= kSums; count -= kSums, values += kSums * step) {
    for (int i = 0; i < kSums; ++i) sums[i] += values[i * step];
  }
  for (int64_t i = 0; i < count; ++i) rest += values[i * step];
  CP_UNROLL for (int half = kSums / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[half + i];
  }
  rest += sums[0];
  return rest;
}

template <int kRows, class T, class Sum>
CP_INLINE void add_rows(const T* rows, int64_t pitch, int64_t columns, Sum* __restrict sums) {
  for (int64_t column = 0; column < columns; ++column) {
    Sum sum = rows[column];
    CP_UNROLL for (int row = 1; row < kRows; ++row) sum += rows[row * pitch + column];
    sums[column] += sum;
  }
}

template <class T, class Sum>
void add_column_sums(const Matrix<T>& block, Sum* __restrict sums) {
  constexpr int kRows = 4;
  if (block.column_stride == 1 && block.columns >= lesser<int64_t>(block.rows, kTransposedSide)) {
    int64_t row = 0;
    for (; row + kRows <= block.rows; row += kRows)
      add_rows<kRows>(block.at(row, 0), block.row_stride, block.columns, sums);
    for (; row < block.rows; ++row) add_rows<1>(block.at(row, 0), 0, block.columns, sums);
    return;
  }
  for (int64_t i = 0; i < block.columns; ++i) {
    const T* column = block.at(0, i);
    sums[i] +=
        block.row_stride == 1 ? sum_of<Sum>(column, block.rows, 1) : sum_of<Sum>(column, block.rows, block.row_stride);
  }
}

[[maybe_unused]] double widest(double value) { return value; }
[[maybe_unused]] complex128 widest(complex128 value) { return value; }

template <class T>
void bias_gradient(const cp_cpu_plan& plan, const Call& call) {
  constexpr int kMostValues = kIsComplex<T> ? 1024 : 4096, kMostColumns = kMostValues / 16, kLeastPlane = 16;
  using Sum = decltype(widest(T{}));
  static_assert(sizeof(Sum) <= kBiasSumBytes);
  const cp_geometry& geometry = plan.problem.geometry;
  const bool transposed = plan.problem.transposed;
  const int64_t channels = geometry.groups * (transposed ? geometry.x_channels : geometry.y_channels);
  const Window window = pixel_window(channels, transposed ? geometry.x_size : geometry.y_size);
  const Tensor grad_dst = call.tensor(CP_DST), grad_bias = call.tensor(CP_BIAS);
  const int64_t parts = plan.bias_parts, slices = plan.threads / parts;  // of the pixels, and of the channels
  Sum* sums = call.region<Sum>(plan.bias_sums);
  // A block follows memory: along the channels, or along the planes of one sample.
  const int64_t all = geometry.batch * volume(window.y_size), plane = volume(window.y_size);
  const bool takes_planes = !runs_along_channels(grad_dst, channels) && plane >= kLeastPlane;
  const int64_t segment = takes_planes ? plane : all, widest_block = lesser<int64_t>(channels, kMostColumns);
  const int64_t block_pixels = takes_planes ? lesser<int64_t>(plane, kMostValues / 4) : kMostValues / widest_block;
  const int64_t block_channels = lesser(widest_block, kMostValues / block_pixels);

  parallel_for(plan.threads, parts * slices, [&](int64_t task, int) {
    const int64_t part = task / slices;
    const Range slice = Range{0, channels}.part(task % slices, slices);
    Sum* own = sums + part * channels;
    for (int64_t channel = slice.first; channel < slice.end(); ++channel) own[channel] = 0;
    T buffer[kMostValues];
    const Range share = Range{0, all}.part(part, parts);
    for (Range pixels{share.first, 0}; (pixels.first = pixels.end()) < share.end();) {
      pixels.count = lesser(lesser(block_pixels, share.end() - pixels.first), segment - pixels.first % segment);
      for_each_block(slice, block_channels, [&](Range columns) {
        Sum running[kMostColumns];  // since `own` may share a cache line with another task's sums
        __builtin_memcpy(running, own + columns.first, columns.count * sizeof(Sum));
        add_column_sums(gather(grad_dst, window, pixels, columns, buffer), running);
        __builtin_memcpy(own + columns.first, running, columns.count * sizeof(Sum));
      });
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t channel = 0; channel < channels; ++channel) sums[channel] += sums[part * channels + channel];
  }
  with_typed_data<T>(grad_bias, [&](auto* data) {
    write_run(plan.problem.accumulate, sums, data, grad_bias.stride[kChannel], channels);
  });
}

}  // namespace

CP_FOR_INEXACT_TYPES(CP_KERNEL, bias_gradient, cp_cpu_plan, bias_gradient<T>, no_packing)

}  // namespace convprim::CP_ISA
