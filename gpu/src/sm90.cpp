// Launches cuda:sm90.
#include "gpu/src/launch.h"
#include "gpu/src/reorder.h"
#include "gpu/src/tensor_map.h"

namespace convprim {
namespace {

constexpr int kSlabRows = 64, kReduceThreads = 256;

// x or y.
struct Image {
  const cp_cuda_plan& plan;
  Tensor tensor;
  int64_t group_channels;
  const int64_t* size;
  cp_region spare;

  int64_t channels() const { return plan.problem.geometry.groups * group_channels; }
  MapAxes axes(const Tensor& where) const {
    return {where, channels(), size, plan.sm90.spatial_axes, plan.problem.geometry.batch};
  }
  Tensor in_scratch(const Call& call) const {
    return channels_last(call.region<void>(spare), tensor.dtype, round_up(channels(), kMapAlignment), size);
  }
  void copy(const Tensor& source, const Tensor& target, cp_stream stream) const {
    copy_tensor(plan, {plan.problem.geometry.batch, channels(), size[0], size[1], size[2]}, source, target, stream);
  }
  // Copies it to channels last in scratch unless TMA can read it where it is.
  MapAxes for_reading(const Call& call, cp_stream stream) const {
    if (const MapAxes own = axes(tensor); own.suits_tma) return own;
    copy(tensor, in_scratch(call), stream);
    return axes(in_scratch(call));
  }
};

Sm90Params make_params(const cp_cuda_plan& plan, int64_t a_channels, int64_t columns) {
  const cp_geometry& g = plan.problem.geometry;
  Sm90Params p{};
  int64_t pixels = g.batch, phases = 1;
  for (int i = 0; i < 3; ++i) {
    const cp_sm90_axis& given = plan.sm90.axes[i];
    Sm90Axis& axis = p.axes[i];
    axis = {divisor(given.pixels), divisor(given.phases), divisor(g.taps[i]), given.pixel_step, given.first_corner,
            given.tap_step,        given.offset_step,     int(g.stride[i]),   int(g.x_size[i]), {}};
    for (int phase = 0; phase < given.phases; ++phase) {
      axis.taps[phase] = {given.taps[phase][0], given.taps[phase][1], given.taps[phase][2]};
    }
    pixels *= given.pixels;
    phases *= given.phases;
  }
  p.column_tiles = divisor(ceil_div(columns, plan.sm90.tile_columns));
  p.groups = divisor(g.groups);
  p.phases = divisor(phases);
  p.channel_chunks = divisor(ceil_div(a_channels, kSlabRows));
  p.pixels = int(pixels);
  p.a_channels = int(a_channels);
  p.columns = int(columns);
  p.tiles = plan.sm90.tiles;
  return p;
}

void run_image_pass(const cp_cuda_plan& plan, const Call& call, const Image& in, const Image& out, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm90_conf& conf = plan.sm90;
  Sm90Params p = make_params(plan, in.group_channels, out.group_channels);
  if (p.pixels == 0) return;
  TensorMap in_map = im2col_map(in.for_reading(call, stream), p.axes, conf.tile_rows), out_map{};
  const Tensor weights = weights_for(plan, call, stream);
  const u64 tap_bytes = weights.stride[kWidth] * kMapElementBytes;
  TensorMap weights_map = tiled_map(weights.data, {u64(in.group_channels), u64(volume(g.taps)), u64(out.channels())},
                                    {tap_bytes, tap_bytes * volume(g.taps)}, conf.tile_columns);

  const MapAxes own = out.axes(out.tensor);
  const bool staged = conf.store != CP_BY_ELEMENT && !(own.suits_tma && own.pixels_evenly_spaced);
  const Tensor target = staged ? out.in_scratch(call) : out.tensor;
  if (conf.store == CP_BY_TMA) {
    // The groups have an axis of their own, so that TMA cuts a tile off at its group's last channel.
    out_map = tiled_map(target.data, {u64(out.group_channels), u64(g.groups), u64(p.pixels)},
                        {u64(out.group_channels * kMapElementBytes), out.axes(target).pixel_bytes}, kSlabRows);
  }
  p.out = on_device(target);
  Epilogue epilogue(call, out.group_channels);
  launch(conf.gemm, conf.blocks, conf.threads, conf.shared_bytes, stream, in_map, weights_map, out_map, p, epilogue);
  if (staged) out.copy(target, out.tensor, stream);
}

void run_weights_pass(const cp_cuda_plan& plan, const Call& call, const Image& x, const Image& y, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm90_conf& conf = plan.sm90;
  Sm90Params p = make_params(plan, g.x_channels, g.y_channels);
  p.out = on_device(call.tensor(CP_WEIGHTS));
  p.tap_count = int(volume(g.taps));
  p.row_tiles = divisor(ceil_div(p.tap_count * p.channel_chunks.divisor, conf.tile_rows / kSlabRows));
  p.filter_channels = divisor(g.x_channels);
  p.splits = conf.splits;
  p.steps_per_split = conf.steps_per_split;
  p.accumulates = plan.problem.accumulate;
  p.partials = call.region<float>(conf.partials);

  Sm90Axis each_pixel[3] = {p.axes[0], p.axes[1], p.axes[2]};
  for (Sm90Axis& axis : each_pixel) axis.pixel_step = 1, axis.first_corner = 0;
  TensorMap x_map = im2col_map(x.for_reading(call, stream), p.axes, kSlabRows);
  TensorMap y_map = im2col_map(y.for_reading(call, stream), each_pixel, kSlabRows);
  launch(conf.gemm, conf.blocks, conf.threads, conf.shared_bytes, stream, x_map, y_map, p);
  const int64_t cells = y.channels() * p.tap_count * g.x_channels;
  if (conf.splits > 1) launch(conf.reduce, ceil_div(cells, kReduceThreads), kReduceThreads, 0, stream, p);
}

}  // namespace

void run_sm90(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const Image x{plan, call.x(), g.x_channels, g.x_size, plan.sm90.x},
      y{plan, call.y(), g.y_channels, g.y_size, plan.sm90.y};
  if (plan.problem.pass == CP_FORWARD) run_image_pass(plan, call, x, y, stream);
  if (plan.problem.pass == CP_BACKWARD_DATA) run_image_pass(plan, call, y, x, stream);
  if (plan.problem.pass == CP_BACKWARD_WEIGHTS) run_weights_pass(plan, call, x, y, stream);
}

}  // namespace convprim
