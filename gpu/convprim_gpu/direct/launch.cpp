// Launches cuda:direct.
#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/runtime/weights.h"

namespace convprim {

void run_direct(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_cuda_direct_conf& conf = plan.cuda_direct;
  const bool backward_data = plan.problem.pass == CP_BACKWARD_DATA;
  const auto [in_channels, in_size] = input_side(plan.problem);
  const auto [out_channels, out_size] = output_side(plan.problem);

  DirectParams p{};
  p.a = on_device(backward_data ? call.y() : call.x(), conf.in_vector);
  const DeviceTensor walked = on_device(backward_data ? call.x() : call.y(), conf.out_vector);
  for (int i = 0; i < 3; ++i) {
    p.a_size[i] = int(in_size[i]);
    p.out_size[i] = int(out_size[i]);
    p.pad[i] = int(g.pad[i]);
    p.kept_first[i] = int(g.kept_first[i]);
    p.kept_size[i] = int(g.kept_size[i]);
    p.runs[i] = divisor(conf.runs[i]);
  }
  p.a_channels = int(in_channels);
  p.out_blocks = int(g.groups * out_channels / conf.out_vector);
  p.run_shift = conf.run_shift;
  p.group_blocks = divisor(out_channels / conf.out_vector);
  p.near_blocks = divisor(conf.near_blocks);
  p.far_blocks = divisor(p.out_blocks / conf.near_blocks);
  p.threads = conf.threads;

  if (plan.problem.pass != CP_BACKWARD_WEIGHTS) {
    p.out = walked;
    p.weights = weights_for(plan, call, stream).data;
    Epilogue epilogue(call, g.groups * out_channels, conf.out_vector);
    return launch(conf.sums, ceil_div(p.threads, kDirectThreads), kDirectThreads, 0, stream, p, epilogue);
  }
  p.b = walked;
  p.out = on_device(call.tensor(CP_WEIGHTS));
  p.parts = divisor(conf.parts);
  p.run_count = g.batch * volume(conf.runs);
  p.cells = int(weight_count(g));
  p.accumulates = plan.problem.accumulate;
  p.partials = call.region<void>(conf.partials);
  launch(conf.sums, ceil_div(p.threads, kDirectThreads), kDirectThreads, 0, stream, p);
  launch(conf.reduce, ceil_div(p.cells, kReducedCells), kReducedCells * kReducers, 0, stream, p);
}

}  // namespace convprim
