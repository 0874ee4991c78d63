#include "cpu/src/kernels/epilogue.h"

#include "cpu/src/kernels/convert.h"

namespace convprim::CP_ISA {
namespace {

template <class T, class Function>
CP_INLINE void apply_unary(Tile<T>& tile, const Function& function) {
  for (int row = 0; row < tile.rows; ++row) {
    T* values = tile.values[row];
    for (int lane = 0; lane < tile.lanes; lane += kLanes<T>) store(values + lane, function(load(values + lane)));
  }
}

// The operand's values for one row of the tile, where they lie or else in `buffer`.
template <class T>
CP_INLINE const T* operand_row(const Tensor& operand, const Tile<T>& tile, int row, T* buffer) {
  const int64_t offset = tile.sites[row].offset_in(operand), step = operand.stride[tile.lane_axis];
  if (operand.dtype == kDtype<T> && step == 1 && tile.lanes % kLanes<T> == 0) {
    return reinterpret_cast<const T*>(operand.data) + offset;
  }
  if (step == 0) {
    T value = T(operand.value);
    if (operand.data) with_typed_data(operand, [&](const auto* data) { value = T(data[offset]); });
    for (int lane = 0; lane < tile.lanes; lane += kLanes<T>) store(buffer + lane, broadcast(value));
  } else {
    store(buffer + (tile.lanes - 1) / kLanes<T> * kLanes<T>, Vector<T>{});
    with_typed_data(operand, [&](const auto* data) { copy_run(data + offset, step, buffer, 1, tile.lanes); });
  }
  return buffer;
}

template <class T, class Function>
CP_INLINE void apply_binary(Tile<T>& tile, const cp_step& step, const Tensor& operand, const Function& function) {
  const T scale = T(step.alpha), zero_point = T(step.beta);
  alignas(64) T buffer[Tile<T>::kMaxLanes];
  for (int row = 0; row < tile.rows; ++row) {
    T* values = tile.values[row];
    const T* others = operand_row(operand, tile, row, buffer);
    for (int lane = 0; lane < tile.lanes; lane += kLanes<T>) {
      store(values + lane, function(load(values + lane), scale * (load(others + lane) - zero_point)));
    }
  }
}

// Each comparison is false for NaN, which therefore passes through.
template <class T>
CP_INLINE void apply(Tile<T>& tile, const cp_step& step, const Tensor& operand) {
  using V = Vector<T>;
  const V alpha = broadcast(T(step.alpha)), beta = broadcast(T(step.beta)), zero{};
  switch (step.kind) {
    case CP_RELU:
      return apply_unary(tile, [&](V v) { return v < zero ? zero : v; });
    case CP_CLIP:
      return apply_unary(tile, [&](V v) { return v < alpha ? alpha : v > beta ? beta : v; });
    case CP_LINEAR:
      return apply_unary(tile, [&](V v) { return alpha * v + beta; });
    case CP_ADD:
      return apply_binary(tile, step, operand, [](V v, V other) { return v + other; });
  }
}

}  // namespace

Epilogue::Epilogue(const Call& call, const Tensor& out) : problem_(call.problem), out_(out) {
  for (int i = 0; i < problem_.step_count; ++i) {
    if (problem_.epilogue[i].slot >= 0) operands_[i] = call.tensor(problem_.epilogue[i].slot);
  }
}

template <class T>
void Epilogue::finish(Tile<T>& tile) const {
  for (int i = 0; i < problem_.step_count; ++i) apply(tile, problem_.epilogue[i], operands_[i]);
  with_typed_data(out_, [&](auto* data) {
    for (int row = 0; row < tile.rows; ++row) {
      copy_run(tile.values[row], 1, data + tile.sites[row].offset_in(out_), out_.stride[tile.lane_axis], tile.lanes);
    }
  });
}

template <class T>
void Epilogue::finish(const Matrix<T>& sums, Range pixels, Range channels, const int64_t* size) const {
  const bool along_channels = sums.column_stride == 1 && sums.columns > 1;
  const Axis row_axis = along_channels ? kWidth : kChannel;
  Tile<T> tile{};
  tile.lane_axis = along_channels ? kChannel : kWidth;
  for_each_row(pixels, size, [&](Site corner, Range row) {
    corner.at[kChannel] = channels.first;
    const Matrix<T> strip = sums.take_rows(row.first - pixels.first, row.count);
    const Matrix<T> source = along_channels ? strip : strip.transposed();
    for_each_block({0, source.rows}, tile.kMaxRows, [&](Range rows) {
      for_each_block({0, source.columns}, tile.kMaxLanes, [&](Range lanes) {
        tile.rows = int(rows.count);
        tile.lanes = int(lanes.count);
        for (int r = 0; r < tile.rows; ++r) {
          copy_run(source.at(rows.first + r, lanes.first), source.column_stride, tile.values[r], 1, lanes.count);
          tile.sites[r] = corner;
          tile.sites[r].at[row_axis] += rows.first + r;
          tile.sites[r].at[tile.lane_axis] += lanes.first;
        }
        finish(tile);
      });
    });
  });
}

template void Epilogue::finish(Tile<float>&) const;
template void Epilogue::finish(Tile<double>&) const;
template void Epilogue::finish(const Matrix<float>&, Range, Range, const int64_t*) const;
template void Epilogue::finish(const Matrix<double>&, Range, Range, const int64_t*) const;

}  // namespace convprim::CP_ISA
