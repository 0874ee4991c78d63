#include "convprim_cpu/epilogue/epilogue.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void add_by_value(Tile<T>& tile, const Tensor& operand) {
  add_matrix(tile.in(operand, reinterpret_cast<const T*>(operand.data)), tile.matrix());
}

template <class T, class Value, class Out>
void store_tile(const Tile<T>& tile, Value (*values)[Tile<T>::kMaxLanes], Out* data, const Tensor& out,
                const Scatter& scatter) {
  if (!scatter.indices)
    return copy_matrix(Matrix{values[0], tile.rows, tile.lanes, tile.kMaxLanes, 1}, tile.in(out, data));
  const int run = tile.lane_axis == kChannel ? tile.lanes : 1;
  for (int row = 0; row < tile.rows; ++row) {
    for (int lane = 0; lane < tile.lanes; lane += run) {
      Site site = tile.corner;
      int64_t* at = site.at;
      at[tile.row_axis] += row;
      at[kSample] = scatter.row_of(at[kSample], at[kDepth], at[kHeight], at[kWidth] + lane);
      if (at[kSample] < 0) continue;
      copy_run(values[row] + lane, 1, data + site.offset_in(out), out.stride[tile.lane_axis], run);
    }
  }
}

// A table by channel, as vectors for a tile.
template <class Value>
class ByChannel {
 public:
  CP_INLINE ByChannel(const Tile<Integer>& tile, const Value* table, int64_t step)
      : first_(table + tile.corner.at[kChannel] * step),
        row_step_(tile.row_axis == kChannel ? step : 0),
        is_along_(tile.lane_axis == kChannel && step) {
    if (!is_along_) return;
    store(lanes_ + (tile.lanes - 1) / kLanes<Value> * kLanes<Value>, Vector<Value>{});
    copy_run(first_, step, lanes_, 1, tile.lanes);
  }
  CP_INLINE Vector<Value> at(int row, int lane) const {
    return is_along_ ? load(lanes_ + lane) : broadcast(first_[row * row_step_]);
  }

 private:
  const Value* const first_;
  const int64_t row_step_;
  const bool is_along_;
  alignas(64) Value lanes_[Tile<Integer>::kMaxLanes];
};

void dequantise(const Tile<Integer>& sums, const Tensor* bias, const cp_quant& quant, Tile<float>& tile) {
  const int rows = tile.rows = sums.rows, lanes = tile.lanes = sums.lanes;
  tile.corner = sums.corner, tile.row_axis = sums.row_axis, tile.lane_axis = sums.lane_axis;
  const auto* table = static_cast<const float*>(quant.weights_scales);
  const Integer none = 0;
  const ByChannel scales(sums, table ? table : &quant.weights_scale, table != nullptr);
  const ByChannel offsets(sums, bias ? reinterpret_cast<const Integer*>(bias->data) : &none,
                          bias ? bias->stride[kChannel] : 0);
  const float src_scale = quant.src_scale;
  for (int row = 0; row < rows; ++row) {
    for (int lane = 0; lane < lanes; lane += kLanes<float>) {
      const auto whole = Vector<int32_t>(load(sums.values[row] + lane) + offsets.at(row, lane));
      store(tile.values[row] + lane, __builtin_convertvector(whole, Vector<float>) * src_scale * scales.at(row, lane));
    }
  }
}

}  // namespace

Epilogue::Epilogue(const Call& call, const Tensor& out) : problem_(call.problem), out_(out), scatter_(call.scatter()) {
  if (problem_.quant.has_integer_bias) integer_bias_ = call.tensor(CP_BIAS);
  for (int i = 0; i < problem_.step_count; ++i) {
    if (problem_.epilogue[i].slot >= 0) operands_[i] = call.tensor(problem_.epilogue[i].slot);
  }
}

template <class T>
void Epilogue::finish(Tile<T>& tile) const {
  if constexpr (kIsInteger<T>) {
    const Tensor* bias = problem_.quant.has_integer_bias ? &integer_bias_ : nullptr;
    if (out_.dtype != CP_INT32) {
      Tile<float> real;
      dequantise(tile, bias, problem_.quant, real);
      return finish(real);
    }
    if (bias) add_by_value(tile, *bias);
  } else if constexpr (kIsComplex<T>) {
    if (problem_.step_count) add_by_value(tile, operands_[0]);  // complex numbers have no other step
  } else {
    for (int i = 0; i < problem_.step_count; ++i) apply_post_op(tile, problem_.epilogue[i], operands_[i]);
  }
  if constexpr (kDtype<T> == CP_FLOAT32) {
    if (size_of(out_.dtype) == 1) {
      uint8_t levels[tile.kMaxRows][tile.kMaxLanes];
      quantise(tile, problem_.quant, out_.dtype, levels);
      return store_tile(tile, levels, reinterpret_cast<uint8_t*>(out_.data), out_, scatter_);
    }
  }
  with_typed_data<T>(out_, [&](auto* data) { store_tile(tile, tile.values, data, out_, scatter_); });
}

template <class T>
void Epilogue::finish_row(const Matrix<T>& sums, const Site& corner, Axis column_axis) const {
  if (only_stores() && (kIsInteger<T> ? out_.dtype == CP_INT32 : size_of(out_.dtype) > 1)) {
    return with_typed_data<T>(out_, [&](auto* data) {
      copy_matrix(sums, Matrix{data + corner.offset_in(out_), sums.rows, sums.columns, out_.stride[kWidth],
                               out_.stride[column_axis]});
    });
  }
  const bool along_channels = column_axis == kChannel && sums.columns > 1 && sums.column_stride == 1 &&
                              (out_.stride[kWidth] != 1 || sums.rows < kLanes<float>);
  const Matrix<T> source = along_channels ? sums : sums.transposed();
  Tile<T> tile;
  tile.corner = corner;
  tile.row_axis = along_channels ? kWidth : column_axis, tile.lane_axis = along_channels ? kChannel : kWidth;
  for_each_block({0, source.rows}, tile.kMaxRows, [&](Range rows) {
    for_each_block({0, source.columns}, tile.kMaxLanes, [&](Range lanes) {
      tile.rows = int(rows.count);
      tile.lanes = int(lanes.count);
      tile.corner.at[tile.row_axis] = corner.at[tile.row_axis] + rows.first;
      tile.corner.at[tile.lane_axis] = corner.at[tile.lane_axis] + lanes.first;
      for (int r = 0; lanes.count % kLanes<float> && r < tile.rows; ++r) {
        __builtin_memset(static_cast<void*>(tile.values[r] + (lanes.count - 1) / kLanes<float> * kLanes<float>), 0,
                         kLanes<float> * sizeof(T));
      }
      copy_matrix(source.take_rows(rows.first, rows.count).take_columns(lanes.first, lanes.count), tile.matrix());
      finish(tile);
    });
  });
}

template <class T>
void Epilogue::finish(const Matrix<T>& sums, Range pixels, Range channels, const int64_t* size) const {
  for_each_row(pixels, size, [&](Site corner, Range row) {
    corner.at[kChannel] = channels.first;
    finish_row(sums.take_rows(row.first - pixels.first, row.count), corner);
  });
}

#define INSTANTIATE(T)                                                                  \
  template void Epilogue::finish(const Matrix<T>&, Range, Range, const int64_t*) const; \
  template void Epilogue::finish_row(const Matrix<T>&, const Site&, Axis) const;
CP_FOR_WIDE_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
