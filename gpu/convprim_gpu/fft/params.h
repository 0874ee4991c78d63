// The parameters of cuda:fft.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

constexpr int kFftThreads = 256, kFftValues = 4;  // the second is for each thread

// A unit is one block of one group of one sample, with all its channels. A chunk of units is transformed at once, and
// scratch holds it behind the filters, as [channel][unit][point].
// Each block's spectrum takes its place, so a real block's rows are padded.
struct FftParams {
  PER_CALL PlainParams plain;
  PER_CALL char *values, *filters;
  PER_CALL i64 first_unit;
  i64 units, chunk, length[3];
  Divisor room[3], kept[3], tiles[3], groups;      // on each axis: a block in scratch, its results, and their number
  Divisor room_parts, kept_parts, spectrum_parts;  // the thread blocks for each
  i64 spectrum;                                    // the points in one
  double scale;                                    // which undoes the growth in two transforms
};

#ifndef __CUDACC_RTC__
struct FftPlan {
  FftParams params;
  void *fill_filters, *fill_blocks, *multiply;  // kernels
  void *first, *forward, *inverse;              // see transforms.h; the first takes the filters with the first chunk
  cp_region spectra, work;
  i64 filter_bytes;
};
#endif

}  // namespace convprim
