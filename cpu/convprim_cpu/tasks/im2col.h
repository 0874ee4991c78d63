// Blocks of the im2col matrix, which has a row for each pixel of the grid and a column for each (tap, channel).
#pragma once

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

// The grid is y, and the image is x. Tap t of grid pixel p lies at p * stride - pad + t * dilation in the image.
struct Window : cp_geometry {
  Range kept(int axis) const { return {kept_first[axis], kept_size[axis]}; }
  bool is_pointwise() const {
    for (int i = 0; i < 3; ++i) {
      if (taps[i] != 1 || stride[i] != 1 || pad[i] != 0 || kept_size[i] != y_size[i]) return false;
    }
    return true;
  }
};

// Each pixel of an image by itself.
inline Window pixel_window(int64_t channels, const int64_t* size) {
  Window window{};
  window.x_channels = channels;
  for (int i = 0; i < 3; ++i) {
    window.y_size[i] = window.kept_size[i] = size[i];
    window.taps[i] = window.stride[i] = window.dilation[i] = 1;
  }
  return window;
}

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
  block = Matrix<T>::dense(buffer, pixels.count, columns.count, runs_along_channels(image, window.x_channels));
  im2col(image, window, pixels, columns, block);
  return block;
}

}  // namespace convprim::CP_ISA
