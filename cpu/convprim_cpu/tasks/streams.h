// Fetching from memory while a kernel works along rows.
#pragma once

#include "convprim_cpu/isa/numbers.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

// What the next planes will be read from, or these will be written to. Each vector of work asks for some of it.
struct Stream {
  const char* next;
  int64_t step, channel_pitch;  // bytes

  static Stream of(const Tensor& tensor, const Site& first, int64_t values) {
    const int64_t size = size_of(tensor.dtype);
    return {tensor.data + first.offset_in(tensor) * size, values * size, tensor.stride[kChannel] * size};
  }
  CP_INLINE void fetch(int64_t vectors) {
    const char* const end = next + vectors * step;
    for (const char* line = next; line < end; line += kLineBytes) __builtin_prefetch(line, 0, 2);
    next = end;
  }
  Stream of_channel(int64_t index, bool fetches) const { return {next + index * channel_pitch, step * fetches, 0}; }
};

// Of the image that the windows pass over, and of the other one.
struct Streams {
  Stream image, out;

  CP_INLINE void fetch(int64_t vectors) { image.fetch(vectors), out.fetch(vectors); }
  Streams of_channel(int64_t i, bool fetches) const {
    return {image.of_channel(i, fetches), out.of_channel(i, fetches)};
  }
};

}  // namespace convprim::CP_ISA
