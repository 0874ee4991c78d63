// Launches cuda:sm90.
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/hopper/tma_image.h"
#include "convprim_gpu/runtime/weights.h"

namespace convprim {
namespace {

constexpr int kWarpRows = 16, kLineBytes = 128, kLimbBytes = 2;

Sm90Params make_params(const cp_cuda_plan& plan, int chunk_channels) {
  const cp_geometry& g = plan.problem.geometry;
  const bool backward = plan.problem.pass == CP_BACKWARD_DATA;
  const int64_t a_channels = input_side(plan.problem).channels;
  const auto [columns, out_size] = output_side(plan.problem);
  Sm90Params p{};
  int64_t pixels = g.batch;
  for (int i = 0; i < 3; ++i) {
    const cp_sm90_axis& given = plan.sm90.axes[i];
    Sm90Axis& axis = p.axes[i];
    axis = {divisor(given.pixels), divisor(given.phases),
            divisor(g.taps[i]),    given.pixel_step,
            given.first_corner,    given.tap_step,
            given.offset_step,     backward ? int(g.stride[i]) : 1,
            int(out_size[i]),      {}};
    for (int phase = 0; phase < given.phases; ++phase) {
      axis.taps[phase] = {given.taps[phase].first, given.taps[phase].number, given.taps[phase].first_offset};
    }
    pixels *= given.pixels;
  }
  p.column_tiles = divisor(ceil_div(columns, plan.sm90.tile_columns));
  p.groups = divisor(g.groups);
  p.channel_chunks = divisor(ceil_div(a_channels, chunk_channels));
  p.pixels = int(plan.sm90.padded_plane ? g.batch * plan.sm90.padded_plane : pixels);
  p.padded_plane = divisor(plan.sm90.padded_plane);
  p.plane_pixels = int(volume(g.y_size));
  p.a_channels = int(a_channels);
  p.columns = int(columns);
  p.tiles = plan.sm90.tiles;
  p.tiles_per_turn = plan.sm90.tiles_per_turn;
  p.tile_pixels = plan.sm90.tile_rows - plan.sm90.slide;
  p.tap_count = int(volume(g.taps));
  return p;
}

TensorMap weights_map(const cp_sm90_conf& conf, const Sm90Params& p, const Tensor& weights) {
  const u64 taps = p.tap_count, columns = p.groups.divisor * p.columns;
  if (conf.limbs) {
    const u64 tap_values = p.channel_chunks.divisor * conf.limbs * conf.stage_depth,
              tap_bytes = tap_values * kLimbBytes;
    return tiled_map(p.derived_weights, {tap_values, taps, columns}, {tap_bytes, tap_bytes * taps},
                     {kLimbBytes, conf.stage_depth, conf.tile_columns});
  }
  const u64 tap_bytes = weights.stride[kWidth] * size_of(weights.dtype);
  return tiled_map(weights.data, {u64(p.a_channels), taps, columns}, {tap_bytes, tap_bytes * taps},
                   {size_of(weights.dtype), conf.stage_depth, conf.tile_columns, conf.rounds_to_tf32 != 0});
}

// A stage whose depth runs across the lines.
Box whole_lines(const Image& image, const cp_sm90_conf& conf) {
  return {image.bytes(), int(kLineBytes / image.bytes()), conf.stage_depth};
}

TensorMap image_map(const Call& call, const Image& image, const Sm90Axis (&axes)[3], const Box& box, cp_stream stream) {
  return image.plan.sm90.padded_plane ? image.planes_for_reading(call, box, stream)
                                      : im2col_map(image.for_reading(call, stream), axes, box);
}

void run_image_pass(const cp_cuda_plan& plan, const Call& call, const Image& in, const Image& out, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm90_conf& conf = plan.sm90;
  Sm90Params p = make_params(plan, conf.stage_depth);
  if (p.pixels == 0) return;
  const Box box = conf.padded_plane ? whole_lines(in, conf)
                                    : Box{in.bytes(), conf.stage_depth, conf.tile_rows, conf.rounds_to_tf32 != 0};
  TensorMap in_map = image_map(call, in, p.axes, box, stream);
  TensorMap out_map{};
  const Tensor weights = weights_for(plan, call, stream);
  p.plain = plain_params(g, call.x(), call.y(), weights);
  if (conf.limbs || plan.problem.quant.src_zero_point)
    p.derived_weights = derived_weights_for(plan, call, weights, stream);
  TensorMap b_map = weights_map(conf, p, weights);

  const MapAxes own = out.axes(out.tensor);
  const bool staged =
      (conf.store == CP_BY_TMA || conf.store == CP_BY_LINES) && !(own.suits_tma && own.pixels_evenly_spaced);
  const Tensor target = staged ? out.in_scratch(call) : out.tensor;
  if (conf.store == CP_BY_TMA) {
    // The groups have an axis of their own, so that TMA cuts a tile off at its group's last channel.
    const Box chunk{out.bytes(), chunk_columns(int(out.bytes()), conf.tile_columns), kWarpRows};
    out_map = tiled_map(target.data, {u64(out.group_channels), u64(g.groups), u64(p.pixels)},
                        {u64(out.group_channels * out.bytes()), out.axes(target).pixel_bytes}, chunk);
  }
  p.out = on_device(target);
  Epilogue epilogue(call, out.group_channels, 2);
  launch(conf.gemm, conf.blocks, conf.threads, conf.shared_bytes, stream, in_map, b_map, out_map, p, epilogue);
  if (staged) out.copy(target, out.tensor, stream);
}

// Splits y into limbs in scratch, and returns their map.
TensorMap split_ahead(const cp_sm90_conf& conf, const Call& call, const Image& y, Sm90Params& p, cp_stream stream) {
  p.plain.y = on_device(y.tensor, 4);
  p.y_octets = divisor(y.channels() / 8);
  p.y_limbs = call.region<void>(conf.y_limbs);
  launch(conf.split_ahead, ceil_div(p.pixels * p.y_octets.divisor, kDeriveThreads), kDeriveThreads, 0, stream, p);
  const u64 plane_bytes = y.channels() * kLimbBytes;
  return tiled_map(p.y_limbs, {u64(y.channels()), u64(conf.limbs), u64(p.pixels)},
                   {plane_bytes, plane_bytes * conf.limbs}, {kLimbBytes, kLineBytes / kLimbBytes, conf.stage_depth});
}

void run_weights_pass(const cp_cuda_plan& plan, const Call& call, const Image& x, const Image& y, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm90_conf& conf = plan.sm90;
  const Box box = whole_lines(x, conf);
  Sm90Params p = make_params(plan, box.channels);
  p.plain = plain_params(g, x.tensor, y.tensor, call.tensor(CP_WEIGHTS));
  p.row_tiles = divisor(ceil_div(p.tap_count * p.channel_chunks.divisor, conf.tile_rows / box.channels));
  const Box x_box{box.element_bytes, box.channels, box.lines + (conf.slide ? kMostSlide : 0)};
  p.splits = conf.splits;
  p.part_pitch = part_pitch(g);
  p.accumulates = plan.problem.accumulate;
  p.partials = call.region<float>(conf.partials);

  const int tail_tiles = int(conf.tail_row_tiles * p.column_tiles.divisor);
  p.tail_tiles = divisor(tail_tiles);
  p.tail_splits = conf.tail_splits;
  p.first_tail_tile = conf.tiles - tail_tiles * conf.tail_splits;
  const int64_t tail_box = (p.row_tiles.divisor - conf.tail_row_tiles) * (conf.tile_rows / box.channels);
  const int64_t tail_cell =
      tail_box / p.channel_chunks.divisor * g.x_channels + tail_box % p.channel_chunks.divisor * box.channels;

  Sm90Axis each_pixel[3] = {p.axes[0], p.axes[1], p.axes[2]};
  for (Sm90Axis& axis : each_pixel) axis.pixel_step = 1, axis.first_corner = 0;
  TensorMap x_map = image_map(call, x, p.axes, x_box, stream);
  TensorMap y_map =
      conf.split_ahead ? split_ahead(conf, call, y, p, stream) : image_map(call, y, each_pixel, box, stream);
  launch(conf.gemm, conf.blocks, conf.threads, conf.shared_bytes, stream, x_map, y_map, p);
  if (p.partials)
    run_weights_reduce(conf.reduce, call, p.partials, conf.splits, stream, tail_cell, conf.tail_splits - 1);
}

}  // namespace

// Limbs take a thread for each pair of values. The sums that zero points need take a warp for each filter.
void derive_sm90_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream) {
  const cp_sm90_conf& conf = plan.sm90;
  Sm90Params p = make_params(plan, conf.stage_depth);
  p.plain = plain_params(plan.problem.geometry, {}, {}, weights);
  p.derived_weights = target;
  const int64_t column_threads = conf.limbs ? p.tap_count * p.channel_chunks.divisor * conf.stage_depth / 2 : 32;
  launch(plan.derive, ceil_div(p.groups.divisor * p.columns * column_threads, kDeriveThreads), kDeriveThreads, 0,
         stream, p);
}

void run_sm90(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const Image x{plan, call.x(), g.x_channels, g.x_size, plan.sm90.spatial_axes, plan.sm90.x},
      y{plan, call.y(), g.y_channels, g.y_size, plan.sm90.spatial_axes, plan.sm90.y};
  if (plan.problem.pass == CP_FORWARD) run_image_pass(plan, call, x, y, stream);
  if (plan.problem.pass == CP_BACKWARD_DATA) run_image_pass(plan, call, y, x, stream);
  if (plan.problem.pass == CP_BACKWARD_WEIGHTS) run_weights_pass(plan, call, x, y, stream);
}

}  // namespace convprim
