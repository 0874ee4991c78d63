#include "cpu/src/kernels/im2col.h"

#include "cpu/src/kernels/convert.h"

namespace convprim::CP_ISA {
namespace {

// One tap of one row of the grid: a rectangle of the block.
struct Patch {
  Range rows, columns;
  Range inside;    // the rows whose tap falls in the image
  int64_t offset;  // in the image, of the first of those
};

template <class Body>
CP_INLINE void for_each_patch(const Tensor& image, const Window& window, Range pixels, Range columns,
                              const Body& body) {
  for_each_row(pixels, window.grid, [&](const Site& pixel, Range row) {
    for_each_tap(columns, window.channels, window.taps, [&](const Site& tap, Range piece) {
      Site source{{pixel.at[kSample], tap.at[kChannel]}};
      for (int i = 0; i < 3; ++i) {
        source.at[kDepth + i] =
            pixel.at[kDepth + i] * window.stride[i] - window.pad[i] + tap.at[kDepth + i] * window.dilation[i];
      }
      const bool row_exists = uint64_t(source.at[kDepth]) < uint64_t(window.image[0]) &&
                              uint64_t(source.at[kHeight]) < uint64_t(window.image[1]);
      const Range inside =
          row_exists ? reaching({0, row.count}, window.stride[2], source.at[kWidth], window.image[2]) : Range{0, 0};
      source.at[kWidth] += inside.first * window.stride[2];
      const int64_t first_row = row.first - pixels.first;
      body(Patch{{first_row, row.count},
                 {piece.first - columns.first, piece.count},
                 {first_row + inside.first, inside.count},
                 inside.count ? source.offset_in(image) : 0});
    });
  });
}

// Calls body(image offset, image step, cells, count) for each run of adjacent cells in the patch's inside.
template <class T, class Body>
CP_INLINE void for_each_run(const Patch& patch, const Matrix<T>& block, int64_t pixel_step, int64_t channel_step,
                            const Body& body) {
  if (patch.inside.count == 0) return;
  T* cells = block.at(patch.inside.first, patch.columns.first);
  if (block.column_stride == 1 && block.columns > 1) {
    for (int64_t i = 0; i < patch.inside.count; ++i) {
      body(patch.offset + i * pixel_step, channel_step, cells + i * block.row_stride, patch.columns.count);
    }
  } else {
    for (int64_t i = 0; i < patch.columns.count; ++i) {
      body(patch.offset + i * channel_step, pixel_step, cells + i * block.column_stride, patch.inside.count);
    }
  }
}

template <class T>
void clear(Matrix<T> block) {
  if (block.rows == 0) return;
  if (block.column_stride != 1 && block.rows > 2) block = block.transposed();
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t column = 0; column < block.columns; ++column) *block.at(row, column) = 0;
  }
}

}  // namespace

bool Window::is_pointwise() const {
  for (int i = 0; i < 3; ++i) {
    if (taps[i] != 1 || stride[i] != 1 || pad[i] != 0 || image[i] != grid[i]) return false;
  }
  return true;
}

Window conv_window(const cp_geometry& geometry) {
  Window window;
  window.channels = geometry.x_channels;
  for (int i = 0; i < 3; ++i) {
    window.image[i] = geometry.x_size[i];
    window.grid[i] = geometry.y_size[i];
    window.taps[i] = geometry.taps[i];
    window.stride[i] = geometry.stride[i];
    window.dilation[i] = geometry.dilation[i];
    window.pad[i] = geometry.pad[i];
  }
  return window;
}

Window pixel_window(int64_t channels, const int64_t* size) {
  return {channels, {size[0], size[1], size[2]}, {size[0], size[1], size[2]}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {}};
}

template <class T>
Matrix<T> in_place(const Tensor& image, const Window& window, Range pixels, Range columns) {
  if (image.dtype != kDtype<T> || !window.is_pointwise()) return {};
  Site first = Site::of_pixel(pixels.first, window.grid);
  const Site last = Site::of_pixel(pixels.end() - 1, window.grid);
  // The pixels are evenly spaced if the axes that they wrap around nest exactly.
  const Axis axes[] = {kWidth, kHeight, kDepth, kSample};
  int moving = 4;
  while (moving > 0 && first.at[axes[moving - 1]] == last.at[axes[moving - 1]]) --moving;
  int64_t step = 0, pixels_inside = 1;
  for (int i = 0; i < moving; ++i) {
    const int64_t size = i < 3 ? window.grid[2 - i] : 2;
    if (size == 1) continue;
    if (pixels_inside == 1) step = image.stride[axes[i]];
    if (image.stride[axes[i]] != step * pixels_inside) return {};
    pixels_inside *= size;
  }
  first.at[kChannel] = columns.first;
  T* data = reinterpret_cast<T*>(image.data) + first.offset_in(image);
  const Matrix<T> block{data, pixels.count, columns.count, step, image.stride[kChannel]};
  return block.suits_blas() ? block : Matrix<T>{};
}

template <class T>
void im2col(const Tensor& image, const Window& window, Range pixels, Range columns, const Matrix<T>& block) {
  const int64_t pixel_step = window.stride[2] * image.stride[kWidth];
  with_typed_data(image, [&](const auto* data) {
    for_each_patch(image, window, pixels, columns, [&](const Patch& patch) {
      const Matrix<T> strip = block.take_columns(patch.columns.first, patch.columns.count);
      clear(strip.take_rows(patch.rows.first, patch.inside.first - patch.rows.first));
      clear(strip.take_rows(patch.inside.end(), patch.rows.end() - patch.inside.end()));
      for_each_run(patch, block, pixel_step, image.stride[kChannel],
                   [&](int64_t offset, int64_t step, T* cells, int64_t count) {
                     copy_run(data + offset, step, cells, 1, count);
                   });
    });
  });
}

template <class T>
void col2im(const Matrix<T>& block, const Window& window, Range pixels, Range columns, const Tensor& image) {
  const int64_t pixel_step = window.stride[2] * image.stride[kWidth];
  for_each_patch(image, window, pixels, columns, [&](const Patch& patch) {
    for_each_run(patch, block, pixel_step, image.stride[kChannel],
                 [&](int64_t offset, int64_t step, const T* __restrict cells, int64_t count) {
                   T* __restrict sums = reinterpret_cast<T*>(image.data) + offset;
                   if (step == 1) {
                     for (int64_t i = 0; i < count; ++i) sums[i] += cells[i];
                   } else {
                     for (int64_t i = 0; i < count; ++i) sums[i * step] += cells[i];
                   }
                 });
  });
}

template Matrix<float> in_place(const Tensor&, const Window&, Range, Range);
template Matrix<double> in_place(const Tensor&, const Window&, Range, Range);
template void im2col(const Tensor&, const Window&, Range, Range, const Matrix<float>&);
template void im2col(const Tensor&, const Window&, Range, Range, const Matrix<double>&);
template void col2im(const Matrix<float>&, const Window&, Range, Range, const Tensor&);
template void col2im(const Matrix<double>&, const Window&, Range, Range, const Tensor&);

}  // namespace convprim::CP_ISA
