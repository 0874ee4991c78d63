// Kernel parameters. Both the host library and NVRTC read this file, so it includes nothing.
#pragma once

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

// Strides are in elements, for (n, c, d, h, w).
struct DeviceTensor {
  char* data;
  i64 stride[5];
  bool takes_vectors;  // adjacent channels can be read with one aligned load of the kernel's vector width
};

struct Constant {
  double as_double;
  float as_float;
};

struct StepParams {
  DeviceTensor operand;  // with null data, every element is `value`
  Constant alpha, beta, value;
};

// See conf/quant.py.
struct QuantParams {
  DeviceTensor integer_bias;    // with null data if there is none
  const float* weights_scales;  // by output channel; if null, the one value serves
  const int* weights_zero_points;
  float src_scale, weights_scale, dst_scale;
  int src_zero_point, weights_zero_point, dst_zero_point;
};

// The host fills the longest chain, and a launch copies only as much as the kernel declares.
template <int kSteps>
struct EpilogueParams {
  QuantParams quant;
  StepParams steps[kSteps > 0 ? kSteps : 1];
};

// One spatial axis of cuda:simt. Pixel p and tap t of a phase read `a` at first + p * pixel_step + t * tap_step.
struct SimtAxis {
  i64 a_size, out_size, pad, dilation, filter_taps;
  i64 pixel_step, tap_step;
  i64 kept_first, kept_size, padded_end;  // what a padding mode repeats, and the last place that is read, plus 1
  Divisor pixels;
  Divisor taps[2];  // a phase has the first count of taps, or the second, or none
  // Backward-data has one phase per residue of the stride. The taps of a phase are `period` apart.
  Divisor phases, stride, common, period;  // common = gcd(stride, dilation), period = stride / common
  i64 inverse;                             // of dilation / common, modulo period
};

// out[row, column] = sum over depth of a[row, depth] * b[depth, column], for each group and phase.
struct SimtParams {
  DeviceTensor a;
  DeviceTensor b;    // stride[0] is for the sample or channel in depth, stride[1] for the column
  DeviceTensor out;  // stride[0] is for the sample or channel in row, stride[1] for the column
  SimtAxis axes[3];
  i64 b_group_stride, pixel_count, depth_per_split;
  Divisor a_channels, rows, columns, row_tiles, column_tiles, phases, groups;
  int splits;
  bool out_runs_along_rows;
  void* partials;  // [split][group][phase][row][column]
};

// `a` is the image that windows slide over. Backward-weights reads y as `b`, and `out_size` is then y's.
struct DirectParams {
  DeviceTensor a, b, out;
  const void* weights;
  int a_size[3], out_size[3], pad[3];
  int a_channels, out_blocks, run_shift;
  Divisor runs[3], group_blocks, near_blocks, far_blocks;
  i64 threads;
  // Backward-weights only.
  Divisor parts;
  i64 run_count;
  int cells;
  bool accumulates;
  void* partials;
};

struct BiasGradientParams {
  DeviceTensor grad_dst, grad_bias;
  Divisor size[3];
  i64 pixels, channels, pixels_per_part;
  int parts;
  bool accumulates;
  int block_channels;  // 32 with lanes along the channels, or 8 with lanes along the pixels
  void* partials;      // [part][channel]
};

constexpr int kReorderAxes = 7;  // a blocked 3D array's, and one for the bytes of an element

// Axis 0 is the target's fastest. When transposing, axis 1 is the source's fastest, and `count` counts tiles of those.
struct ReorderParams {
  const void* source;
  void* target;
  i64 size[kReorderAxes], source_stride[kReorderAxes], target_stride[kReorderAxes];
  Divisor count[kReorderAxes];
  i64 total;
  int rank;
  bool transposing;
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Sm90Taps {
  int first, count, first_offset;
};

// See conf/tma_windows.py.
struct Sm90Axis {
  Divisor pixels, phases, filter_taps;
  int pixel_step, first_corner, tap_step, offset_step;
  int out_step, out_size;  // where there are phases
  Sm90Taps taps[8];        // by phase
};

struct Sm90Params {
  DeviceTensor out;
  Sm90Axis axes[3];
  Divisor column_tiles, groups, phases, channel_chunks;
  int pixels, a_channels, columns, tiles;
  // Backward-weights only.
  Divisor row_tiles, filter_channels;
  int tap_count, splits, steps_per_split;
  bool accumulates;
  float* partials;
};

}  // namespace convprim
