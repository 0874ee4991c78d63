#include "convprim_cpu/epilogue/epilogue.h"

namespace convprim::CP_ISA {
namespace {

template <class T, class Out>
void scatter_tile(const Tile<T>& tile, Out* data, const Tensor& out, const Scatter& scatter) {
  const int64_t run = tile.lane_axis == kChannel ? tile.values.columns : 1;
  for (int64_t row = 0; row < tile.values.rows; ++row) {
    for (int64_t lane = 0; lane < tile.values.columns; lane += run) {
      Site site = tile.corner;
      int64_t* at = site.at;
      at[tile.row_axis] += row * tile.row_step;
      at[kSample] = scatter.row_of(at[kSample], at[kDepth], at[kHeight], at[kWidth] + lane);
      if (at[kSample] < 0) continue;
      copy_run(tile.values.at(row, lane), 1, data + site.offset_in(out), out.stride[tile.lane_axis], run);
    }
  }
}

}  // namespace

Epilogue::Epilogue(const Call& call, const Tensor& out)
    : problem_(call.problem),
      out_(out),
      integer_bias_(problem_.quant.has_integer_bias ? call.tensor(CP_BIAS) : Tensor{}),
      weights_scales_(plain_tensor(const_cast<void*>(problem_.quant.weights_scales), CP_FLOAT32,
                                   {0, problem_.quant.weights_scales != nullptr})),
      scatter_(call.scatter()) {
  weights_scales_.value = problem_.quant.weights_scale;
  for (int i = 0; i < problem_.step_count; ++i)
    operands_[i] = problem_.epilogue[i].slot >= 0 ? call.tensor(problem_.epilogue[i].slot) : Tensor{};
}

bool Epilogue::reads_out(int step) const {
  while (step < problem_.step_count && operands_[step].data != out_.data) ++step;
  return step < problem_.step_count;
}

bool Epilogue::runs_on(Axis outer, Axis inner, int64_t count) const {
  const auto in = [=](const Tensor& tensor) { return tensor.stride[outer] == count * tensor.stride[inner]; };
  bool does = !scatters() && in(out_) && in(integer_bias_) && in(weights_scales_);
  for (int i = first_step_; i < problem_.step_count; ++i) does &= in(operands_[i]);
  return does;
}

template <class T>
void Epilogue::write(const Tile<T>& tile) const {
  const auto write_to = [&](auto* data) {
    if (scatters()) return scatter_tile(tile, data, out_, scatter_);
    const auto own = tile.in(out_, data);
    if (static_cast<void*>(own.data) != tile.values.data) copy_matrix(tile.values, own);
  };
  if constexpr (sizeof(T) == 1) {
    write_to(reinterpret_cast<T*>(out_.data));
  } else {
    with_typed_data<T>(out_, write_to);
  }
}

template <class T>
void Epilogue::finish(const Tile<T>& tile) const {
  if constexpr (kIsInteger<T>) {
    if (out_.dtype != CP_INT32) {
      alignas(kLineBytes) float buffer[kTileValues];
      const Tile<float> real = tile.in(buffer);
      dequantise(tile, integer_bias_, problem_.quant.src_scale, weights_scales_, real.values);
      return finish(real);
    }
    if (integer_bias_.data) add_matrix(tile.in(integer_bias_, reinterpret_cast<T*>(integer_bias_.data)), tile.values);
  } else if constexpr (kIsComplex<T>) {
    // Complex numbers have no other step.
    if (problem_.step_count) add_matrix(tile.in(operands_[0], reinterpret_cast<T*>(operands_[0].data)), tile.values);
  } else {
    for (int i = first_step_; i < problem_.step_count; ++i) apply_post_op(tile, problem_.epilogue[i], operands_[i]);
  }
  if constexpr (kDtype<T> == CP_FLOAT32) {
    if (size_of(out_.dtype) == 1) {
      alignas(kLineBytes) uint8_t buffer[kTileValues];
      const Tile<uint8_t> levels = tile.in(buffer);
      quantise(tile.values, problem_.quant, out_.dtype, levels.values);
      return write(levels);
    }
  }
  write(tile);
}

// `tile` starts as the whole rectangle.
template <class T>
void Epilogue::finish_in_tiles(Tile<T>& tile) const {
  const bool has_runs = tile.values.column_stride == 1;
  const auto finish_one = [&] {
    if (has_runs && (kIsComplex<T> || has_whole_vectors_ || tile.values.columns % kLanes<T> == 0)) return finish(tile);
    alignas(kLineBytes) Unset<T, kTileValues> buffer;
    const Tile<T> copy = tile.in(buffer.at);
    if constexpr (kIsComplex<T>) {
      copy_matrix(tile.values, copy.values);
    } else {
      read_whole_vectors(tile.values, buffer.at, copy.values.row_stride);
    }
    finish(copy);
  };
  Matrix<T>& values = tile.values;
  if (!values.rows) return;
  if (has_runs && values.rows > 1 && values.row_stride == values.columns && tile.row_step == 1 &&
      runs_on(tile.row_axis, tile.lane_axis, values.columns))
    values.columns *= values.rows, values.rows = 1;
  if (values.rows * round_up(values.columns, kLanes<float>) <= kTileValues) return finish_one();

  constexpr int64_t kTransposedRows = 2 * kTransposedSide;
  const Matrix<T> sums = values;
  const int64_t most_lanes = has_runs ? kTileValues : kTileValues / kTransposedRows;
  const int64_t width = round_up(ceil_div(sums.columns, ceil_div(sums.columns, most_lanes)), kLanes<float>);
  const int64_t height = has_runs ? kTileValues / width : most_lanes / width * kTransposedRows;
  const int64_t first_row = tile.corner.at[tile.row_axis], first_lane = tile.corner.at[tile.lane_axis];
  for_each_block({0, sums.rows}, height, [&](Range rows) {
    for_each_block({0, sums.columns}, width, [&](Range lanes) {
      values.data = sums.at(rows.first, lanes.first), values.rows = rows.count, values.columns = lanes.count;
      tile.corner.at[tile.row_axis] = first_row + rows.first * tile.row_step;
      tile.corner.at[tile.lane_axis] = first_lane + lanes.first;
      finish_one();
    });
  });
}

template <class T>
void Epilogue::finish_row(const Matrix<T>& sums, const Site& corner, Axis column_axis, int64_t column_step) const {
  const bool has_adjacent_channels = column_axis == kChannel && sums.columns > 1 && sums.column_stride == 1;
  Tile<T> all = has_adjacent_channels && (out_.stride[kWidth] != 1 || sums.rows < kLanes<float>)
                    ? Tile<T>{sums, corner, kWidth, kChannel}
                    : Tile<T>{sums.transposed(), corner, column_axis, kWidth, column_step};
  if constexpr (sizeof(T) > 1) {
    const bool is_quantised = kIsInteger<T> ? out_.dtype != CP_INT32 : size_of(out_.dtype) == 1;
    if (is_quantised || !only_stores()) return finish_in_tiles(all);
  }
  write(all);
}

template <class T>
void Epilogue::finish(const Matrix<T>& sums, Range pixels, Range channels, const int64_t* size) const {
  // As few and as long rows as the arrays allow.
  int64_t joined[] = {size[0], size[1], size[2]}, axis = 1;
  for (; axis >= 0 && (size[axis] == 1 || runs_on(Axis(kDepth + axis), kWidth, joined[2])); --axis)
    joined[2] *= size[axis], joined[axis] = 1;
  if (axis < 0 && runs_on(kSample, kWidth, joined[2])) joined[2] = pixels.end();
  for_each_row(pixels, joined, [&](Site corner, Range row) {
    corner.at[kChannel] = channels.first;
    finish_row(sums.take_rows(row.first - pixels.first, row.count), corner);
  });
}

#define INSTANTIATE(T)                                                                  \
  template void Epilogue::finish(const Matrix<T>&, Range, Range, const int64_t*) const; \
  template void Epilogue::finish_row(const Matrix<T>&, const Site&, Axis, int64_t) const;
CP_FOR_WIDE_TYPES(INSTANTIATE)
template void Epilogue::finish_row(const Matrix<uint8_t>&, const Site&, Axis, int64_t) const;

}  // namespace convprim::CP_ISA
