// Turns a call into kernel parameters, and launches.
#pragma once

#include "convprim_gpu/runtime/driver.h"

namespace convprim {

constexpr int kDeriveThreads = 256;  // of the kernels that prepare an operand for the tensor cores

struct Grid {
  int64_t blocks, threads, shared_bytes = 0;
  // It may start while the kernel before it ends, and so must call wait_for_previous_kernel.
  bool starts_early = false;
};

template <class... Params>
void launch(void* kernel, Grid grid, cp_stream stream, Params&... params) {
  static constexpr LaunchAttribute kProgrammaticSerialization{6, {1}};
  const LaunchConfig config{{u32(grid.blocks), 1, 1},    {u32(grid.threads), 1, 1}, u32(grid.shared_bytes), stream,
                            &kProgrammaticSerialization, grid.starts_early};
  void* arguments[] = {&params...};
  if (grid.blocks > 0) driver().launch(&config, kernel, arguments, nullptr);
}

// From each pixel of `shape` to the next, or 0 if that varies. A lone pixel has the pitch of dense ones.
inline int64_t even_pitch(const Tensor& image, const int64_t (&shape)[5]) {
  int64_t pitch = shape[kChannel];
  for (const Axis axis : {kSample, kDepth, kHeight, kWidth}) pitch = shape[axis] > 1 ? image.stride[axis] : pitch;
  return same_strides(image, channels_last(image.data, image.dtype, pitch, shape + kDepth), shape) ? pitch : 0;
}

struct CudaCall : Call {
  const cp_cuda_plan& plan;
  const cp_stream stream;

  // The image that windows slide over, and the other.
  Tensor input() const { return problem.pass == CP_BACKWARD_DATA ? y() : x(); }
  Tensor output() const { return problem.pass == CP_BACKWARD_DATA ? x() : y(); }
  // In the packed format, by way of scratch if they must be, or as they are if there is no room.
  Tensor weights() const;
  // Between the weights' gradient and what `weights` gives, if that is in scratch.
  void copy_gradient(bool to_scratch) const;
  // What the plan's `derive` kernel makes of `weights`, from the packed weights or by way of scratch.
  void* derived(const Tensor& weights) const;

  // With kWaits, the kernel calls wait_for_previous_kernel.
  template <bool kWaits = false, class... Params>
  void launch_sums(Params&... params) const {
    launch(plan.sums, {plan.blocks, plan.threads, plan.shared_bytes, kWaits && plan.may_start_early}, stream,
           params...);
  }
};

template <class Conf>
const Conf& conf_of(const cp_cuda_plan& plan) {
  return *static_cast<const Conf*>(plan.own);
}

// Strides are in bytes, and nothing need be aligned. What `padded_shape` adds to the target gets zeros.
void copy_strided(const cp_reorder_kernels& kernels, int rank, const int64_t* shape, int64_t element_bytes,
                  const void* source, const int64_t* source_strides, void* target, const int64_t* target_strides,
                  cp_stream stream, const int64_t* padded_shape = nullptr);
Tensor as_packed(const cp_cuda_plan& plan, void* weights);
Tensor pack_weights(const cp_cuda_plan& plan, const Tensor& weights, void* packed, cp_stream stream);

inline Divisor divisor(int64_t value) {
  const int shift = value > 1 ? 64 - __builtin_clzll(value - 1) : 0;
  const u64 quotient = (static_cast<unsigned __int128>(1) << (63 + shift)) / greater<int64_t>(value, 1);
  return {.multiplier = quotient + 1, .divisor = value, .shift = shift};
}

// The kernel loads `vector` channels at once if the strides let it.
inline DeviceTensor on_device(const Tensor& tensor, int vector = 1) {
  DeviceTensor result{.data = tensor.data, .stride = {}, .takes_vectors = tensor.stride[kChannel] == 1};
  result.takes_vectors &=
      reinterpret_cast<uintptr_t>(tensor.data) % lesser<int>(16, vector * size_of(tensor.dtype)) == 0;
  for (int axis = 0; axis < 5; ++axis) {
    result.stride[axis] = tensor.stride[axis];
    result.takes_vectors &= axis == kChannel || tensor.stride[axis] % vector == 0;
  }
  return result;
}

inline PlainParams plain_params(const cp_geometry& g, const Tensor& x, const Tensor& y, const Tensor& weights) {
  PlainParams p{};
  p.x = on_device(x), p.y = on_device(y), p.weights = on_device(weights);
  p.batch = g.batch, p.x_channels = g.x_channels, p.y_channels = g.y_channels;
  for (int i = 0; i < 3; ++i) {
    p.axes[i] = {.x_size = g.x_size[i],
                 .y_size = g.y_size[i],
                 .taps = g.taps[i],
                 .dilation = g.dilation[i],
                 .pad = g.pad[i],
                 .kept_first = g.kept_first[i],
                 .kept_size = g.kept_size[i],
                 .padded_end = (g.y_size[i] - 1) * g.stride[i] + (g.taps[i] - 1) * g.dilation[i] + 1 - g.pad[i],
                 .stride = divisor(g.stride[i])};
  }
  return p;
}

}  // namespace convprim

// Each implementation exports one, as cp_cuda_ and the name of its folder.
struct cp_launcher {
  void (*run)(const convprim::CudaCall& call);
  // Launches the plan's `derive` kernel, if it can have one.
  void (*derive)(const cp_cuda_plan& plan, const convprim::Tensor& weights, void* target, cp_stream stream) = nullptr;
};
