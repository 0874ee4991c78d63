// The parameters of cuda:sm90.
#pragma once

#include "convprim_gpu/hopper/params.h"

namespace convprim {

constexpr int kSlabRows = 64;  // of one wgmma
constexpr int kWholeLineBytes = 128, kInstructionBytes = 32, kTapsPerSlide = 3, kMostSlide = 8;

enum class Store { by_tma, by_lines, by_runs, by_planes, by_element };

struct Sm90Taps {
  int first, number, first_offset;
};

// See windows.py.
struct Sm90Axis {
  Divisor pixels, phases, filter_taps;
  int pixel_step, first_corner, tap_step, offset_step;
  int out_step, out_size;
  Sm90Taps taps[kMostMapStride];  // by phase
};

struct Sm90Params {
  PER_CALL PlainParams plain;
  PER_CALL DeviceTensor out;
  PER_CALL int out_run;                    // the pixels that by_planes stores at once
  PER_CALL bool a_is_matrix, b_is_matrix;  // an image's map has a row for each pixel, and no windows
  Sm90Axis axes[3];
  Divisor column_tiles, groups, channel_chunks;
  int pixels, a_channels, columns, tiles;
  int tiles_per_turn;  // that a block takes in a row
  int tap_count, tile_pixels;
  int last_columns;       // those of the last tile, whose weights have a map of their own
  int last_instructions;  // those of a tap's last chunk that hold any channels
  int laps;               // see schedules.py
  // With planar images, `pixels` counts each sample's plane as `padded_plane`, so that no TMA load spans two samples.
  Divisor padded_plane;
  int plane_pixels;
  PER_CALL void* derived_weights;
  // Backward-weights only.
  Divisor row_tiles, tail_tiles, y_octets;
  int splits, first_tail_tile, tail_splits;
  PER_CALL void* y_limbs;
  i64 part_pitch;
  bool accumulate;
  PER_CALL float* partials;
};

#ifndef __CUDACC_RTC__
struct Sm90Conf {
  Sm90Params params;
  void* split_ahead;
  cp_region y_limbs;
  Store store;
  int limbs, depth, rank, rows, columns, copy_bytes;
  bool is_pointwise, slides, planar, rounds_to_tf32;
  bool reads_unpadded_weights;  // in place, if the caller's are dense and have their inputs last
  i64 first_tail_cell;
  int64_t patch_steps[4];  // see patches.py; zeros if the layer runs as it is
};
#endif

// Python reads no further.

// The columns of a tile that are stored at a time.
constexpr int chunk_columns(int out_bytes, int tile_columns) { return out_bytes == 4 || tile_columns % 64 ? 32 : 64; }

}  // namespace convprim
