// The parameters of epilogue.cuh.
#pragma once

#include <cmath>

#include "convprim_gpu/runtime/launch.h"

namespace convprim {

inline QuantParams quant_params(const cp_quant& given) {
  const auto table = [](const void* values) {
    return DeviceTensor{.data = static_cast<char*>(const_cast<void*>(values)), .stride = {0, 1}, .takes_vectors = true};
  };
  const float boost = given.dst_scale < 0x1p-64f ? 0x1p64f : given.dst_scale > 0x1p64f ? 0x1p-64f : 1;
  const double inverse = 1 / (double(given.dst_scale) * boost);
  const float leading = std::nextafter(float(inverse), 0.f);
  return {.integer_bias = {},
          .weights_scales = table(given.weights_scales),
          .weights_zero_points = table(given.weights_zero_points),
          .src_scale = given.src_scale,
          .weights_scale = given.weights_scale,
          .dst_inverse = {leading, float(inverse - leading)},
          .dst_boost = boost,
          .src_zero_point = given.src_zero_point,
          .weights_zero_point = given.weights_zero_point,
          .dst_zero_point = given.dst_zero_point};
}

struct Epilogue : EpilogueParams<CP_MAX_STEPS> {
  // Operands are read `vector` channels at a time, where that divides the run of `channels` that a tile stays within.
  Epilogue(const Call& call, int64_t channels, int vector) {
    const bool divides = channels % vector == 0;
    const auto operand_of = [&](const Tensor& tensor) {
      DeviceTensor operand = on_device(tensor, vector);
      operand.takes_vectors &= divides;
      return operand;
    };
    quant = quant_params(call.problem.quant);
    quant.weights_scales.takes_vectors = quant.weights_zero_points.takes_vectors = divides;
    if (call.problem.quant.has_integer_bias) quant.integer_bias = operand_of(call.tensor(CP_BIAS));
    const auto constant = [](double value) { return Constant{.as_double = value, .as_float = float(value)}; };
    for (int i = 0; i < call.problem.step_count; ++i) {
      const cp_step& step = call.problem.epilogue[i];
      const Tensor operand = step.slot < 0 ? Tensor{} : call.tensor(step.slot);
      steps[i].operand = operand_of(operand), steps[i].value = constant(operand.value);
      steps[i].alpha = constant(step.alpha), steps[i].beta = constant(step.beta);
    }
  }
};

}  // namespace convprim
