// Turns a call into kernel parameters, and launches.
#pragma once

#include "convprim_gpu/runtime/library.h"
#include "convprim_gpu/runtime/driver.h"

namespace convprim {

constexpr int kDeriveThreads = 256;  // of the kernels that prepare an operand for the tensor cores

void run_simt(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_sm80(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_sm90(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_direct(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_depthwise(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_narrow(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_filter(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_bias_gradient(const cp_cuda_plan& plan, const Call& call, cp_stream stream);

// Between the parts that weights_reduce adds up.
int64_t part_pitch(const cp_geometry& g);
// From `first_tail_cell` on, each filter has `extra_parts` more.
void run_weights_reduce(void* kernel, const Call& call, const float* partials, int parts, cp_stream stream,
                        int64_t first_tail_cell = 0, int extra_parts = 0);

template <class... Params>
void launch(void* kernel, int64_t blocks, int threads, int shared_bytes, cp_stream stream, Params&... params) {
  void* arguments[] = {&params...};
  if (blocks > 0) driver().launch(kernel, u32(blocks), 1, 1, threads, 1, 1, shared_bytes, stream, arguments, nullptr);
}

inline Divisor divisor(int64_t value) {
  if (value <= 1) return {(1ull << 63) + 1, value, 0};
  const int bits = 64 - __builtin_clzll(value - 1);
  return {u64((static_cast<unsigned __int128>(1) << (63 + bits)) / value) + 1, value, bits};
}

inline SmallDivisor small_divisor(int value) { return {u32(ceil_div(1ll << 31, value)), value}; }

// The kernel loads `vector` channels at once if the strides let it.
inline DeviceTensor on_device(const Tensor& tensor, int vector = 1) {
  DeviceTensor result{tensor.data, {}, tensor.stride[kChannel] == 1};
  result.takes_vectors &=
      reinterpret_cast<uintptr_t>(tensor.data) % lesser<int>(16, vector * size_of(tensor.dtype)) == 0;
  for (int axis = 0; axis < 5; ++axis) {
    result.stride[axis] = tensor.stride[axis];
    result.takes_vectors &= axis == kChannel || tensor.stride[axis] % vector == 0;
  }
  return result;
}

inline PlainParams plain_params(const cp_geometry& g, const Tensor& x, const Tensor& y, const Tensor& weights) {
  PlainParams p{on_device(x), on_device(y), on_device(weights), {}, g.batch, g.x_channels, g.y_channels};
  for (int i = 0; i < 3; ++i) {
    const int64_t padded_end = (g.y_size[i] - 1) * g.stride[i] + (g.taps[i] - 1) * g.dilation[i] + 1 - g.pad[i];
    p.axes[i] = {g.x_size[i],     g.y_size[i],    g.taps[i],  g.dilation[i],       g.pad[i],
                 g.kept_first[i], g.kept_size[i], padded_end, divisor(g.stride[i])};
  }
  return p;
}

}  // namespace convprim
