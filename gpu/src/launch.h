// Turns a call into kernel parameters, and launches.
#pragma once

#include "gpu/convprim_cuda.h"
#include "gpu/src/driver.h"

namespace convprim {

void run_simt(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_sm90(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_direct(const cp_cuda_plan& plan, const Call& call, cp_stream stream);
void run_bias_gradient(const cp_cuda_plan& plan, const Call& call, cp_stream stream);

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

struct Epilogue : EpilogueParams<CP_MAX_STEPS> {
  // Operands are read in pairs of channels where a group has an even number.
  Epilogue(const Call& call, int64_t group_channels) {
    const cp_quant& given = call.problem.quant;
    quant = {on_device(given.has_integer_bias ? call.tensor(CP_BIAS) : Tensor{}),
             static_cast<const float*>(given.weights_scales),
             static_cast<const int*>(given.weights_zero_points),
             given.src_scale,
             given.weights_scale,
             given.dst_scale,
             given.src_zero_point,
             given.weights_zero_point,
             given.dst_zero_point};
    const auto constant = [](double value) { return Constant{value, float(value)}; };
    for (int i = 0; i < call.problem.step_count; ++i) {
      const cp_step& step = call.problem.epilogue[i];
      const Tensor operand = step.slot < 0 ? Tensor{} : call.tensor(step.slot);
      steps[i] = {on_device(operand, 2), constant(step.alpha), constant(step.beta), constant(operand.value)};
      steps[i].operand.takes_vectors &= group_channels % 2 == 0;
    }
  }
};

}  // namespace convprim
