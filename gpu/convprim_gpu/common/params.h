// Kernel parameters. Both the host library and NVRTC read this file, so it includes nothing.
#pragma once

namespace convprim {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;

// For n below 2^63, n / divisor is the high half of 2n * multiplier, shifted right.
struct Divisor {
  u64 multiplier;
  i64 divisor;
  int shift;
};

// The same for n * divisor below 2^31, with the high half of a 32-bit product.
struct SmallDivisor {
  u32 multiplier;
  int divisor;
};

// Strides are in elements, for (n, c, d, h, w).
struct DeviceTensor {
  char* data;
  i64 stride[5];
  bool takes_vectors;  // adjacent channels can be read with one aligned load of the kernel's vector width
};

struct Constant {
  double as_double;
  float as_float;
};

struct StepParams {
  DeviceTensor operand;  // with null data, every element is `value`
  Constant alpha, beta, value;
};

// See convprim_conf/problem/quant.py.
struct QuantParams {
  DeviceTensor integer_bias;    // with null data if there is none
  DeviceTensor weights_scales;  // by output channel; with null data, the one value serves
  DeviceTensor weights_zero_points;
  float src_scale, weights_scale;
  // 1 / dst_scale is dst_boost, a power of two that keeps the rest in range, times the sum of two positive floats.
  float dst_inverse[2], dst_boost;
  int src_zero_point, weights_zero_point, dst_zero_point;
};

// The host fills the longest chain, and a launch copies only as much as the kernel declares.
template <int kSteps>
struct EpilogueParams {
  QuantParams quant;
  StepParams steps[kSteps > 0 ? kSteps : 1];
};

// See convprim_conf/problem/geometry.py.
struct WindowAxis {
  i64 x_size, y_size, taps, dilation, pad;
  i64 kept_first, kept_size, padded_end;  // what a padding mode repeats, and the last place that is read, plus 1
  Divisor stride;
};

// The problem as plain loops see it.
struct PlainParams {
  DeviceTensor x, y, weights;
  WindowAxis axes[3];
  i64 batch, x_channels, y_channels;
};

// One spatial axis of cuda:simt. Pixel p and tap t of a phase read `a` at first + p * pixel_step + t * tap_step.
struct SimtAxis {
  i64 a_size, pixel_step, tap_step;
  Divisor pixels;
  Divisor taps[2];  // a phase has the first count of taps, or the second, or none
  // Backward-data has one phase per residue of the stride. The taps of a phase are `period` apart.
  Divisor phases, common, period;  // common = gcd(stride, dilation), period = stride / common
  i64 inverse;                     // of dilation / common, modulo period
};

constexpr int kSimtThreads = 256;

// See Scatter in convprim_conf/runtime/call.h.
struct ScatterParams {
  DeviceTensor indices;
  i64 rows;
  int index_bytes;
  bool is_signed;
};

// out[row, column] = sum over depth of a[row, depth] * b[depth, column], for each group and phase.
struct SimtParams {
  DeviceTensor a;
  DeviceTensor b;    // stride[0] is for the sample or channel in depth, stride[1] for the column
  DeviceTensor out;  // stride[0] is for the sample or channel in row, stride[1] for the column
  PlainParams plain;
  SimtAxis axes[3];
  i64 b_group_stride, pixel_count, depth_per_split;
  Divisor a_channels, rows, columns, row_tiles, column_tiles, phases, groups;
  int splits;
  bool out_runs_along_rows;
  void* partials;  // [split][group][phase][row][column]
  ScatterParams scatter;
};

constexpr int kDirectThreads = 128;
// A block of direct_reduce takes one sector's worth of weights, and its threads share out the parts.
constexpr int kReducedCells = 8, kReducers = 64;

// `a` is the image that windows slide over. Backward-weights reads y as `b`, and `out_size` is then y's.
struct DirectParams {
  DeviceTensor a, b, out;
  const void* weights;
  int a_size[3], out_size[3], pad[3], kept_first[3], kept_size[3];
  int a_channels, out_blocks, run_shift;
  Divisor runs[3], group_blocks, near_blocks, far_blocks;
  i64 threads;
  // Backward-weights only.
  Divisor parts;
  i64 run_count;
  int cells;
  bool accumulates;
  void* partials;
};

constexpr int kFilterThreads = 128;

struct FilterParams {
  PlainParams plain;
  Divisor tiles[3], channels;
};

constexpr int kBiasThreads = 256, kBiasRun = 4;
constexpr int kBiasWideBlock = 32, kBiasNarrowBlock = 8;  // a block's channels, with runs along channels or pixels

struct BiasGradientParams {
  DeviceTensor grad_dst, grad_bias;
  Divisor size[3];
  i64 pixels, channels, pixels_per_part;
  int parts;
  bool accumulates, runs_along_channels, loads_whole_runs;
  void* partials;  // [part][channel]
};

constexpr int kReorderAxes = 7;  // a blocked 3D array's, and one for the bytes of an element

constexpr int kReorderThreads = 256, kReorderTile = 64;

// Axis 0 is the target's fastest. When transposing, axis 1 is the source's fastest, and `count` counts tiles of those.
struct ReorderParams {
  const void* source;
  void* target;
  i64 size[kReorderAxes], source_stride[kReorderAxes], target_stride[kReorderAxes];
  Divisor count[kReorderAxes];
  i64 total;
  int rank;
  bool transposing;
};

constexpr int kWordsPerWrite = 960;  // a launch carries 4 KiB

struct WriteParams {
  u32* target;
  int count;
  u32 words[kWordsPerWrite];
};

constexpr int kReduceThreads = 256, kReduceVector = 4;

struct ReduceParams {
  PlainParams plain;
  const float* partials;
  i64 cells, part_pitch;
  Divisor channels, taps[3], filter_size;
  i64 first_tail_cell;  // of each filter; from there on there are `tail_parts`
  int parts, tail_parts, lanes_log2;
  bool accumulates;
};

constexpr int kPieceValues = 8;  // 16-bit values that move together

// See sm80/patches.py. Pitches and places count bytes of shared memory.
struct PatchAxis {
  SmallDivisor extent, strip_length;
  int step, first, gap, size, pitch;
};

struct PatchParams {
  DeviceTensor image;
  PatchAxis axes[3];
  i64 channels;
  int bundle_channels, merged_taps;
  SmallDivisor bundle_pieces;
  int sample_pitch, piece_pitch, plane_pitch;
  // A job is a piece, a w and a first line, the piece being nearest if the lanes run along the channels.
  SmallDivisor near_lanes, far_lanes;
  int lines, line_step, jobs;
  bool lanes_along_channels, has_dense_lines;
};

// See sm80/bands.py.
struct Band {
  SmallDivisor fold, patch_taps, strips;
  int hop, shift, out_size;
  int first_reach, reach_per_fold, reach_per_tap;
};

struct Sm80Params {
  PlainParams plain;
  PatchParams a;
  Band bands[3];
  Divisor boxes[3];
  SmallDivisor box[3], bundle_warps;
  Divisor column_tiles, bundle_columns, bundle_outputs, group_outputs, chunks, chunk_steps;
  i64 output_channels;
  int box_step[4];  // the number of splits, in boxes along each axis
  int splits, boxes_per_split, longer_splits;
  int box_samples, fold_volume, stage_pitch, tables;
  // Forward and backward-data only.
  DeviceTensor out;
  void* weights;
  i64 weight_steps;
  // Backward-weights only, where a chunk's steps run over a box.
  PatchParams y;
  Divisor row_tiles;
  i64 part_pitch, filter_size;
  float* partials;
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

constexpr int kMostSlide = 8;

// The columns of a tile that cuda:sm90 stores at a time.
constexpr int chunk_columns(int out_bytes, int tile_columns) { return out_bytes == 4 || tile_columns % 64 ? 32 : 64; }

struct Sm90Taps {
  int first, count, first_offset;
};

// See sm90/windows.py.
struct Sm90Axis {
  Divisor pixels, phases, filter_taps;
  int pixel_step, first_corner, tap_step, offset_step;
  int out_step, out_size;
  Sm90Taps taps[8];  // by phase
};

struct Sm90Params {
  PlainParams plain;
  DeviceTensor out;
  Sm90Axis axes[3];
  Divisor column_tiles, groups, channel_chunks;
  int pixels, a_channels, columns, tiles;
  int tiles_per_turn;  // that a block takes in a row
  int tap_count, tile_pixels;
  // With planar images, `pixels` counts each sample's plane as `padded_plane`, so that no load spans two samples.
  Divisor padded_plane;
  int plane_pixels;
  void* derived_weights;
  // Backward-weights only.
  Divisor row_tiles, tail_tiles, y_octets;
  int splits, first_tail_tile, tail_splits;
  void* y_limbs;
  i64 part_pitch;
  bool accumulates;
  float* partials;
};

// See hopper/boxes.py. Places and pitches count bytes of a stage.
struct BoxLoad {
  int slice_channels, place, sample_pitch, row_pitch[3];
};

struct BoxParams {
  PlainParams plain;
  BoxLoad image;
  Divisor slices, depth_taps, boxes[3];
  SmallDivisor jobs[3];
  int box[4], batch, rows[3], step[3], first[3], depth_dilation, out_channels;
  int box_count, job_count, splits, teams, stages, stage_bytes, loaded_bytes, strips, strip_bytes, line_pitch;
  // Forward and backward-data only.
  DeviceTensor out;
  i64 out_pitch[2];  // in bytes, along h and w
  int out_size[3], bundle_outputs;
  Divisor group_outputs;
  void* weights;
  // Backward-weights only.
  BoxLoad y;
  i64 part_pitch;
  float* partials;
};

constexpr int kMostTaps = 64, kMostPhases = 32;

// The taps of cuda:narrow, phase after phase.
struct TapTable {
  SmallDivisor phases[3];
  int count, phase_count, phase_starts[kMostPhases + 1];
  u32 places[kMostTaps];  // in the patch
  unsigned char filter_taps[kMostTaps][3];
};

}  // namespace convprim
