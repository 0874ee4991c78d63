// Launches cuda:sm80.
#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/runtime/weights.h"

namespace convprim {
namespace {

constexpr int kPieceBytes = 16;

// The share of a patch's lines that keeps a block's threads busy for the shortest time.
int best_line_step(int columns, int lines, int threads) {
  constexpr int kLinesWorthASetUp = 4;
  const auto cost = [&](int step) {
    return ceil_div(columns * step, threads) * (kLinesWorthASetUp + ceil_div(lines, step));
  };
  int best = 1;
  for (int rounds = 1; rounds <= 4; ++rounds) {
    const int step = lesser(lines, greater(1, rounds * threads / columns));
    if (cost(step) < cost(best)) best = step;
  }
  return best;
}

PatchParams patch_params(const cp_cuda_plan& plan, const cp_patch& patch, const cp_band (&bands)[3],
                         const Tensor& image, Side side) {
  const cp_sm80_conf& conf = plan.sm80;
  PatchParams p{};
  p.image = on_device(image, kPieceValues);
  for (int i = 0; i < 3; ++i) {
    p.axes[i] = {small_divisor(patch.strips[i] * patch.strip_lengths[i]),
                 small_divisor(patch.strip_lengths[i]),
                 bands[i].step,
                 bands[i].first,
                 bands[i].gap,
                 int(side.size[i]),
                 patch.pitches[1 + i] * kPieceBytes};
  }
  p.channels = plan.problem.geometry.groups * side.channels;
  p.bundle_channels = int(conf.bundle_groups * side.channels);
  p.merged_taps = patch.merged_taps;
  p.bundle_pieces = small_divisor(patch.bundle_pieces);
  p.sample_pitch = patch.pitches[0] * kPieceBytes;
  p.piece_pitch = patch.piece_pitch * kPieceBytes;
  p.plane_pitch = patch.plane_pitch * kPieceBytes;
  p.has_dense_lines = image.stride[kWidth] == p.channels && (p.channels == 1 || image.stride[kChannel] == 1);

  const int pieces = conf.block_bundles * patch.bundle_pieces, width = p.axes[2].extent.divisor;
  p.lanes_along_channels = image.stride[kChannel] == 1;
  p.near_lanes = small_divisor(p.lanes_along_channels ? pieces : width);
  p.far_lanes = small_divisor(p.lanes_along_channels ? width : pieces);
  p.lines = conf.box[0] * p.axes[0].extent.divisor * p.axes[1].extent.divisor;
  p.line_step = best_line_step(pieces * width, p.lines, conf.threads);
  p.jobs = pieces * width * p.line_step;
  return p;
}

Sm80Params make_params(const cp_cuda_plan& plan, const Tensor& x, const Tensor& y, const Tensor& weights) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm80_conf& conf = plan.sm80;
  const auto [outputs, out_size] = output_side(plan.problem);
  Sm80Params p{};
  p.plain = plain_params(g, x, y, weights);
  p.a = patch_params(plan, conf.patch, conf.bands, plan.problem.pass == CP_BACKWARD_DATA ? y : x,
                     input_side(plan.problem));
  p.fold_volume = 1;
  int64_t box_count = ceil_div(g.batch, conf.box[0]);
  for (int i = 0; i < 3; ++i) {
    const cp_band& band = conf.bands[i];
    const int patch_taps = i == 2 ? band.taps / conf.patch.merged_taps : band.taps, strips = conf.patch.strips[i];
    p.bands[i] = {small_divisor(band.fold),
                  small_divisor(patch_taps),
                  small_divisor(strips),
                  int(int64_t(strips) * band.gap / band.step),
                  band.shift,
                  int(out_size[i]),
                  band.first_reach,
                  band.reach_per_fold,
                  band.reach_per_tap};
    p.box[i] = small_divisor(conf.box[1 + i]);
    p.boxes[i] = divisor(ceil_div(band.pixels, conf.box[1 + i]));
    p.fold_volume *= band.fold;
    box_count *= p.boxes[i].divisor;
  }
  p.splits = conf.splits;
  p.boxes_per_split = int(box_count / conf.splits);
  p.longer_splits = int(box_count % conf.splits);
  p.box_step[0] = conf.splits;
  for (int i = 2; i >= 0; --i) {
    p.box_step[1 + i] = int(p.box_step[0] % p.boxes[i].divisor);
    p.box_step[0] /= p.boxes[i].divisor;
  }
  p.bundle_warps = small_divisor(conf.column_warps / conf.block_bundles);
  p.column_tiles = divisor(conf.column_tiles);
  p.bundle_columns = divisor(conf.bundle_columns);
  p.bundle_outputs = divisor(conf.bundle_groups * outputs);
  p.group_outputs = divisor(outputs);
  p.chunks = divisor(conf.chunks);
  p.chunk_steps = divisor(conf.chunk_steps);
  p.output_channels = g.groups * outputs;
  p.box_samples = conf.box[0];
  p.stage_pitch = conf.stage_bytes;
  p.tables = conf.tables;
  return p;
}

void run_image_pass(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_sm80_conf& conf = plan.sm80;
  if (plan.problem.geometry.batch == 0) return;
  const Tensor weights = weights_for(plan, call, stream);
  Sm80Params p = make_params(plan, call.x(), call.y(), weights);
  p.out = on_device(plan.problem.pass == CP_FORWARD ? call.y() : call.x(), conf.out_vector);
  p.weights = derived_weights_for(plan, call, weights, stream);
  Epilogue epilogue(call, p.output_channels, conf.out_vector);
  launch(conf.gemm, conf.blocks, conf.threads, conf.shared_bytes, stream, p, epilogue);
}

void run_weights_pass(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm80_conf& conf = plan.sm80;
  Sm80Params p = make_params(plan, call.x(), call.y(), call.tensor(CP_WEIGHTS));
  cp_band each_pixel[3] = {};
  for (cp_band& band : each_pixel) band.step = 1;
  p.y = patch_params(plan, conf.y_patch, each_pixel, call.y(), output_side(plan.problem));
  p.row_tiles = divisor(conf.row_tiles);
  p.part_pitch = part_pitch(g);
  p.filter_size = volume(g.taps) * g.x_channels;
  p.partials = call.region<float>(conf.partials);
  launch(conf.gemm, conf.blocks, conf.threads, conf.shared_bytes, stream, p);
  run_weights_reduce(conf.reduce, call, p.partials, conf.splits * conf.depth_warps, stream);
}

}  // namespace

void derive_sm80_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream) {
  const cp_sm80_conf& conf = plan.sm80;
  Sm80Params p = make_params(plan, {}, {}, weights);
  p.weights = target;
  p.weight_steps = conf.column_tiles * conf.column_warps * conf.chunks * conf.chunk_steps;
  QuantParams quant = quant_params(plan.problem.quant);
  launch(plan.derive, ceil_div(p.weight_steps * 2 * conf.warp_columns, kDeriveThreads), kDeriveThreads, 0, stream, p,
         quant);
}

void run_sm80(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  (plan.problem.pass == CP_BACKWARD_WEIGHTS ? run_weights_pass : run_image_pass)(plan, call, stream);
}

}  // namespace convprim
