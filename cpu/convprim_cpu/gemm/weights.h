// The weights as one row-major matrix: a row for each channel of y, and im2col's columns.
#pragma once

#include "convprim_cpu/gemm/gemm.h"
#include "convprim_cpu/weights/zero_points.h"

namespace convprim::CP_ISA {

template <class T>
void copy_block(const cp_problem& problem, const Tensor& weights, Range rows, Range columns, T* block) {
  const cp_geometry& geometry = problem.geometry;
  with_typed_data<T>(weights, [&](const auto* data) {
    for (int64_t row = 0; row < rows.count; ++row) {
      const auto* filter = data + (rows.first + row) * weights.stride[0];
      for_each_tap(columns, geometry.x_channels, geometry.taps, [&](const Site& tap, Range piece) {
        T* cells = block + row * columns.count + (piece.first - columns.first);
        read_run(weights, filter + tap.offset_in(weights), weights.stride[kChannel], cells, 1, piece.count);
        if constexpr (kIsInteger<T>) {
          const int64_t y_channel = rows.first + row,
                        x_channel = y_channel / geometry.y_channels * geometry.x_channels + tap.at[kChannel];
          for (int64_t i = 0; i < piece.count; ++i)
            cells[i] -= weights_zero_point(problem.quant, problem.transposed ? x_channel + i : y_channel);
        }
      });
    }
  });
}

template <class T>
void pack_matrix(const cp_gemm_conf& conf, const cp_problem& problem, const Tensor& weights, T* packed) {
  const cp_geometry& geometry = problem.geometry;
  const Range rows{0, geometry.groups * geometry.y_channels}, columns{0, volume(geometry.taps) * geometry.x_channels};
  parallel_for(conf.threads, conf.threads, [&](int64_t part, int) {
    const Range own = rows.part(part, conf.threads);
    copy_block(problem, weights, own, columns, packed + own.first * columns.count);
  });
}

// Hands out blocks of the matrix. It packs the whole of it first, unless the plan has no room for that.
template <class T>
class WeightsMatrix {
 public:
  WeightsMatrix(const cp_gemm_conf& conf, const Call& call)
      : problem_(call.problem), weights_(call.tensor(CP_WEIGHTS)) {
    const int64_t* taps = geometry_.taps;
    const int64_t shape[] = {geometry_.groups * geometry_.y_channels, geometry_.x_channels, taps[0], taps[1], taps[2]};
    const Tensor as_packed = channels_last(nullptr, kDtype<T>, geometry_.x_channels, taps);
    if (call.packed ||
        (weights_.dtype == kDtype<T> && !weights_.conjugated && same_strides(weights_, as_packed, shape))) {
      whole_ = static_cast<T*>(call.packed ? call.data[CP_WEIGHTS] : weights_.data);
    } else if ((whole_ = call.region<T>(conf.weights))) {
      pack_matrix(conf, problem_, weights_, whole_);
    }
  }

  Matrix<T> block(Range rows, Range columns, T* buffer) const {
    const int64_t width = volume(geometry_.taps) * geometry_.x_channels;
    if (whole_) return {whole_ + rows.first * width + columns.first, rows.count, columns.count, width, 1};
    copy_block(problem_, weights_, rows, columns, buffer);
    return Matrix<T>::dense(buffer, rows.count, columns.count, true);
  }

 private:
  const cp_problem& problem_;
  const cp_geometry& geometry_ = problem_.geometry;
  const Tensor weights_;
  T* whole_;
};

}  // namespace convprim::CP_ISA
