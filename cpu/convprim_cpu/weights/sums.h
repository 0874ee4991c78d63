// The frame of backward-weights over boxes. A task sums one block of the weights over one part of the boxes. If there
// are several parts, they are then added up, always in the same order.
#pragma once

#include "convprim_cpu/tasks/sweep.h"

namespace convprim::CP_ISA {

// The sums are [group][panel][tap][input][output of the panel]. See also is_thin().
template <class T>
struct WeightBlock {
  Range groups, inputs, outputs;  // the last two within a group
  int64_t width, taps;
  T* sums;
  bool is_in_place = false;  // the sums go straight into the weights instead

  int64_t panels() const { return outputs.blocks(width); }
  T* panel(int64_t group, int64_t index) const {
    return sums + (group * panels() + index) * taps * inputs.count * width;
  }
  int64_t values() const { return panel(groups.count, 0) - sums; }
  void clear() const { __builtin_memset(sums, 0, values() * sizeof(T)); }
};

// What a task works with, apart from its block.
struct WeightTask {
  const cp_boxed_conf& conf;
  const Call& call;
  const Sweep& sweep;
  const BoxGrid& boxes;
  int worker;

  template <class T>
  T* buffer(cp_region region) const {
    return call.region<T>(region, worker);
  }
};

// The whole pass, around an implementation's sum of one block.
template <class T>
struct WeightSums {
  // `boxes` is not empty, and the function must write every sum.
  void (*sum_block)(const WeightTask& task, const WeightBlock<T>& block, Range boxes);
  bool can_sum_in_place = false;

  void operator()(const cp_boxed_conf& conf, const Call& call) const;
};

}  // namespace convprim::CP_ISA
