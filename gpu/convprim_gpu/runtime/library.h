// The C interface of libconvprim_cuda. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/call.h"

extern "C" {

typedef uintptr_t cp_stream;

typedef struct {
  void* context;
  cp_stream own_stream;
  char name[256];
  int major, minor, multiprocessors, shared_bytes, clock_khz, memory_clock_khz, memory_bus_bits;
} cp_cuda_device;

typedef struct {
  int is_capturing;
  // Unless it is capturing. A handle won't do: the driver reuses them, and 2 is another stream in each thread.
  unsigned long long id;
} cp_stream_state;

// The kernels of reorder.cu. The copies are for units of 1, 2, 4 and 8 bytes.
typedef struct {
  void *by_unit[4], *write_words;
} cp_reorder_kernels;

typedef enum { CP_SIMT, CP_SM80, CP_SM90, CP_CUDA_DIRECT, CP_CUDA_DEPTHWISE, CP_NARROW, CP_FILTER } cp_cuda_impl;

// See ConvSimtConf in simt/planner.py.
typedef struct {
  void *gemm, *reduce;
  int64_t tile_rows, tile_columns, splits, depth_per_split;
  cp_region partials;
} cp_simt_conf;

// See sm80/bands.py.
typedef struct {
  int pixels, step, first, gap, taps, fold, shift, first_reach, reach_per_fold, reach_per_tap;
} cp_band;

// See sm80/patches.py.
typedef struct {
  int strips[3], strip_lengths[3], merged_taps, bundle_pieces, pitches[4], piece_pitch, plane_pitch;
} cp_patch;

// See ConvSm80Conf in sm80/planner.py.
typedef struct {
  void *gemm, *reduce;
  cp_band bands[3];
  cp_patch patch, y_patch;
  int box[4], bundle_groups, block_bundles, out_vector;
  int warp_columns, column_warps, depth_warps, threads, stage_bytes, tables, shared_bytes, splits;
  int64_t bundle_columns, column_tiles, row_tiles, chunks, chunk_steps, blocks;
  cp_region partials;
} cp_sm80_conf;

// See sm90/windows.py.
typedef struct {
  int first, number, first_offset;
} cp_sm90_taps;

typedef struct {
  int pixels, pixel_step, first_corner, tap_step, offset_step, phases;
  cp_sm90_taps taps[8];
} cp_sm90_axis;

typedef enum { CP_BY_TMA, CP_BY_LINES, CP_BY_PLANES, CP_BY_ELEMENT } cp_sm90_store;

// See ConvSm90Conf in sm90/planner.py.
typedef struct {
  void *gemm, *reduce, *split_ahead;
  cp_sm90_axis axes[3];
  cp_sm90_store store;
  int limbs, rounds_to_tf32, stage_depth, spatial_axes, tile_rows, tile_columns, tiles, tiles_per_turn, threads, blocks,
      shared_bytes, splits, tail_row_tiles, tail_splits;
  int slide;         // how far the taps along w reach into one load, or 0
  int padded_plane;  // a sample's pixels in whole loads, or 0 unless the images are read as planes
  cp_region x, y, y_limbs, partials;
} cp_sm90_conf;

// See ConvCudaDirectConf in direct/planner.py.
typedef struct {
  void *sums, *reduce;
  int in_vector, out_vector, run_shift;
  int64_t runs[3], near_blocks, threads, parts;
  cp_region partials;
} cp_cuda_direct_conf;

// See ConvFilterConf in filter/planner.py.
typedef struct {
  void* sums;
  int64_t tiles[3];
} cp_filter_conf;

// See hopper/boxes.py.
typedef struct {
  int rows, step, first;
} cp_window;

typedef struct {
  int slice_channels, line_channels, strips, extents[3], strip_bytes;
} cp_box_load;

typedef struct {
  void *sums, *reduce;
  cp_window windows[3];
  cp_box_load image_load, y_load;
  int box[4], job[3], slices, depth_taps, splits, teams, stages, stage_bytes, threads, shared_bytes;
  int out_vector, bundle_outputs, bundle_columns;
  cp_region x, y, partials;
} cp_boxes_conf;

// See reductions/bias_gradient.py.
typedef struct {
  void *partials, *total;
  int parts;  // 0 if there is no bias gradient
  cp_region bias_sums;
} cp_bias_conf;

typedef struct {
  cp_problem problem;
  cp_cuda_impl impl;
  void* context;
  cp_reorder_kernels reorder;
  int64_t packed_stride[5], packed_group_stride;  // of packed weights, which keep their type
  cp_region weights;
  // What a kernel makes of the weights. In packed weights it follows the copy, at `derived_offset`.
  void* derive;
  int64_t derived_offset;
  cp_region derived;
  cp_bias_conf bias;
  cp_simt_conf simt;
  cp_sm80_conf sm80;
  cp_sm90_conf sm90;
  cp_cuda_direct_conf cuda_direct;
  cp_filter_conf filter;
  cp_boxes_conf boxes;
} cp_cuda_plan;

// Why this thread's last call failed.
CP_EXPORT const char* cp_cuda_error(void);

CP_EXPORT cp_status cp_cuda_start(int* device_count, int* driver_version);
CP_EXPORT cp_status cp_cuda_current_device(int* ordinal);
CP_EXPORT cp_status cp_cuda_open(int ordinal, cp_cuda_device* device);
CP_EXPORT cp_status cp_cuda_load(void* context, const void* image, void** module);
CP_EXPORT cp_status cp_cuda_function(void* context, void* module, const char* name, int shared_bytes, void** function);

CP_EXPORT cp_status cp_cuda_allocate(void* context, int64_t bytes, void** memory);
CP_EXPORT cp_status cp_cuda_free(void* context, void* memory);
// In the order of the stream, which a graph can capture.
CP_EXPORT cp_status cp_cuda_allocate_on(void* context, cp_stream stream, int64_t bytes, void** memory);
CP_EXPORT cp_status cp_cuda_free_on(void* context, cp_stream stream, void* memory);

CP_EXPORT cp_status cp_cuda_synchronize(void* context, cp_stream stream);
CP_EXPORT cp_status cp_cuda_stream_state(void* context, cp_stream stream, cp_stream_state* state);
CP_EXPORT cp_status cp_cuda_order(void* context, cp_stream first, cp_stream then);
// Gives null for a stream that is capturing.
CP_EXPORT cp_status cp_cuda_record_event(void* context, cp_stream stream, void** event);
CP_EXPORT int cp_cuda_is_pending(void* context, void* event);
CP_EXPORT cp_status cp_cuda_await_event(void* context, void* event);
CP_EXPORT cp_status cp_cuda_destroy_event(void* context, void* event);

// Between the host and the device, either way. Returns when the copy is complete.
CP_EXPORT cp_status cp_cuda_transfer(void* context, uintptr_t source, uintptr_t target, int64_t bytes,
                                     cp_stream stream);
// From the host, by launches that a graph can capture.
CP_EXPORT cp_status cp_cuda_write(void* context, const cp_reorder_kernels* kernels, const uint32_t* words,
                                  int64_t count, uintptr_t target, cp_stream stream);
// On the device, with up to six axes and strides in bytes.
CP_EXPORT cp_status cp_cuda_copy(void* context, const cp_reorder_kernels* kernels, int rank, const int64_t* shape,
                                 int64_t element_bytes, uintptr_t source, const int64_t* source_strides,
                                 uintptr_t target, const int64_t* target_strides, cp_stream stream);

CP_EXPORT cp_status cp_cuda_pack(const cp_cuda_plan* plan, void* weights, const cp_access* access, void* packed,
                                 cp_stream stream);
CP_EXPORT cp_status cp_cuda_execute(const cp_cuda_plan* plan, const cp_access* access, void* const* data, int packed,
                                    void* scratch, int64_t scratch_bytes, cp_stream stream);

}  // extern "C"
