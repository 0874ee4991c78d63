// Stencils to apply to an array. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/abi.h"

typedef enum { CP_SEQUENTIAL, CP_SYMMETRIC_PAIRS, CP_ANTISYMMETRIC_PAIRS, CP_RUNNING_MEAN } cp_summation;

// See convprim.Stencil. A running mean has no terms, and its window is `before` + 1 + `after` values long.
typedef struct {
  cp_summation summation;
  cp_padding_mode padding_mode;
  double padding_value;  // stands in for CP_ZEROS's zero
  int64_t axis_count, term_count;
  const int64_t *axes, *before, *after;
  const int64_t* offsets;  // [term][axis]
  const double* weights;
} cp_stencil;

typedef struct {
  char* data;
  int type;  // NumPy's letter
  int64_t value_bytes;
  const int64_t* strides;  // in bytes; null if C-contiguous
} cp_array;

// See convprim.StencilFilter. Only a chain's first stencil has more than one axis.
typedef struct {
  int64_t chain_count;
  const int64_t* chain_lengths;
  const cp_stencil* const* stencils;  // chain after chain
  int is_magnitude;
} cp_stencil_filter;

// src and dst are apart. They may instead be the same elements, for one chain whose stencils have one axis each.
typedef struct {
  const cp_stencil_filter* filter;
  int64_t rank;
  const int64_t* shape;
  cp_array src, dst;
  char* spare;  // C-contiguous, and like dst otherwise; a chain after the first keeps its passes there
  char* scratch;
  int64_t scratch_bytes;  // if that is too little, the kernel only raises it to what it needs
} cp_stencil_job;
