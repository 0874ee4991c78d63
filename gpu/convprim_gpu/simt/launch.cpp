// Launches cuda:simt.
#include <numeric>
#include <utility>

#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/runtime/weights.h"

namespace convprim {
namespace {

constexpr int kVector = 4;

// For coprime arguments, by Euclid's algorithm.
int64_t inverse_modulo(int64_t value, int64_t modulus) {
  int64_t remainder = modulus, next_remainder = value % modulus, factor = 0, next_factor = 1;
  while (next_remainder) {
    const int64_t quotient = remainder / next_remainder;
    remainder = std::exchange(next_remainder, remainder - quotient * next_remainder);
    factor = std::exchange(next_factor, factor - quotient * next_factor);
  }
  return (factor % modulus + modulus) % modulus;
}

SimtAxis make_axis(const cp_geometry& g, int i, bool backward_data) {
  SimtAxis axis{};
  if (!backward_data) {
    axis.a_size = g.x_size[i];
    axis.pixel_step = g.stride[i];
    axis.tap_step = g.dilation[i];
    axis.pixels = divisor(g.y_size[i]);
    axis.taps[0] = divisor(g.taps[i]);
    axis.phases = divisor(1);
    return axis;
  }
  const int64_t common = std::gcd(g.stride[i], g.dilation[i]), period = g.stride[i] / common;
  axis.a_size = g.y_size[i];
  axis.pixel_step = 1;
  axis.tap_step = -g.dilation[i] / common;
  axis.pixels = divisor(ceil_div(g.x_size[i], g.stride[i]));
  axis.taps[0] = divisor(ceil_div(g.taps[i], period));
  axis.taps[1] = divisor(axis.taps[0].divisor - 1);
  axis.phases = divisor(lesser(g.stride[i], g.x_size[i]));
  axis.common = divisor(common);
  axis.period = divisor(period);
  axis.inverse = inverse_modulo(g.dilation[i] / common, period);
  return axis;
}

Tensor with_channel_axes_swapped(Tensor weights) {
  std::swap(weights.stride[0], weights.stride[1]);
  return weights;
}

}  // namespace

void run_simt(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_simt_conf& conf = plan.simt;
  const bool backward_data = plan.problem.pass == CP_BACKWARD_DATA;
  const bool backward_weights = plan.problem.pass == CP_BACKWARD_WEIGHTS;

  SimtParams p{};
  int64_t phases = 1;
  p.pixel_count = g.batch;
  for (int i = 0; i < 3; ++i) {
    p.axes[i] = make_axis(g, i, backward_data);
    phases *= p.axes[i].phases.divisor;
    p.pixel_count *= p.axes[i].pixels.divisor;
  }
  const int64_t rows = backward_weights ? volume(g.taps) * g.x_channels : p.pixel_count;
  const int64_t columns = output_side(plan.problem).channels;
  if (rows == 0) return;

  const Tensor weights = backward_weights ? call.tensor(CP_WEIGHTS) : weights_for(plan, call, stream);
  const Tensor by_filter = with_channel_axes_swapped(weights);
  p.plain = plain_params(g, call.x(), call.y(), weights);
  p.a = on_device(backward_data ? call.y() : call.x(), kVector);
  p.b = on_device(backward_weights ? call.y() : backward_data ? weights : by_filter, kVector);
  p.out = on_device(backward_weights ? by_filter : backward_data ? call.x() : call.y());
  p.b_group_stride = g.y_channels * p.b.stride[backward_data ? 0 : 1];
  p.out_runs_along_rows = columns == 1 || std::abs(p.out.stride[kChannel]) != 1;
  p.a_channels = divisor(input_side(plan.problem).channels);
  p.rows = divisor(rows);
  p.columns = divisor(columns);
  p.row_tiles = divisor(ceil_div(rows, conf.tile_rows));
  p.column_tiles = divisor(ceil_div(columns, conf.tile_columns));
  p.phases = divisor(phases);
  p.groups = divisor(g.groups);
  p.splits = int(conf.splits);
  p.depth_per_split = conf.depth_per_split;
  p.partials = call.region<void>(conf.partials);
  if (const Scatter scatter = call.scatter(); scatter.indices) {
    p.scatter = {on_device(call.tensor(plan.problem.slot_count - 1)), scatter.rows, scatter.index_bytes,
                 scatter.is_signed};
  }

  Epilogue epilogue(call, columns, 1);
  if (backward_weights && plan.problem.accumulate) epilogue.steps[0].operand = p.out;
  const int64_t matrices = g.groups * phases, tiles = p.row_tiles.divisor * p.column_tiles.divisor;
  launch(conf.gemm, matrices * tiles * conf.splits, kSimtThreads, 0, stream, p, epilogue);
  if (conf.splits > 1)
    launch(conf.reduce, ceil_div(matrices * rows * columns, kSimtThreads), kSimtThreads, 0, stream, p, epilogue);
}

}  // namespace convprim
