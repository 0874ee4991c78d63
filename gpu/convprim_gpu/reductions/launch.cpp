#include "convprim_gpu/reductions/launch.h"

namespace convprim {
namespace {

// Whether each run of adjacent pixels is aligned, and inside one plane.
bool has_aligned_pixel_runs(const Tensor& image, const int64_t* size) {
  Tensor planes = image;  // with a plane's pixels in the place of the channels
  planes.stride[kWidth] = planes.stride[kHeight] = planes.stride[kDepth] = image.stride[kChannel];
  planes.stride[kChannel] = 1;
  return volume(size) % kBiasRun == 0 && on_device(planes, kBiasRun).takes_vectors;
}

}  // namespace

void run_bias_gradient(const CudaCall& call) {
  const cp_cuda_plan& plan = call.plan;
  const cp_geometry& g = plan.problem.geometry;
  const int64_t* size = plan.problem.transposed ? g.x_size : g.y_size;
  const Tensor grad_dst = call.tensor(CP_DST);
  BiasGradientParams p{};
  p.grad_dst = on_device(grad_dst, kBiasRun);
  p.grad_bias = on_device(call.tensor(CP_BIAS));
  for (int i = 0; i < 3; ++i) p.size[i] = divisor(size[i]);
  p.pixels = g.batch * volume(size);
  p.channels = g.groups * (plan.problem.transposed ? g.x_channels : g.y_channels);
  p.accumulates = plan.problem.accumulate;
  p.parts = plan.bias.parts;
  p.pixels_per_part = round_up(ceil_div(p.pixels, p.parts), kBiasRun);
  p.plane = divisor(volume(size)), p.pixel_stride = even_pitch(grad_dst, {1, 1, size[0], size[1], size[2]});
  p.runs_along_channels = p.channels > kBiasWideBlock / 2 && grad_dst.stride[kChannel] == 1;
  p.loads_whole_runs = p.runs_along_channels ? p.grad_dst.takes_vectors && p.channels % kBiasRun == 0
                                             : p.pixel_stride == 1 && has_aligned_pixel_runs(grad_dst, size);
  p.loads_whole_runs &= p.pixel_stride && p.pixels < 1 << 30;
  p.partials = call.region<void>(plan.bias.bias_sums);
  const int block_channels = p.runs_along_channels ? kBiasWideBlock : kBiasNarrowBlock;
  launch(plan.bias.partials, {ceil_div(p.channels, block_channels) * p.parts, kBiasThreads}, call.stream, p);
  const Parts parts{.data = p.partials, .cells = p.channels, .pitch = p.channels, .count = p.parts};
  launch_reduction(call, plan.bias.total, parts, 1, p);
}

void run_weights_reduce(const CudaCall& call, int count, i64 part_pitch, i64 first_tail_cell, int extra_parts) {
  const cp_geometry& g = call.problem.geometry;
  ReduceParams p{.plain = plain_params(g, call.x(), call.y(), call.weights()),
                 .channels = divisor(g.x_channels),
                 .taps = {divisor(g.taps[0]), divisor(g.taps[1]), divisor(g.taps[2])},
                 .filter_size = divisor(volume(g.taps) * g.x_channels),
                 .first_tail_cell = first_tail_cell,
                 .tail_parts = count + extra_parts,
                 .accumulates = call.problem.accumulate != 0};
  p.plain.weights = on_device(call.weights(), kReduceVector);
  p.plain.weights.takes_vectors &= g.x_channels % kReduceVector == 0;
  const void* partials = call.region<void>(call.plan.partials);
  const Parts parts{.data = partials, .cells = weight_count(g), .pitch = part_pitch, .count = count};
  // Blocks that start early would crowd onto the first multiprocessors to come free. With this, only four fit on each.
  constexpr int64_t kSpreadingBytes = 42 << 10;  // with its own 4 KiB, within the 48 that any kernel may have
  launch_reduction<kSpreadingBytes>(call, call.plan.reduce, parts, kReduceVector, p);
}

}  // namespace convprim
