// Brings weights into the form that a kernel takes, and their gradient back.
#include <algorithm>

#include "convprim_gpu/runtime/launch.h"

namespace convprim {
namespace {

// Between the user's weights and a packed copy.
void copy_weights(const cp_cuda_plan& plan, const Tensor& weights, void* packed, bool packs, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const int64_t shape[] = {g.groups, g.y_channels, g.x_channels, g.taps[0], g.taps[1], g.taps[2]},
                bytes = size_of(weights.dtype);
  int64_t given[6] = {g.y_channels * weights.stride[0] * bytes}, own[6];
  for (int axis = 0; axis < 5; ++axis) given[axis + 1] = weights.stride[axis] * bytes;
  for (int axis = 0; axis < 6; ++axis) own[axis] = plan.packed_strides[axis] * bytes;
  if (!packs) return copy_strided(plan.reorder, 6, shape, bytes, packed, own, weights.data, given, stream);
  int64_t padded[6];
  std::copy_n(shape, 6, padded);
  padded[plan.problem.pass == CP_BACKWARD_DATA ? 1 : 2] += plan.packed_zeros;
  copy_strided(plan.reorder, 6, shape, bytes, weights.data, given, packed, own, stream, padded);
}

}  // namespace

Tensor as_packed(const cp_cuda_plan& plan, void* weights) {
  const int64_t* stride = plan.packed_strides + 1;  // past the groups'
  return plain_tensor(weights, plan.problem.slots[CP_WEIGHTS].dtype,
                      {stride[0], stride[1], stride[2], stride[3], stride[4]});
}

Tensor pack_weights(const cp_cuda_plan& plan, const Tensor& weights, void* packed, cp_stream stream) {
  copy_weights(plan, weights, packed, true, stream);
  return as_packed(plan, packed);
}

Tensor CudaCall::weights() const {
  if (packed) return as_packed(plan, data[CP_WEIGHTS]);
  const Tensor given = tensor(CP_WEIGHTS), in_place = as_packed(plan, given.data);
  const cp_geometry& g = problem.geometry;
  const bool aligned = reinterpret_cast<uintptr_t>(given.data) % CP_CUDA_ALIGNMENT == 0;
  const bool groups_match = g.groups == 1 || plan.packed_strides[0] == g.y_channels * given.stride[0];
  const int64_t shape[] = {g.groups * g.y_channels, g.x_channels, g.taps[0], g.taps[1], g.taps[2]};
  void* const copy = region<void>(plan.weights);
  if (!copy && problem.pass == CP_BACKWARD_WEIGHTS) return given;
  if (aligned && groups_match && same_strides(given, in_place, shape)) return in_place;
  if (!copy) return given;
  return problem.pass == CP_BACKWARD_WEIGHTS ? as_packed(plan, copy) : pack_weights(plan, given, copy, stream);
}

void CudaCall::copy_gradient(bool to_scratch) const {
  if (problem.pass != CP_BACKWARD_WEIGHTS || plan.weights.offset < 0) return;
  const Tensor given = tensor(CP_WEIGHTS);
  if (void* const own = weights().data; own != given.data) copy_weights(plan, given, own, to_scratch, stream);
}

void* CudaCall::derived(const Tensor& weights) const {
  if (packed) return static_cast<char*>(data[CP_WEIGHTS]) + plan.derived_offset;
  plan.launcher->derive(plan, weights, region<void>(plan.derived), stream);
  return region<void>(plan.derived);
}

}  // namespace convprim
