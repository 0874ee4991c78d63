// The parameters of cuda:simt.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

// One spatial axis of cuda:simt. Pixel p and tap t of a phase read `a` at first + p * pixel_step + t * tap_step.
struct SimtAxis {
  i64 a_size, pixel_step, tap_step;
  Divisor pixels;
  Divisor taps[2];  // a phase has the first count of taps, or the second, or none
  // Backward-data has one phase per residue of the stride. The taps of a phase are `period` apart.
  Divisor phases, common, period;  // common = gcd(stride, dilation), period = stride / common
  i64 inverse;                     // of dilation / common, modulo period
};

constexpr int kSimtThreads = 256, kSimtVector = 4;

// See Scatter in convprim_conf/runtime/call.h.
struct ScatterParams {
  DeviceTensor indices;
  i64 rows;
  int index_bytes;
  bool is_signed;
};

// out[row, column] = sum over depth of a[row, depth] * b[depth, column], for each group and phase.
struct SimtParams {
  PER_CALL DeviceTensor a;
  PER_CALL DeviceTensor b;    // stride[0] is for the sample or channel in depth, stride[1] for the column
  PER_CALL DeviceTensor out;  // stride[0] is for the sample or channel in row, stride[1] for the column
  PER_CALL PlainParams plain;
  SimtAxis axes[3];
  PER_CALL i64 b_group_stride;
  i64 pixel_count, depth_per_split;
  Divisor a_channels, rows, columns, row_tiles, column_tiles, phases, groups;
  int splits;
  PER_CALL bool out_runs_along_rows;
  PER_CALL void* partials;  // [split][group][phase][row][column]
  PER_CALL ScatterParams scatter;
};

}  // namespace convprim
