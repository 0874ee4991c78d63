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

template <class T>
void Epilogue::finish_in_tiles(Tile<T> all) const {
  Matrix<T>& sums = all.values;
  if (!sums.rows) return;
  const bool has_runs = sums.column_stride == 1;
  if (has_runs && sums.row_stride == sums.columns && all.row_step == 1 &&
      runs_on(all.row_axis, all.lane_axis, sums.columns))
    sums.columns *= sums.rows, sums.rows = 1;
  constexpr int64_t kTransposedRows = 2 * kTransposedSide;
  const int64_t most_lanes = has_runs ? kTileValues : kTileValues / kTransposedRows;
  const int64_t width = round_up(ceil_div(sums.columns, ceil_div(sums.columns, most_lanes)), kLanes<float>);
  const int64_t height = has_runs ? kTileValues / width : most_lanes / width * kTransposedRows;
  alignas(kLineBytes) Unset<T, kTileValues> buffer;
  for_each_block({0, sums.rows}, height, [&](Range rows) {
    for_each_block({0, sums.columns}, width, [&](Range lanes) {
      Tile<T> tile = all;
      tile.values = sums.take_rows(rows.first, rows.count).take_columns(lanes.first, lanes.count);
      tile.corner.at[all.row_axis] += rows.first * all.row_step, tile.corner.at[all.lane_axis] += lanes.first;
      if (has_runs && (kIsComplex<T> || lanes.count % kLanes<T> == 0)) return finish(tile);
      const Tile<T> copy = tile.in(buffer.at);
      if constexpr (kIsComplex<T>) {
        copy_matrix(tile.values, copy.values);
      } else {
        read_whole_vectors(tile.values, buffer.at, copy.values.row_stride);
      }
      finish(copy);
    });
  });
}

template <class T>
void Epilogue::finish_row(const Matrix<T>& sums, const Site& corner, Axis column_axis, int64_t column_step) const {
  const Tile<T> by_channels{sums, corner, kWidth, kChannel};
  const Tile<T> by_pixels{sums.transposed(), corner, column_axis, kWidth, column_step};
  const bool has_adjacent_channels = column_axis == kChannel && sums.columns > 1 && sums.column_stride == 1;
  const Tile<T>& all =
      has_adjacent_channels && (out_.stride[kWidth] != 1 || sums.rows < kLanes<float>) ? by_channels : by_pixels;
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
INSTANTIATE(uint8_t)

}  // namespace convprim::CP_ISA
