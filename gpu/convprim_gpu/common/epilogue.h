// The parameters of epilogue.cuh.
#pragma once

#include <cmath>

#include "convprim_gpu/runtime/launch.h"

namespace convprim {

inline QuantParams quant_params(const cp_quant& given) {
  const auto table = [](const void* values) {
    return DeviceTensor{static_cast<char*>(const_cast<void*>(values)), {0, 1}, true};
  };
  const float boost = given.dst_scale < 0x1p-64f ? 0x1p64f : given.dst_scale > 0x1p64f ? 0x1p-64f : 1;
  const double inverse = 1 / (double(given.dst_scale) * boost);
  const float leading = std::nextafter(float(inverse), 0.f);
  return {{},
          table(given.weights_scales),
          table(given.weights_zero_points),
          given.src_scale,
          given.weights_scale,
          {leading, float(inverse - leading)},
          boost,
          given.src_zero_point,
          given.weights_zero_point,
          given.dst_zero_point};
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
    const auto constant = [](double value) { return Constant{value, float(value)}; };
    for (int i = 0; i < call.problem.step_count; ++i) {
      const cp_step& step = call.problem.epilogue[i];
      const Tensor operand = step.slot < 0 ? Tensor{} : call.tensor(step.slot);
      steps[i] = {operand_of(operand), constant(step.alpha), constant(step.beta), constant(operand.value)};
    }
  }
};

}  // namespace convprim
