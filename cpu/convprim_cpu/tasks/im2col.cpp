#include "convprim_cpu/tasks/im2col.h"

#include "convprim_cpu/tasks/padding.h"

namespace convprim::CP_ISA {
namespace {

// One tap of one row of the grid: a rectangle of the block.
struct Rectangle {
  Range rows, columns;
  Range inside;         // the rows whose tap falls in the image
  int64_t row_offset;   // in the image, of the start of the row that the tap falls in
  int64_t first_place;  // along that row

  int64_t place_of(int64_t row, const Window& window) const {
    return first_place + (row - rows.first) * window.stride[2];
  }
};

template <class Body>
CP_INLINE void for_each_rectangle(const Tensor& image, const Window& window, Range pixels, Range columns,
                                  const Body& body) {
  for_each_row(pixels, window.y_size, [&](const Site& pixel, Range row) {
    for_each_tap(columns, window.x_channels, window.taps, [&](const Site& tap, Range piece) {
      Site source{{pixel.at[kSample], tap.at[kChannel]}};
      for (int i = 0; i < 3; ++i) {
        source.at[kDepth + i] =
            pixel.at[kDepth + i] * window.stride[i] - window.pad[i] + tap.at[kDepth + i] * window.dilation[i];
      }
      for (int i = 0; i < 2; ++i)
        source.at[kDepth + i] = pixel_for(source.at[kDepth + i], window.padding_mode, window.kept(i));
      const bool row_exists = source.at[kDepth] >= 0 && source.at[kHeight] >= 0;
      const int64_t first_place = source.at[kWidth], first_row = row.first - pixels.first;
      const Range kept = window.kept(2);
      const Range inside =
          row_exists ? reaching({0, row.count}, window.stride[2], first_place - kept.first, kept.count) : Range{0, 0};
      source.at[kWidth] = 0;
      body(Rectangle{.rows = {first_row, row.count},
                     .columns = {piece.first - columns.first, piece.count},
                     .inside = {first_row + inside.first, inside.count},
                     .row_offset = source.offset_in(image),
                     .first_place = first_place});
    });
  });
}

// Calls body(image offset, image step, cells, count) for each run of adjacent cells in the rectangle's inside.
template <class T, class Body>
CP_INLINE void for_each_run(const Rectangle& rectangle, const Matrix<T>& block, const Tensor& image,
                            const Window& window, const Body& body) {
  if (rectangle.inside.count == 0) return;
  const int64_t pixel_step = window.stride[2] * image.stride[kWidth], channel_step = image.stride[kChannel];
  const int64_t offset =
      rectangle.row_offset + rectangle.place_of(rectangle.inside.first, window) * image.stride[kWidth];
  T* cells = block.at(rectangle.inside.first, rectangle.columns.first);
  if (block.column_stride == 1 && block.columns > 1) {
    for (int64_t i = 0; i < rectangle.inside.count; ++i) {
      body(offset + i * pixel_step, channel_step, cells + i * block.row_stride, rectangle.columns.count);
    }
  } else {
    for (int64_t i = 0; i < rectangle.columns.count; ++i) {
      body(offset + i * channel_step, pixel_step, cells + i * block.column_stride, rectangle.inside.count);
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

// The block as it lies in the tensor, or a matrix with null data if it is none.
template <class T>
Matrix<T> as_matrix(T* data, const Tensor& image, const Window& window, Range pixels, Range columns) {
  if (image.conjugated || image.zero_point || !window.is_pointwise()) return {};
  Site first = Site::of_pixel(pixels.first, window.y_size);
  const Site last = Site::of_pixel(pixels.end() - 1, window.y_size);
  // The pixels are evenly spaced if the axes that they wrap around nest exactly.
  const Axis axes[] = {kWidth, kHeight, kDepth, kSample};
  int moving = 4;
  while (moving > 0 && first.at[axes[moving - 1]] == last.at[axes[moving - 1]]) --moving;
  int64_t step = 0, pixels_inside = 1;
  for (int i = 0; i < moving; ++i) {
    const int64_t size = i < 3 ? window.y_size[2 - i] : 2;
    if (size == 1) continue;
    if (pixels_inside == 1) step = image.stride[axes[i]];
    if (image.stride[axes[i]] != step * pixels_inside) return {};
    pixels_inside *= size;
  }
  first.at[kChannel] = columns.first;
  return {data + first.offset_in(image), pixels.count, columns.count, step, image.stride[kChannel]};
}

}  // namespace

template <class T>
Matrix<T> in_place(const Tensor& image, const Window& window, Range pixels, Range columns) {
  if (image.dtype != kDtype<T>) return {};
  const Matrix<T> block = as_matrix(reinterpret_cast<T*>(image.data), image, window, pixels, columns);
  return block.suits_blas() ? block : Matrix<T>{};
}

template <class T>
void im2col(const Tensor& image, const Window& window, Range pixels, Range columns, const Matrix<T>& block) {
  with_typed_data<T>(image, [&](const auto* data) {
    if (const auto whole = as_matrix(data, image, window, pixels, columns); whole.data)
      return copy_matrix(whole, block);
    for_each_rectangle(image, window, pixels, columns, [&](const Rectangle& rectangle) {
      const Matrix<T> strip = block.take_columns(rectangle.columns.first, rectangle.columns.count);
      const auto fill_padding = [&](int64_t first, int64_t end) {
        if (window.padding_mode == CP_ZEROS) return clear(strip.take_rows(first, end - first));
        for (int64_t row = first; row < end; ++row) {
          const int64_t pixel = pixel_for(rectangle.place_of(row, window), window.padding_mode, window.kept(2));
          read_run(image, data + rectangle.row_offset + pixel * image.stride[kWidth], image.stride[kChannel],
                   strip.at(row, 0), strip.column_stride, strip.columns);
        }
      };
      fill_padding(rectangle.rows.first, rectangle.inside.first);
      fill_padding(rectangle.inside.end(), rectangle.rows.end());
      for_each_run(rectangle, block, image, window, [&](int64_t offset, int64_t step, T* cells, int64_t count) {
        read_run(image, data + offset, step, cells, 1, count);
      });
    });
  });
}

template <class T>
void col2im(const Matrix<T>& block, const Window& window, Range pixels, Range columns, const Tensor& image) {
  for_each_rectangle(image, window, pixels, columns, [&](const Rectangle& rectangle) {
    for_each_run(rectangle, block, image, window,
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

CP_FOR_WIDE_TYPES(CP_INSTANTIATE, in_place)
CP_FOR_WIDE_TYPES(CP_INSTANTIATE, im2col)
CP_FOR_WIDE_TYPES(CP_INSTANTIATE, col2im)

}  // namespace convprim::CP_ISA
