// The C interface of libconvprim_cpu. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/call.h"

extern "C" {

typedef enum { CP_GENERIC, CP_AVX2, CP_AVX512 } cp_isa;
typedef enum { CP_GEMM, CP_DIRECT, CP_SLIDING, CP_WINOGRAD, CP_ROWS } cp_cpu_impl;

// See convprim_conf/planning/gemm_conf.py.
typedef struct {
  int64_t pixels, y_channels, columns, x_box[4], x_channels;
} cp_gemm_blocks;

typedef struct {
  int64_t group_threads, batch_threads, space_threads;
} cp_balance;

typedef struct {
  int uses_blas, is_pointwise, inner_threading, pixels_first, blocks_span_samples;
  cp_gemm_blocks blocks;
  cp_balance balance;
  cp_region columns, y_block, a_block, accumulator, totals, weights, weights_block;
} cp_gemm_conf;

// See micro/microkernel.h.
typedef enum {
  CP_BROADCAST,
  CP_LANEWISE,
  CP_DOT,
  CP_CROSSED,
  CP_CROSSED_WEIGHTS,
  CP_REPEATED,
  CP_REPEATED_WEIGHTS
} cp_form;
typedef enum { CP_IN_PLACE, CP_CLIPPED, CP_PADDED } cp_copy;

// See ConvBoxedConf in tasks/method.py.
typedef struct {
  cp_form form;
  cp_copy copy;
  int has_strips[3], word_values, looks_ahead, has_nine_taps, x_in_place, y_in_place;
  int64_t box[4], group_block, input_block, output_block, parts;
  int64_t patch_pitch, staged_pitch, staged_panels, inner_panels, sections, panel_width;
  // cpu:winograd keeps its transformed image in `spread`.
  cp_region classes, rows, patch, spread, y_patch, products, staged, sums, totals, tables, weights;
} cp_boxed_conf;

typedef struct {
  cp_problem problem;
  cp_cpu_impl impl;
  cp_isa isa;
  int threads;
  int64_t bias_parts;  // 0 if there is no bias gradient
  cp_region bias_sums;
  cp_gemm_conf gemm;
  cp_boxed_conf boxed;
} cp_cpu_plan;

// A CBLAS.
typedef struct {
  void* gemms[4];  // s, d, c and z
  int has_64_bit_sizes;
  void *get_threads, *set_threads;  // without a getter, the setter returns the previous count
  int threads_are_per_caller;
} cp_blas;

CP_EXPORT cp_isa cp_cpu_best_isa(void);
CP_EXPORT int cp_cpu_has_vnni(void);
CP_EXPORT int64_t cp_cpu_l2_bytes(void);
CP_EXPORT int cp_cpu_get_threads(void);
CP_EXPORT void cp_cpu_set_threads(int count);
CP_EXPORT void cp_cpu_use_blas(const cp_blas* blas);

CP_EXPORT void cp_cpu_pack(const cp_cpu_plan* plan, void* weights, const cp_access* access, void* packed);
CP_EXPORT cp_status cp_cpu_execute(const cp_cpu_plan* plan, const cp_access* access, void* const* data, int packed,
                                   void* scratch, int64_t scratch_bytes, uintptr_t unused_stream);
// After CP_INTERRUPTED, and with the GIL: sets the exception that the signal handler raised.
CP_EXPORT void cp_cpu_raise_interrupt(void);

}  // extern "C"
