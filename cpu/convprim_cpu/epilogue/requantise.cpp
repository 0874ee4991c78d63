#include "convprim_cpu/epilogue/requantise.h"

namespace convprim::CP_ISA {

bool Requantiser::prepare(const cp_problem& problem, const Epilogue& epilogue, int64_t channels, void* tables) {
  const cp_quant& quant = problem.quant;
  const Tensor& out = epilogue.out();
  if (size_of(out.dtype) != 1 || !tables) return false;
  // Within this, no product overflows or loses bits, so no NaN arises.
  const auto is_moderate = [](float scale) { return (scale > 0x1p-30f) & (scale < 0x1p30f); };
  if (!is_moderate(quant.src_scale) || !is_moderate(quant.dst_scale)) return false;
  src_scale_ = quant.src_scale, scale_ = quant.dst_scale;
  inverse_[0] = float(1 / double(scale_)), inverse_[1] = float(1 / double(scale_) - inverse_[0]);
  anchor_ = kLevelAnchor + quant.dst_zero_point;
  const float lowest_level = float(lowest_byte(out.dtype) - quant.dst_zero_point);
  const float lowest = lowest_level * scale_, highest = (lowest_level + 255) * scale_;

  const cp_step *step = problem.epilogue, *end = step + problem.step_count;
  const Tensor* bias = step < end && step->kind == CP_SUM ? &epilogue.operand(0) : nullptr;
  step += bias != nullptr;
  const auto bits_of = [&](float value) {
    return Signed(divided(broadcast(lesser(greater(value, lowest), highest))) + anchor_)[0];
  };
  lowest_ = bits_of(lowest), highest_ = bits_of(highest);
  if (step < end && Clamp::does(*step)) {
    const Clamp clamp = Clamp::of(*step++);
    lowest_ = bits_of(float(clamp.lowest)), highest_ = bits_of(float(clamp.highest));
  }
  if (step < end || (bias && bias->dtype != CP_FLOAT32)) return false;

  const int64_t pitch = channels + kLanes<float>;  // since a last vector's spare lanes read on
  float *scales = static_cast<float*>(tables), *shifts = scales + pitch;
  Integer* offsets = reinterpret_cast<Integer*>(shifts + pitch);
  store(scales + channels, Floats{}), store(shifts + channels, Floats{});
  const auto* weights_scales = static_cast<const float*>(quant.weights_scales);
  copy_run(weights_scales ? weights_scales : &quant.weights_scale, weights_scales != nullptr, scales, 1, channels);
  scales_ = scales;
  if (bias)
    copy_run(reinterpret_cast<float*>(bias->data), bias->stride[kChannel], shifts, 1, channels), shifts_ = shifts;
  if (const Tensor& whole = epilogue.integer_bias(); quant.has_integer_bias)
    copy_run(reinterpret_cast<Integer*>(whole.data), whole.stride[kChannel], offsets, 1, channels), offsets_ = offsets;
  int is_sound = true;  // a bool would keep these loops from vectors
  for (int64_t i = 0; i < channels; ++i) is_sound &= is_moderate(scales[i]);
  for (int64_t i = 0; bias && i < channels; ++i) is_sound &= __builtin_fabsf(shifts[i]) < 0x1p90f;
  return is_sound;
}

}  // namespace convprim::CP_ISA
