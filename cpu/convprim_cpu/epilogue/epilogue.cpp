#include "convprim_cpu/epilogue/epilogue.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void add_by_value(Tile<T>& tile, const Tensor& operand) {
  const int64_t step = operand.stride[tile.lane_axis];
  for (int row = 0; row < tile.rows; ++row) {
    const T* others = reinterpret_cast<const T*>(operand.data) + tile.sites[row].offset_in(operand);
    for (int lane = 0; lane < tile.lanes; ++lane) tile.values[row][lane] += others[lane * step];
  }
}

template <class T, class Values, class Out>
void store_tile(const Tile<T>& tile, const Values& values, Out* data, const Tensor& out, const Scatter& scatter) {
  const int run = scatter.indices && tile.lane_axis != kChannel ? 1 : tile.lanes;
  for (int row = 0; row < tile.rows; ++row) {
    for (int lane = 0; lane < tile.lanes; lane += run) {
      Site site = tile.sites[row];
      int64_t* at = site.at;
      if (scatter.indices) at[kSample] = scatter.row_of(at[kSample], at[kDepth], at[kHeight], at[kWidth] + lane);
      if (at[kSample] < 0) continue;
      copy_run(values[row] + lane, 1, data + site.offset_in(out), out.stride[tile.lane_axis], run);
    }
  }
}

// A vector of a table by channel, for each vector of a row of the tile. Along the channels, all rows have the same.
template <class T, class Value>
class ByChannel {
 public:
  CP_INLINE ByChannel(const Tile<T>& tile, const Value* table, int64_t step)
      : tile_(tile), table_(table), step_(step), is_along_(tile.lane_axis == kChannel && step) {
    if (!is_along_) return;
    store(lanes_ + (tile.lanes - 1) / kLanes<Value> * kLanes<Value>, Vector<Value>{});
    copy_run(table + tile.sites[0].at[kChannel] * step, step, lanes_, 1, tile.lanes);
  }
  CP_INLINE Vector<Value> at(int row, int lane) const {
    return is_along_ ? load(lanes_ + lane) : broadcast(table_[tile_.sites[row].at[kChannel] * step_]);
  }

 private:
  const Tile<T>& tile_;
  const Value* const table_;
  const int64_t step_;
  const bool is_along_;
  alignas(64) Value lanes_[Tile<T>::kMaxLanes];
};

void dequantise(const Tile<Integer>& sums, const Tensor* bias, const cp_quant& quant, Tile<float>& tile) {
  const int rows = tile.rows = sums.rows, lanes = tile.lanes = sums.lanes;
  tile.lane_axis = sums.lane_axis;
  const auto* table = static_cast<const float*>(quant.weights_scales);
  const Integer none = 0;
  const ByChannel scales(sums, table ? table : &quant.weights_scale, table != nullptr);
  const ByChannel offsets(sums, bias ? reinterpret_cast<const Integer*>(bias->data) : &none,
                          bias ? bias->stride[kChannel] : 0);
  const float src_scale = quant.src_scale;
  for (int row = 0; row < rows; ++row) {
    tile.sites[row] = sums.sites[row];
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
void Epilogue::finish_row(const Matrix<T>& sums, const Site& corner) const {
  if (only_stores() && (kIsInteger<T> ? out_.dtype == CP_INT32 : size_of(out_.dtype) > 1)) {
    return with_typed_data<T>(out_, [&](auto* data) {
      copy_matrix(sums, Matrix{data + corner.offset_in(out_), sums.rows, sums.columns, out_.stride[kWidth],
                               out_.stride[kChannel]});
    });
  }
  const bool along_channels =
      sums.columns > 1 && sums.column_stride == 1 && (out_.stride[kWidth] != 1 || sums.rows < kLanes<float>);
  const Axis row_axis = along_channels ? kWidth : kChannel;
  const Matrix<T> source = along_channels ? sums : sums.transposed();
  Tile<T> tile;
  tile.lane_axis = along_channels ? kChannel : kWidth;
  for_each_block({0, source.rows}, tile.kMaxRows, [&](Range rows) {
    for_each_block({0, source.columns}, tile.kMaxLanes, [&](Range lanes) {
      tile.rows = int(rows.count);
      tile.lanes = int(lanes.count);
      for (int r = 0; r < tile.rows; ++r) {
        __builtin_memset(static_cast<void*>(tile.values[r] + (lanes.count - 1) / kLanes<float> * kLanes<float>), 0,
                         kLanes<float> * sizeof(T));
        tile.sites[r] = corner;
        tile.sites[r].at[row_axis] += rows.first + r;
        tile.sites[r].at[tile.lane_axis] += lanes.first;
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
  template void Epilogue::finish_row(const Matrix<T>&, const Site&) const;
CP_FOR_WIDE_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
