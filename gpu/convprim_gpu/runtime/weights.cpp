#include "convprim_gpu/runtime/weights.h"

#include "convprim_gpu/runtime/reorder.h"

namespace convprim {
namespace {

Tensor as_packed(const cp_cuda_plan& plan, void* data) {
  const int64_t* s = plan.packed_stride;
  return {static_cast<char*>(data), plan.problem.slots[CP_WEIGHTS].dtype, {s[0], s[1], s[2], s[3], s[4]}, 0, false, 0};
}

}  // namespace

void pack_weights(const cp_cuda_plan& plan, const Tensor& weights, void* packed, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const int64_t shape[] = {g.groups, g.y_channels, g.x_channels, g.taps[0], g.taps[1], g.taps[2]},
                bytes = size_of(weights.dtype);
  int64_t from[6] = {g.y_channels * weights.stride[0] * bytes}, to[6] = {plan.packed_group_stride * bytes};
  for (int axis = 0; axis < 5; ++axis)
    from[axis + 1] = weights.stride[axis] * bytes, to[axis + 1] = plan.packed_stride[axis] * bytes;
  copy_strided(plan.reorder, 6, shape, bytes, weights.data, from, packed, to, stream);
}

Tensor weights_for(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  if (call.packed) return as_packed(plan, call.data[CP_WEIGHTS]);
  const Tensor weights = call.tensor(CP_WEIGHTS), in_place = as_packed(plan, weights.data);
  const bool aligned = reinterpret_cast<uintptr_t>(weights.data) % CP_CUDA_ALIGNMENT == 0;
  const cp_geometry& g = plan.problem.geometry;
  const bool groups_match = g.groups == 1 || plan.packed_group_stride == g.y_channels * weights.stride[0];
  if (aligned && groups_match &&
      same_strides(weights, in_place, {g.groups * g.y_channels, g.x_channels, g.taps[0], g.taps[1], g.taps[2]}))
    return in_place;
  void* copy = call.region<void>(plan.weights);
  if (!copy) return weights;
  pack_weights(plan, weights, copy, stream);
  return as_packed(plan, copy);
}

void derive_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream) {
  const auto derive = plan.impl == CP_SM80   ? derive_sm80_weights
                      : plan.impl == CP_SM90 ? derive_sm90_weights
                                             : derive_narrow_weights;
  derive(plan, weights, target, stream);
}

void* derived_weights_for(const cp_cuda_plan& plan, const Call& call, const Tensor& weights, cp_stream stream) {
  if (call.packed) return static_cast<char*>(call.data[CP_WEIGHTS]) + plan.derived_offset;
  derive_weights(plan, weights, call.region<void>(plan.derived), stream);
  return call.region<void>(plan.derived);
}

}  // namespace convprim
