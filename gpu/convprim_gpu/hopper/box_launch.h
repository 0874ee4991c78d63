// Launches the kernels that run box_ring.cuh.
#pragma once

#include "convprim_gpu/common/epilogue.h"
#include "convprim_gpu/hopper/box_params.h"
#include "convprim_gpu/hopper/tensor_map.h"
#include "convprim_gpu/reductions/launch.h"

namespace convprim {

// `more` are the parameters of forward and backward-data between the BoxParams and the epilogue.
template <class... More>
void run_over_boxes(const CudaCall& call, const BoxConf& conf, More... more) {
  BoxParams p = conf.params;
  const Tensor weights = call.weights();
  p.plain = plain_params(call.problem.geometry, call.x(), call.y(), weights);
  if (call.plan.derive) p.weights = call.derived(weights);
  const auto [in, out] = images_of(call, 3);
  TensorMap in_map = in.box_map(conf.image_load, p.box[0], conf.swizzles);
  if (call.problem.pass == CP_BACKWARD_WEIGHTS) {
    TensorMap y_map = out.box_map(conf.y_load, p.box[0], conf.swizzles);
    p.partials = call.region<float>(call.plan.partials);
    call.launch_sums(in_map, y_map, p);
    return run_weights_reduce(call, p.splits, p.part_pitch);
  }
  const bool staged = out.channels > 1 && !on_device(out.tensor, conf.out_vector).takes_vectors;
  const Tensor target = staged ? out.in_scratch() : out.tensor;
  p.out = on_device(target);
  p.out_pitch[0] = target.stride[kHeight] * out.bytes(), p.out_pitch[1] = target.stride[kWidth] * out.bytes();
  Epilogue epilogue(call, p.out_channels, conf.out_vector);
  call.launch_sums(in_map, p, more..., epilogue);
  if (staged) out.copy(target, out.tensor);
}

}  // namespace convprim
