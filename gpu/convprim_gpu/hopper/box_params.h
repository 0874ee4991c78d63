// The parameters of box_ring.cuh.
#pragma once

#include "convprim_gpu/hopper/params.h"

namespace convprim {

constexpr int kStageAlignment = 1024;
constexpr int kHeaderBytes = 1536;  // barriers, a line of zeros, and room to align the stages

// See boxes.py. Places and pitches count bytes of a stage.
struct BoxLoad {
  int slice_channels, place, sample_pitch, row_pitch[3];
};

struct BoxParams {
  PER_CALL PlainParams plain;
  BoxLoad image;
  Divisor slices, depth_taps, boxes[3];
  SmallDivisor jobs[3];
  int box[4], batch, rows[3], step[3], first[3], depth_dilation, out_channels;
  int box_count, job_count, splits, teams, stages, stage_bytes, loaded_bytes, strips, strip_bytes, line_pitch;
  // Forward and backward-data only.
  PER_CALL DeviceTensor out;
  PER_CALL i64 out_pitch[2];  // in bytes, along h and w
  int out_size[3], bundle_outputs;
  Divisor group_outputs;
  PER_CALL void* weights;
  // Backward-weights only.
  BoxLoad y;
  i64 part_pitch;
  PER_CALL float* partials;
};

struct BoxMap {
  int line_channels, strips, extents[3];
};

struct BoxConf {
  BoxParams params;
  BoxMap image_load, y_load;
  int out_vector;
  bool swizzles;
};

}  // namespace convprim
