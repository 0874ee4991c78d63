#include "convprim_gpu/sm90/patches.h"

#include <algorithm>

#include "convprim_gpu/hopper/tensor_map.h"

namespace convprim {

cp_cuda_plan product_of(const cp_cuda_plan& layer) {
  cp_cuda_plan plan = layer;
  cp_geometry& g = plan.problem.geometry;
  g.x_channels *= volume(g.taps);
  for (int i = 0; i < 3; ++i) g.x_size[i] = g.kept_size[i] = g.y_size[i], g.taps[i] = g.stride[i] = g.dilation[i] = 1;
  int64_t* const column_strides = plan.packed_strides + 2;
  column_strides[0] = *std::min_element(column_strides, column_strides + 4);
  std::fill_n(column_strides + 1, 3, greater(plan.packed_strides[1], column_strides[0]));  // the one tap's line
  return plan;
}

void run_on_patches(const CudaCall& call, void (*run_product)(const CudaCall&)) {
  const Sm90Conf& conf = conf_of<Sm90Conf>(call.plan);
  const cp_geometry& g = call.problem.geometry;
  const cp_cuda_plan plan = product_of(call.plan);
  const bool is_written = call.problem.pass == CP_BACKWARD_DATA;

  // x with the axes (n, d, h, w) of the windows, and then (c, d, h, w) within one.
  const Tensor x = call.x();
  const int64_t bytes = size_of(x.dtype), *const steps = conf.patch_steps;
  int64_t shape[8] = {g.batch}, in_image[8] = {x.stride[kSample]}, in_matrix[8];
  shape[4] = g.x_channels, in_image[4] = x.stride[kChannel];
  for (int i = 0; i < 3; ++i) {
    shape[1 + i] = g.y_size[i], in_image[1 + i] = x.stride[kDepth + i] * g.stride[i];
    shape[5 + i] = g.taps[i], in_image[5 + i] = x.stride[kDepth + i] * g.dilation[i];
  }
  bool is_matrix = true;
  for (int i = 0; i < 4; ++i) is_matrix &= shape[4 + i] == 1 || in_image[4 + i] == steps[i];

  const int64_t columns = plan.problem.geometry.x_channels;
  const bool pads_pixels = !is_written || conf.store != Store::by_runs;
  const Tensor matrix = is_matrix
                            ? plain_tensor(x.data, x.dtype, {in_image[0], 1, in_image[1], in_image[2], in_image[3]})
                            : scratch_image(call.region<void>(plan.x), x.dtype, columns, g.y_size, pads_pixels);
  for (int i = 0; i < 4; ++i) in_matrix[i] = matrix.stride[i ? 1 + i : kSample], in_matrix[4 + i] = steps[i];
  for (int i = 0; i < 8; ++i) in_image[i] *= bytes, in_matrix[i] *= bytes;

  void* data[CP_MAX_SLOTS];
  cp_access access[CP_MAX_SLOTS];
  for (int slot = 0; slot < call.problem.slot_count; ++slot) {
    data[slot] = call.data[slot], access[slot] = call.access ? call.access[slot] : call.problem.slots[slot].dense;
  }
  const auto replace = [&](int slot, const Tensor& tensor) {
    data[slot] = tensor.data, access[slot] = {};
    std::copy_n(tensor.stride, 5, access[slot].stride);
  };
  replace(call.problem.transposed ? CP_DST : CP_SRC, matrix);
  replace(CP_WEIGHTS, as_packed(plan, call.weights().data));

  if (!is_matrix && !is_written)
    copy_strided(plan.reorder, 8, shape, bytes, x.data, in_image, matrix.data, in_matrix, call.stream);
  run_product({Call(plan.problem, data, access, call.packed, call.scratch), plan, call.stream});
  if (!is_matrix && is_written)
    copy_strided(plan.reorder, 8, shape, bytes, matrix.data, in_matrix, x.data, in_image, call.stream);
}

}  // namespace convprim
