#include "gpu/src/reorder.h"

#include <algorithm>
#include <cstdlib>

#include "gpu/src/launch.h"

namespace convprim {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;

struct CopyAxis {
  int64_t size, from, to;
};

// Puts the target's fastest axis first and joins those that nest on both sides. Returns how many are left.
int simplify(CopyAxis* axes, int count) {
  count = std::remove_if(axes, axes + count, [](const CopyAxis& axis) { return axis.size == 1; }) - axes;
  for (int i = 0; i < count; ++i) {
    const auto faster = [](const CopyAxis& a, const CopyAxis& b) { return std::abs(a.to) < std::abs(b.to); };
    std::iter_swap(axes + i, std::min_element(axes + i, axes + count, faster));
  }
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    CopyAxis* inner = kept ? &axes[kept - 1] : nullptr;
    if (inner && axes[i].from == inner->from * inner->size && axes[i].to == inner->to * inner->size) {
      inner->size *= axes[i].size;
    } else {
      axes[kept++] = axes[i];
    }
  }
  return kept;
}

Tensor as_packed(const cp_cuda_plan& plan, void* data) {
  const int64_t* s = plan.packed_stride;
  return {static_cast<char*>(data), plan.problem.slots[CP_WEIGHTS].dtype, {s[0], s[1], s[2], s[3], s[4]}, 0, false, 0};
}

}  // namespace

void copy_strided(const cp_reorder_kernels& kernels, int rank, const int64_t* shape, int64_t element_bytes,
                  const void* source, const int64_t* source_strides, void* target, const int64_t* target_strides,
                  cp_stream stream) {
  uintptr_t misalignment =
      8 | element_bytes | reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target);
  for (int i = 0; i < rank; ++i) {
    if (shape[i] == 0) return;
    if (shape[i] > 1) misalignment |= source_strides[i] | target_strides[i];
  }
  const int unit_log2 = __builtin_ctzll(misalignment);
  const int64_t unit = 1 << unit_log2;

  CopyAxis axes[kReorderAxes] = {{element_bytes / unit, 1, 1}};
  for (int i = 0; i < rank; ++i) axes[i + 1] = {shape[i], source_strides[i] / unit, target_strides[i] / unit};
  ReorderParams params{};
  params.source = source;
  params.target = target;
  params.rank = simplify(axes, rank + 1);

  const auto read_faster = [](const CopyAxis& a, const CopyAxis& b) { return std::abs(a.from) < std::abs(b.from); };
  CopyAxis* source_fastest = std::min_element(axes, axes + params.rank, read_faster);
  // A short axis would leave most of a tile empty, and L1 absorbs its strided reads.
  params.transposing = source_fastest != axes && source_fastest->size > kReorderTile / 4;
  if (params.transposing) std::swap(axes[1], *source_fastest);

  params.total = 1;
  for (int i = 0; i < params.rank; ++i) {
    params.size[i] = axes[i].size;
    params.source_stride[i] = axes[i].from;
    params.target_stride[i] = axes[i].to;
    params.count[i] = divisor(params.transposing && i < 2 ? ceil_div(axes[i].size, kReorderTile) : axes[i].size);
    params.total *= params.count[i].divisor;
  }
  const int64_t blocks = params.transposing ? params.total : ceil_div(params.total, kThreads);
  launch(kernels.by_unit[unit_log2], lesser(blocks, kMaxBlocks), kThreads, 0, stream, params);
}

void copy_tensor(const cp_cuda_plan& plan, const int64_t (&shape)[5], const Tensor& source, const Tensor& target,
                 cp_stream stream) {
  const int64_t bytes = size_of(source.dtype);
  int64_t from[5], to[5];
  for (int axis = 0; axis < 5; ++axis) from[axis] = source.stride[axis] * bytes, to[axis] = target.stride[axis] * bytes;
  copy_strided(plan.reorder, 5, shape, bytes, source.data, from, target.data, to, stream);
}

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
  const bool aligned = reinterpret_cast<uintptr_t>(weights.data) % 16 == 0;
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
