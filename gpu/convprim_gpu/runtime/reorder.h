// The parameters of reorder.cu.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

constexpr int kReorderAxes = 9;  // those of a 3D image's patches, and one for the bytes of an element

constexpr int kReorderThreads = 256, kReorderTile = 64;
constexpr int kUnitsInFlight = 4;  // for each thread, when not transposing

// Axis 0 is the target's fastest. When transposing, axis 1 is the source's fastest, and `count` counts tiles of those.
struct ReorderParams {
  const void* source;
  void* target;
  i64 size[kReorderAxes], source_stride[kReorderAxes], target_stride[kReorderAxes];
  i64 source_size[kReorderAxes];  // past it, the target gets zeros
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

}  // namespace convprim
