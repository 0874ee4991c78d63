// Blocks of the im2col matrix, which has a row for each pixel of the grid and a column for each (tap, channel).
#pragma once

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

// Tap t of grid pixel p lies at p * stride - pad + t * dilation in the image.
struct Window {
  int64_t channels;
  int64_t grid[3], taps[3], stride[3], dilation[3], pad[3];
  cp_padding_mode padding_mode;
  Range kept[3];  // the part of the image that is not cropped

  bool is_pointwise() const;
};

Window conv_window(const cp_geometry& geometry);
// Each pixel of an image by itself.
Window pixel_window(int64_t channels, const int64_t* size);

// Whether copies of this tensor should run along its channels, and not along its rows.
CP_INLINE bool runs_along_channels(const Tensor& tensor, int64_t channels) {
  const int64_t step = greater(tensor.stride[kChannel], -tensor.stride[kChannel]);
  return channels >= 8 && (step == 1 || step < greater(tensor.stride[kWidth], -tensor.stride[kWidth]));
}

// The block as it lies in the tensor, or a matrix with null data if BLAS can't use it there.
template <class T>
Matrix<T> in_place(const Tensor& image, const Window& window, Range pixels, Range columns);

template <class T>
void im2col(const Tensor& image, const Window& window, Range pixels, Range columns, const Matrix<T>& block);

// The adjoint: adds each cell to its place in the image, which has type T.
template <class T>
void col2im(const Matrix<T>& block, const Window& window, Range pixels, Range columns, const Tensor& image);

// The block in place if it can be, else copied to `buffer`.
template <class T>
Matrix<T> gather(const Tensor& image, const Window& window, Range pixels, Range columns, T* buffer) {
  Matrix<T> block = in_place<T>(image, window, pixels, columns);
  if (block.data) return block;
  block = Matrix<T>::dense(buffer, pixels.count, columns.count, runs_along_channels(image, window.channels));
  im2col(image, window, pixels, columns, block);
  return block;
}

}  // namespace convprim::CP_ISA
