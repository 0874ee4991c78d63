// Launches cuda:sm90.
#include <numeric>

#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/reductions/launch.h"
#include "convprim_gpu/sm90/patches.h"

using namespace convprim;

constexpr int kWarpRows = 16, kLimbBytes = 2;

// Those of the problem, or else one at each of their places.
static Windows windows_of(const Sm90Params& p, bool each_pixel = false) {
  Windows windows;
  for (int i = 0; i < 3; ++i) {
    windows.count[i] = p.axes[i].pixels.divisor;
    windows.first[i] = each_pixel ? 0 : p.axes[i].first_corner;
    windows.step[i] = each_pixel ? 1 : p.axes[i].pixel_step;
  }
  return windows;
}

static Tensor weights_to_read(const CudaCall& call, const Sm90Conf& conf) {
  if (call.packed || !conf.reads_unpadded_weights) return call.weights();
  const cp_geometry& g = call.problem.geometry;
  const Tensor given = call.tensor(CP_WEIGHTS), dense = channels_last(given.data, given.dtype, g.x_channels, g.taps);
  const bool suits = same_strides(given, dense, {g.y_channels, g.x_channels, g.taps[0], g.taps[1], g.taps[2]});
  return suits && reinterpret_cast<uintptr_t>(given.data) % kMapAlignment == 0 ? dense : call.weights();
}

static TensorMap weights_map(const CudaCall& call, const Sm90Params& p, const Tensor& weights, int lines) {
  const Sm90Conf& conf = conf_of<Sm90Conf>(call.plan);
  const Box box{conf.limbs ? kLimbBytes : size_of(weights.dtype), conf.depth, lines, conf.rounds_to_tf32};
  // A view of the caller's may have the packed strides, but it has no zeros.
  const bool is_own_copy = call.packed || weights.data != call.tensor(CP_WEIGHTS).data;
  const u64 zeros = is_own_copy ? call.plan.packed_zeros : 0;
  const u64 tap_values = conf.limbs ? p.channel_chunks.divisor * conf.limbs * conf.depth : p.a_channels + zeros;
  const u64 tap_bytes = (conf.limbs ? tap_values : weights.stride[kWidth]) * box.element_bytes;
  const u64 taps = p.tap_count, columns = p.groups.divisor * p.columns;
  void* data = conf.limbs ? p.derived_weights : weights.data;
  return tiled_map(data, {tap_values, taps, columns}, {tap_bytes, tap_bytes * taps}, box);
}

// A stage whose depth runs across the lines.
static Box whole_lines(int64_t element_bytes, int lines) {
  return {element_bytes, int(kWholeLineBytes / element_bytes), lines};
}

// Where threads or plane maps can read it.
static Tensor within_reach(const Sm90Conf& conf, const Image& image) {
  if (conf.planar) return image.as_planes(conf.copy_bytes ? conf.copy_bytes : kMapAlignment);
  return conf.copy_bytes ? image.as_matrix(conf.copy_bytes) : image.tensor;
}

static TensorMap image_map(const Sm90Conf& conf, const Image& image, const Box& box, const Windows& windows,
                           bool reads_pixels, bool& is_matrix) {
  if (conf.copy_bytes) return {};
  if (conf.planar) return image.plane_map(box);
  return reads_pixels ? image.pixel_map(box, windows, is_matrix) : image.map(box, windows);
}

// The most rows of a tile that are always adjacent pixels of `out`, and aligned as one store.
static int pixel_run(const Sm90Conf& conf, const Sm90Params& p, const Image& out) {
  const Tensor& tensor = out.tensor;
  const int64_t shape[] = {out.batch(), out.channels, out.size[0], out.size[1], out.size[2]};
  const bool has_phases = p.axes[0].out_step * p.axes[1].out_step * p.axes[2].out_step > 1;
  const bool joins_rows = !conf.slides && !has_phases &&
                          same_strides(tensor, channels_first(nullptr, tensor.dtype, 1, out.size),
                                       {1, 1, shape[kDepth], shape[kHeight], shape[kWidth]});
  if (!joins_rows && (tensor.stride[kWidth] != 1 || p.axes[2].out_step > 1)) return 1;
  int64_t run = joins_rows ? volume(out.size) : std::gcd<int64_t>(shape[kWidth], p.axes[2].pixels.divisor);
  run = std::gcd(run, std::gcd<int64_t>(kPieceBytes / out.bytes(), p.tile_pixels));
  for (int axis = 0; axis < (joins_rows ? kDepth : kWidth); ++axis) {
    if (shape[axis] > 1) run = std::gcd(run, tensor.stride[axis]);
  }
  return int(std::gcd<u64>(run, reinterpret_cast<uintptr_t>(tensor.data) / out.bytes()));
}

static void run_image_pass(const CudaCall& call, const Sm90Conf& conf, const Image& in, const Image& out) {
  Sm90Params p = conf.params;
  if (p.pixels == 0) return;
  const Box pixels{in.bytes(), conf.depth, conf.rows, conf.rounds_to_tf32};
  const Box box = conf.planar ? whole_lines(in.bytes(), conf.depth) : pixels;
  TensorMap in_map = image_map(conf, in, box, windows_of(p), conf.is_pointwise, p.a_is_matrix);
  TensorMap out_map{};
  const Tensor weights = weights_to_read(call, conf);
  const bool reads_y = call.problem.pass == CP_BACKWARD_DATA;
  p.plain = plain_params(call.problem.geometry, (reads_y ? out : in).tensor, (reads_y ? in : out).tensor, weights);
  if (conf.limbs || call.problem.quant.src_zero_point) p.derived_weights = call.derived(weights);
  TensorMap last_map = weights_map(call, p, weights, p.last_columns);
  const bool has_one_map = p.column_tiles.divisor == 1 || p.last_columns == conf.columns;
  TensorMap b_map = has_one_map ? last_map : weights_map(call, p, weights, conf.columns);

  const MapAxes own = out.axes(out.tensor);
  const bool stores_lines = conf.store == Store::by_tma || conf.store == Store::by_lines;
  bool staged = stores_lines && !(own.suits_tma && own.pixels_evenly_spaced);
  Tensor target = staged ? out.in_scratch() : out.tensor;
  if (conf.store == Store::by_runs && !out.is_one_run()) staged = true, target = out.in_scratch(false);
  if (conf.store == Store::by_tma) {
    // The groups have an axis of their own, so that TMA cuts a tile off at its group's last channel.
    const Box chunk{out.bytes(), chunk_columns(int(out.bytes()), conf.columns), kWarpRows};
    out_map = tiled_map(target.data, {u64(p.columns), u64(p.groups.divisor), u64(p.pixels)},
                        {u64(p.columns * out.bytes()), out.axes(target).pixel_bytes}, chunk);
  }
  if (conf.store == Store::by_planes) p.out_run = pixel_run(conf, p, out);
  p.out = on_device(target, 2);
  p.out.takes_vectors &= p.columns % 2 == 0;
  Epilogue epilogue(call, p.columns, 2);
  call.launch_sums<true>(in_map, b_map, last_map, out_map, p, epilogue);
  if (staged) out.copy(target, out.tensor);
}

// Splits y into limbs in scratch, and returns their map.
static TensorMap split_ahead(const CudaCall& call, const Sm90Conf& conf, const Image& y, Sm90Params& p) {
  p.plain.y = on_device(y.tensor, 4);
  p.y_limbs = call.region<void>(conf.y_limbs);
  launch(conf.split_ahead, {ceil_div(p.pixels * p.y_octets.divisor, kDeriveThreads), kDeriveThreads}, call.stream, p);
  const u64 plane_bytes = y.channels * kLimbBytes;
  return tiled_map(p.y_limbs, {u64(y.channels), u64(conf.limbs), u64(p.pixels)},
                   {plane_bytes, plane_bytes * conf.limbs}, whole_lines(kLimbBytes, conf.depth));
}

static void run_weights_pass(const CudaCall& call, const Sm90Conf& conf, const Image& x, const Image& y) {
  Sm90Params p = conf.params;
  p.plain = plain_params(call.problem.geometry, x.tensor, y.tensor, call.weights());
  p.partials = call.region<float>(call.plan.partials);
  p.plain.weights = on_device(call.weights(), kPieceValues);
  p.plain.weights.takes_vectors &= p.a_channels % kPieceValues == 0 && !p.accumulate;
  const Box x_box = whole_lines(x.bytes(), conf.depth + conf.slides * kMostSlide),
            y_box = whole_lines(y.bytes(), conf.depth);
  TensorMap x_map = image_map(conf, x, x_box, windows_of(p), conf.is_pointwise, p.a_is_matrix);
  TensorMap y_map = conf.split_ahead ? split_ahead(call, conf, y, p)
                                     : image_map(conf, y, y_box, windows_of(p, true), !conf.slides, p.b_is_matrix);
  call.launch_sums<true>(x_map, y_map, p);
  if (p.partials) run_weights_reduce(call, p.splits, p.part_pitch, conf.first_tail_cell, p.tail_splits - 1);
}

static void run_product(const CudaCall& call) {
  const Sm90Conf& conf = conf_of<Sm90Conf>(call.plan);
  const bool reads_both = call.problem.pass == CP_BACKWARD_WEIGHTS;
  auto [in, out] = images_of(call, conf.rank);
  in.tensor = within_reach(conf, in);
  if (reads_both) out.tensor = within_reach(conf, out);
  (reads_both ? run_weights_pass : run_image_pass)(call, conf, in, out);
}

static void run(const CudaCall& call) {
  has_patches(conf_of<Sm90Conf>(call.plan)) ? run_on_patches(call, run_product) : run_product(call);
}

// Limbs take a thread for each pair of values. The sums that zero points need take a warp for each filter.
static void derive(const cp_cuda_plan& layer, const Tensor& weights, void* target, cp_stream stream) {
  const Sm90Conf& conf = conf_of<Sm90Conf>(layer);
  const cp_cuda_plan& plan = has_patches(conf) ? product_of(layer) : layer;
  Sm90Params p = conf.params;
  p.plain = plain_params(plan.problem.geometry, {}, {}, has_patches(conf) ? as_packed(plan, weights.data) : weights);
  p.derived_weights = target;
  const i64 column_threads = conf.limbs ? p.tap_count * p.channel_chunks.divisor * conf.depth / 2 : 32;
  const i64 threads = p.groups.divisor * p.columns * column_threads;
  launch(plan.derive, {ceil_div(threads, kDeriveThreads), kDeriveThreads}, stream, p);
}

extern "C" CP_EXPORT const cp_launcher cp_cuda_sm90{.run = run, .derive = derive};
