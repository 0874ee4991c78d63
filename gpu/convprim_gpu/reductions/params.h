// The parameters of the reductions.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

constexpr int kBiasThreads = 256, kBiasRun = 4;
constexpr int kBiasWideBlock = 32, kBiasNarrowBlock = 8;  // a block's channels, with runs along channels or pixels

struct BiasGradientParams {
  DeviceTensor grad_dst, grad_bias;
  Divisor size[3], plane;
  i64 pixel_stride;  // within a plane, under `loads_whole_runs`
  i64 pixels, channels, pixels_per_part;
  int parts;
  bool accumulates, runs_along_channels, loads_whole_runs;
  void* partials;  // [part][channel]
};

constexpr int kReduceThreads = 256, kReduceVector = 4, kPartsInFlight = 8;

// Partial sums, as [part][cell].
struct Parts {
  const void* data;
  i64 cells, pitch;
  int count;
  int lanes_log2 = 0;  // of a block, which `launch_reduction` chooses
};

struct ReduceParams {
  PlainParams plain;
  Divisor channels, taps[3], filter_size;
  i64 first_tail_cell;  // of each filter; from there on there are `tail_parts`
  int tail_parts;
  bool accumulates;
};

}  // namespace convprim
