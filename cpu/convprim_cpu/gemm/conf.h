// ConvGemmConf as the kernels take it. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/abi.h"

typedef struct {
  int64_t pixels, y_channels, columns, x_box[4], x_channels;
} cp_gemm_blocks;

typedef struct {
  int64_t group_threads, batch_threads, space_threads;
} cp_balance;

typedef struct {
  int threads, uses_blas, inner_threading, pixels_first, blocks_span_samples, looks_ahead;
  cp_gemm_blocks blocks;
  cp_balance balance;
  cp_region columns, y_block, a_block, accumulator, totals, weights, weights_block;
} cp_gemm_conf;
