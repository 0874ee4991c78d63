// The problem as both native libraries take it. The C++ compiler and cffi both read this file.
#pragma once
#include <stdint.h>

#include "convprim_conf/problem/dtypes.h"

typedef enum { CP_FORWARD, CP_BACKWARD_DATA, CP_BACKWARD_WEIGHTS } cp_pass;
typedef enum { CP_ZEROS, CP_REFLECT, CP_SYMMETRIC, CP_EDGE, CP_WRAP } cp_padding_mode;

// clang-format off
typedef enum {
  CP_RELU, CP_LEAKY_RELU, CP_CLIP, CP_LINEAR, CP_SIGMOID, CP_TANH, CP_GELU, CP_GELU_TANH, CP_SILU, CP_ELU, CP_SOFTPLUS,
  CP_MISH, CP_HARDSWISH, CP_HARDSIGMOID, CP_ABS, CP_EXP, CP_LOG, CP_SQRT, CP_SQUARE, CP_POW, CP_ROUND,
  CP_ADD, CP_SUB, CP_MUL, CP_DIV, CP_MAXIMUM, CP_MINIMUM, CP_PRELU,
  CP_SUM  // adds its operand as it is: the bias, or the output when accumulating
} cp_post_op_kind;
// clang-format on

typedef enum {
  CP_OK,
  CP_NEEDS_CHECKS,  // arrays passed as dense are misaligned or overlap; nothing was written
  CP_FAILED,
  CP_OUT_OF_MEMORY,
  CP_INTERRUPTED
} cp_status;

enum { CP_SRC, CP_WEIGHTS, CP_DST, CP_BIAS, CP_MAX_STEPS = 33, CP_MAX_SLOTS = 37 };

// Sizes that Python books memory by, and that native code relies on.
typedef enum {
  CP_SCRATCH_ALIGNMENT = 128,
  CP_CUDA_ALIGNMENT = 16  // of arrays that CUDA kernels take as dense
} cp_size;

// See geometry.py.
typedef struct {
  int64_t batch, groups, x_channels, y_channels;
  int64_t x_size[3], y_size[3], taps[3], stride[3], dilation[3], pad[3];
  cp_padding_mode padding_mode;
  int64_t kept_first[3], kept_size[3];
} cp_geometry;

// Element (n, c, d, h, w) is at origin + the dot product with stride, counted in elements.
typedef struct {
  int64_t origin;
  int64_t stride[5];
  double value;                  // of every element, for a slot that has no memory
  int element_bytes, is_signed;  // for scatter's indices, which may be of any integer type
} cp_access;

typedef struct {
  cp_dtype dtype;
  int written, may_be_out, conjugated;
  int64_t bytes;
  cp_access dense;
} cp_slot;

typedef struct {
  cp_post_op_kind kind;
  int slot;  // of the operand, or -1
  double alpha, beta;
} cp_step;

// See quant.py.
typedef struct {
  float src_scale, weights_scale, dst_scale;
  int32_t src_zero_point, weights_zero_point, dst_zero_point;
  const void *weights_scales, *weights_zero_points;  // by output channel; if null, the one value serves
  int has_integer_bias;
} cp_quant;

typedef struct {
  cp_geometry geometry;
  cp_pass pass;  // over the geometry
  int transposed, accumulate;
  int64_t scatter_rows;  // -1 unless CP_DST is (rows, channels), and the last slot has each pixel's row
  cp_quant quant;
  int slot_count, step_count;
  cp_slot slots[CP_MAX_SLOTS];
  cp_step epilogue[CP_MAX_STEPS];
} cp_problem;

// Where a scratch region starts, or -1 if the planner did not book it, and how far apart its copies are.
typedef struct {
  int64_t offset, pitch;
} cp_region;
