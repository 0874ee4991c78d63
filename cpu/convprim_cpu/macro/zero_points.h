// Words of four bytes keep their zero points, so the microkernel's sums need correcting.
#pragma once

#include "convprim_cpu/macro/segments.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/weights/zero_points.h"

namespace convprim::CP_ISA {

class ZeroPoints {
 public:
  using Lanes = Integer[kPanelWidth<Integer>];

  ZeroPoints() = default;  // for values that have lost theirs
  ZeroPoints(const cp_quant& quant, const Tensor& image, const Panels<Integer>& panels, const Integer* packed)
      : quant_(&quant),
        tap_sums_(packed + panels.values()),
        channels_(panels.groups * panels.outputs),
        tap_steps_(panels.steps),
        of_image_(image.zero_point - lowest_byte(image.dtype)),
        are_in_weights_(has_weights_zero_points(quant, channels_)) {}

  bool are_in_image() const { return of_image_ != 0; }
  bool are_in_weights() const { return are_in_weights_; }  // which only a call's own quantisation can bring

  // The bias that makes up for the image's zero point, under the taps that these pixels meet.
  void find_bias(const PixelClass& pixels, Range channels, Lanes& bias) const {
    Lanes sums = {};
    pixels.for_each_tap(tap_steps_, [&](int64_t tap) {
      const Integer* own = tap_sums_ + tap * channels_ + channels.first;
      for (int64_t i = 0; i < channels.count; ++i) sums[i] += own[i];
    });
    const Integer products = Integer(4 * pixels.loops.steps());
    for (int64_t i = 0; are_in_weights() && i < channels.count; ++i)
      sums[i] -= products * Integer(weights_zero_point(*quant_, channels.first + i));
    for (int i = 0; i < kPanelWidth<Integer>; ++i) bias[i] = -of_image_ * sums[i];
  }

  // Two steps of a panel that add up to the weights' negated zero points, since the whole may not fit a byte.
  void find_halves(Range channels, Lanes (&halves)[2]) const {
    for (int64_t i = 0; i < kPanelWidth<Integer>; ++i) {
      const int32_t whole = i < channels.count ? weights_zero_point(*quant_, channels.first + i) : 0;
      halves[0][i] = uint8_t(-whole / 2) * 0x01010101u, halves[1][i] = uint8_t(whole / 2 - whole) * 0x01010101u;
    }
  }

 private:
  const cp_quant* quant_ = nullptr;
  const Integer* tap_sums_ = nullptr;  // see pack_panels
  int64_t channels_ = 0, tap_steps_ = 0;
  Integer of_image_ = 0;  // once its bytes are unsigned
  bool are_in_weights_ = false;
};

}  // namespace convprim::CP_ISA
