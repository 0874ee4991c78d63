#include "gpu/src/launch.h"

namespace convprim {

void run_bias_gradient(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  constexpr int kThreads = 256;
  const cp_geometry& g = plan.problem.geometry;
  const int64_t* size = plan.problem.transposed ? g.x_size : g.y_size;
  BiasGradientParams p{};
  p.grad_dst = on_device(call.tensor(CP_DST));
  p.grad_bias = on_device(call.tensor(CP_BIAS));
  for (int i = 0; i < 3; ++i) p.size[i] = divisor(size[i]);
  p.pixels = g.batch * volume(size);
  p.channels = g.groups * (plan.problem.transposed ? g.x_channels : g.y_channels);
  p.accumulates = plan.problem.accumulate;
  p.parts = plan.bias.parts;
  p.pixels_per_part = ceil_div(p.pixels, p.parts);
  p.block_channels = p.channels > 8 && p.grad_dst.stride[kChannel] == 1 ? 32 : 8;
  p.partials = call.region<void>(plan.bias.bias_sums);
  launch(plan.bias.partials, ceil_div(p.channels, p.block_channels) * p.parts, kThreads, 0, stream, p);
  launch(plan.bias.total, ceil_div(p.channels, kThreads), kThreads, 0, stream, p);
}

}  // namespace convprim
