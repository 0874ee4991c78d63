// The problem as both native libraries take it. The C++ compiler and cffi both read this file.
#pragma once
#include <stdint.h>

typedef enum { CP_FLOAT64, CP_FLOAT32, CP_FLOAT16, CP_BFLOAT16 } cp_dtype;
typedef enum { CP_FORWARD, CP_BACKWARD_DATA, CP_BACKWARD_WEIGHTS } cp_pass;
typedef enum { CP_RELU, CP_CLIP, CP_LINEAR, CP_ADD } cp_post_op_kind;

typedef enum {
  CP_OK,
  CP_NEEDS_CHECKS,  // arrays passed as dense are misaligned or overlap; nothing was written
  CP_FAILED,
  CP_OUT_OF_MEMORY
} cp_status;

enum { CP_SRC, CP_WEIGHTS, CP_DST, CP_BIAS, CP_MAX_STEPS = 33, CP_MAX_SLOTS = 36, CP_SCRATCH_ALIGNMENT = 128 };

// See geometry.py.
typedef struct {
  int64_t batch, groups, x_channels, y_channels;
  int64_t x_size[3], y_size[3], taps[3], stride[3], dilation[3], pad[3];
} cp_geometry;

// Element (n, c, d, h, w) is at origin + the dot product with stride, counted in elements.
typedef struct {
  int64_t origin;
  int64_t stride[5];
  double value;  // of every element, for a slot that has no memory
} cp_access;

typedef struct {
  cp_dtype dtype;
  int written, may_be_out;
  int64_t bytes;
  cp_access dense;
} cp_slot;

typedef struct {
  cp_post_op_kind kind;
  int slot;  // of the operand, or -1
  double alpha, beta;
} cp_step;

typedef struct {
  cp_geometry geometry;
  cp_pass pass;  // over the geometry
  int transposed;
  cp_dtype wide;
  int slot_count, step_count;
  cp_slot slots[CP_MAX_SLOTS];
  cp_step epilogue[CP_MAX_STEPS];
} cp_problem;

// Where a scratch region starts, or -1 if the planner did not book it.
typedef struct {
  int64_t offset, bytes;
} cp_region;
