// One execution's arrays, as the C++ of both libraries sees them.
#pragma once

#include "convprim_conf/runtime/abi.h"
#include "convprim_conf/runtime/entry_point.h"
#include "convprim_conf/runtime/scatter.h"

#define CP_EXPORT __attribute__((visibility("default")))

namespace convprim {

enum Axis { kSample, kChannel, kDepth, kHeight, kWidth };

template <class T>
CP_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
CP_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
CP_INLINE constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
CP_INLINE constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }
CP_INLINE constexpr int64_t volume(const int64_t* size) { return size[0] * size[1] * size[2]; }

struct Tensor {
  char* data;  // null for a scalar operand
  cp_dtype dtype;
  int64_t stride[5];
  double value;
  // What a kernel does to each value as it reads it.
  bool conjugated;
  int32_t zero_point;
};

CP_INLINE Tensor plain_tensor(void* data, cp_dtype dtype, const int64_t (&stride)[5]) {
  Tensor tensor{};
  tensor.data = static_cast<char*>(data), tensor.dtype = dtype;
  for (int axis = 0; axis < 5; ++axis) tensor.stride[axis] = stride[axis];
  return tensor;
}

CP_INLINE Tensor make_tensor(const cp_problem& problem, int slot, void* data, const cp_access& at) {
  const cp_slot& own = problem.slots[slot];
  char* origin = data ? static_cast<char*>(data) + at.origin * size_of(own.dtype) : nullptr;
  Tensor tensor = plain_tensor(origin, own.dtype, at.stride);
  tensor.value = at.value, tensor.conjugated = own.conjugated != 0;
  tensor.zero_point = slot == CP_SRC ? problem.quant.src_zero_point : 0;
  return tensor;
}

// A dense tensor of `size` with its channels innermost, each pixel's starting `pitch` after the last's.
CP_INLINE Tensor channels_last(void* data, cp_dtype dtype, int64_t pitch, const int64_t* size) {
  const int64_t row = size[2] * pitch, plane = size[1] * row;
  return plain_tensor(data, dtype, {size[0] * plane, 1, plane, row, pitch});
}

CP_INLINE Tensor channels_first(void* data, cp_dtype dtype, int64_t channels, const int64_t* size) {
  const int64_t plane = volume(size);
  return plain_tensor(data, dtype, {channels * plane, plane, size[1] * size[2], size[2], 1});
}

// Whether two tensors of `shape` have the same strides on the axes where strides matter.
CP_INLINE bool same_strides(const Tensor& a, const Tensor& b, const int64_t (&shape)[5]) {
  for (int axis = 0; axis < 5; ++axis) {
    if (shape[axis] > 1 && a.stride[axis] != b.stride[axis]) return false;
  }
  return true;
}

CP_INLINE int64_t weight_count(const cp_geometry& g) { return g.groups * g.y_channels * g.x_channels * volume(g.taps); }

// Which row of the output each pixel goes to.
struct Scatter {
  const void* indices;  // null if the output is an image
  int64_t stride[4], rows;
  int index_bytes;
  bool is_signed;

  // Negative for a pixel that is dropped.
  CP_INLINE int64_t row_of(int64_t n, int64_t d, int64_t h, int64_t w) const {
    const int64_t at = n * stride[0] + d * stride[1] + h * stride[2] + w * stride[3];
    return scattered_row(indices, at, index_bytes, is_signed, rows);
  }
};

// An array's memory, from its lowest byte to its highest.
struct Extent {
  const char* first;
  int64_t bytes;
  const void* identity = first;  // which two arrays of one shape share only if they have the same elements

  CP_INLINE bool meets(const Extent& other) const {
    const int64_t distance = reinterpret_cast<intptr_t>(other.first) - reinterpret_cast<intptr_t>(first);
    return bytes > 0 && other.bytes > 0 && distance < bytes && -distance < other.bytes;
  }
};

struct Call {
  const cp_problem& problem;
  void* const* data;
  const cp_access* access;  // null when every array is C-contiguous
  bool packed;              // data[CP_WEIGHTS] is in the implementation's own format
  char* scratch;

  CP_INLINE Call(const cp_problem& problem, void* const* data, const cp_access* access, bool packed, void* buffer)
      : problem(problem), data(data), access(access), packed(packed) {
    scratch = static_cast<char*>(buffer) + -reinterpret_cast<uintptr_t>(buffer) % CP_SCRATCH_ALIGNMENT;
  }

  CP_INLINE Tensor tensor(int slot) const {
    return make_tensor(problem, slot, data[slot], access ? access[slot] : problem.slots[slot].dense);
  }
  CP_INLINE Tensor x() const { return tensor(problem.transposed ? CP_DST : CP_SRC); }
  CP_INLINE Tensor y() const { return tensor(problem.transposed ? CP_SRC : CP_DST); }

  CP_INLINE Scatter scatter() const {
    if (problem.scatter_rows < 0) return {};
    const int slot = problem.slot_count - 1;
    const cp_access& at = access ? access[slot] : problem.slots[slot].dense;
    const int64_t* s = at.stride;
    return {.indices = data[slot],
            .stride = {s[kSample], s[kDepth], s[kHeight], s[kWidth]},
            .rows = problem.scatter_rows,
            .index_bytes = at.element_bytes,
            .is_signed = at.is_signed != 0};
  }

  template <class T>
  CP_INLINE T* region(cp_region where, int64_t copy = 0) const {
    return where.offset < 0 ? nullptr : reinterpret_cast<T*>(scratch + where.offset + where.pitch * copy);
  }

  // The checks that are too slow in Python for a tiny problem. If they fail, Python looks closer.
  template <class ExtentOf>
  CP_INLINE bool arrays_are_sound(int64_t least_alignment, int64_t scratch_bytes, const ExtentOf& extent_of) const {
    for (int slot = 0; slot < problem.slot_count; ++slot) {
      if (packed && slot == CP_WEIGHTS) continue;
      const cp_slot& one = problem.slots[slot];
      const Extent own = extent_of(slot);
      if (reinterpret_cast<uintptr_t>(own.first) % greater(least_alignment, size_of(one.dtype))) return false;
      if (own.meets({scratch, scratch_bytes - CP_SCRATCH_ALIGNMENT})) return false;
      for (int other = 0; one.written && other < problem.slot_count; ++other) {
        if (other == slot || (packed && other == CP_WEIGHTS)) continue;
        const Extent theirs = extent_of(other);
        if (own.meets(theirs) && !(problem.slots[other].may_be_out && theirs.identity == own.identity)) return false;
      }
    }
    return true;
  }
  CP_INLINE bool dense_arrays_are_sound(int64_t least_alignment, int64_t scratch_bytes) const {
    return arrays_are_sound(least_alignment, scratch_bytes, [&](int slot) {
      return Extent{static_cast<const char*>(data[slot]), problem.slots[slot].bytes};
    });
  }
};

// An entry point's work. `execute` takes the plan and the call, and gives null or why it failed.
template <class Plan, class Execute>
const char* enter(const cp_entry_point& entry, void* const* arrays, void* scratch, int64_t least_alignment,
                  const Execute& execute) {
  const Plan& plan = *static_cast<const Plan*>(entry.plan);
  void* data[CP_MAX_SLOTS];
  for (int slot = 0; slot < plan.problem.slot_count; ++slot) data[slot] = arrays[slot];
  if (entry.packed_weights) data[CP_WEIGHTS] = entry.packed_weights;
  const Call call(plan.problem, data, nullptr, entry.packed_weights != nullptr, scratch);
  if (call.dense_arrays_are_sound(least_alignment, entry.scratch_bytes)) return execute(plan, call);
  return "an array is misaligned, or overlaps the result or the scratch";
}

}  // namespace convprim
