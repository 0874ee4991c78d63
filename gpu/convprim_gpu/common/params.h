// What the parameters of all kernels are made of. Python, the host compiler and NVRTC all read each params.h.
#pragma once

#define PER_CALL  // marks the fields that a launcher fills; the builder has filled the others

namespace convprim {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;

// For n below 2^63, n / divisor is the high half of 2n * multiplier, shifted right.
struct Divisor {
  u64 multiplier;
  i64 divisor;
  int shift;
};

// The same for n * divisor below 2^31, with the high half of a 32-bit product.
struct SmallDivisor {
  u32 multiplier;
  int divisor;
};

// Strides are in elements, for (n, c, d, h, w).
struct DeviceTensor {
  char* data;
  i64 stride[5];
  bool takes_vectors;  // adjacent channels can be read with one aligned load of the kernel's vector width
};

// See convprim_conf/problem/geometry.py.
struct WindowAxis {
  i64 x_size, y_size, taps, dilation, pad;
  i64 kept_first, kept_size, padded_end;  // what a padding mode repeats, and the last place that is read, plus 1
  Divisor stride;
};

// The problem as plain loops see it.
struct PlainParams {
  DeviceTensor x, y, weights;
  WindowAxis axes[3];
  i64 batch, x_channels, y_channels;
};

constexpr int kPieceValues = 8, kPieceBytes = 16;  // 16-bit values that move together

// Python reads no further.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Constant {
  double as_double;
  float as_float;
};

struct StepParams {
  DeviceTensor operand;  // with null data, every element is `value`
  Constant alpha, beta, value;
};

// See convprim_conf/problem/quant.py.
struct QuantParams {
  DeviceTensor integer_bias;    // with null data if there is none
  DeviceTensor weights_scales;  // by output channel; with null data, the one value serves
  DeviceTensor weights_zero_points;
  float src_scale, weights_scale;
  // 1 / dst_scale is dst_boost, a power of two that keeps the rest in range, times the sum of two positive floats.
  float dst_inverse[2], dst_boost;
  int src_zero_point, weights_zero_point, dst_zero_point;
};

// The host fills the longest chain, and a launch copies only as much as the kernel declares.
template <int kSteps>
struct EpilogueParams {
  QuantParams quant;
  StepParams steps[kSteps > 0 ? kSteps : 1];
};

}  // namespace convprim
