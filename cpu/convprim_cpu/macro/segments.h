// Sorts a box's pixels into classes that meet the same taps, so that no sum is padded with zeros.
#pragma once

#include "convprim_cpu/micro/tiles.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

// The pixels that the microkernel reads: the image itself, or a patch of it.
struct Source {
  Pitches pitches;
  int64_t first_sample, first[3];  // at offset 0
  Range available[3];
  int has_strips[3];

  Source(const Sweep& sweep, const Tensor& image);
  Source(const Patch& patch, int64_t pixel_pitch, const int (&has_strips)[3]);
};

struct PixelClass {
  Loops loops;  // a step of the panel counts as 1
  int64_t first_step, first_row, rows;
};

constexpr int kClassBytes = 120;
static_assert(sizeof(PixelClass) == kClassBytes);

// `channels` is the loop within a tap. Returns how many classes there are.
int64_t list_classes(const Sweep& sweep, const Box& box, const Source& source, const Pitches& out, const Loop& channels,
                     PixelClass* classes, Row* rows);

}  // namespace convprim::CP_ISA
