// x or y as TMA sees it, with room in scratch for a view that TMA can't reach.
#pragma once

#include "convprim_gpu/runtime/reorder.h"
#include "convprim_gpu/hopper/tensor_map.h"

namespace convprim {

struct Image {
  const cp_cuda_plan& plan;
  Tensor tensor;
  int64_t group_channels;
  const int64_t* size;
  int spatial_axes;
  cp_region spare;

  int64_t channels() const { return plan.problem.geometry.groups * group_channels; }
  int64_t bytes() const { return size_of(tensor.dtype); }
  MapAxes axes(const Tensor& where) const {
    return {where, channels(), size, spatial_axes, plan.problem.geometry.batch};
  }
  Tensor in_scratch(const Call& call) const {
    return channels_last(call.region<void>(spare), tensor.dtype, round_up(channels(), kMapAlignment / bytes()), size);
  }
  void copy(const Tensor& source, const Tensor& target, cp_stream stream) const {
    copy_tensor(plan, {plan.problem.geometry.batch, channels(), size[0], size[1], size[2]}, source, target, stream);
  }
  // Copies it to channels last in scratch unless TMA can read it where it is.
  MapAxes for_reading(const Call& call, cp_stream stream) const {
    if (const MapAxes own = axes(tensor); own.suits_tma) return own;
    copy(tensor, in_scratch(call), stream);
    return axes(in_scratch(call));
  }
  // Likewise, but channels first.
  TensorMap planes_for_reading(const Call& call, const Box& box, cp_stream stream) const {
    const int64_t batch = plan.problem.geometry.batch;
    Tensor planes = tensor;
    if (!has_whole_planes(tensor, batch, channels(), size)) {
      planes = channels_first(call.region<void>(spare), tensor.dtype, channels(), size);
      copy(tensor, planes, stream);
    }
    return plane_map(planes, batch, channels(), volume(size), box);
  }
};

}  // namespace convprim
