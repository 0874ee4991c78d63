// ConvBoxedConf of method.py, as the kernels take it. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/abi.h"

// See micro/microkernel.h.
typedef enum {
  CP_BROADCAST,
  CP_LANEWISE,
  CP_DOT,
  CP_SHUFFLED,
  CP_SHUFFLED_WEIGHTS,
  CP_REPEATED,
  CP_REPEATED_WEIGHTS
} cp_form;
typedef enum { CP_IN_PLACE, CP_CLIPPED, CP_PADDED } cp_copy;
typedef enum { CP_VECTORS, CP_AMX, CP_STAND_IN } cp_unit;  // that multiplies

typedef struct {
  cp_form form;
  cp_copy copy;
  cp_unit tile_unit;
  int threads, has_strips[3], word_values, run_pixels, run_axis, line_taps, halo_rows;
  int looks_ahead, fetches_panels, y_in_place, skips_padding, bfloat16_in_place, sums_squares;
  int64_t box[4], piece[2], group_block, input_block, output_block, parts;
  int64_t patch_pitch, staged_pitch, staged_panels, inner_panels, sections, panel_width, walk_rows, carried_pixels;
  cp_region classes, rows, patch, replicas, y_patch, transformed, products, staged, sums, totals, tables, weights;
} cp_boxed_conf;
