// The frame of backward-weights over boxes. A task sums one block of the weights over one part of the boxes. If there
// are several parts, they are then added up, always in the same order.
#pragma once

#include "convprim_cpu/tasks/box.h"

namespace convprim::CP_ISA {

// The sums are [group][panel][tap][input][output of the panel]. See also is_thin().
template <class T>
struct WeightBlock {
  Range groups, inputs, outputs;  // the last two within a group
  int64_t width, taps;
  T* sums;

  int64_t panels() const { return outputs.blocks(width); }
  T* panel(int64_t group, int64_t index) const {
    return sums + (group * panels() + index) * taps * inputs.count * width;
  }
};

// `boxes` is not empty, and the function must write every sum.
template <class T>
using BlockFunction = void (*)(const cp_cpu_plan& plan, const Call& call, const WeightBlock<T>& block, Range boxes,
                               int worker);

template <class T>
void sum_weights(const cp_cpu_plan& plan, const Call& call, BlockFunction<T> sum_block);

}  // namespace convprim::CP_ISA
