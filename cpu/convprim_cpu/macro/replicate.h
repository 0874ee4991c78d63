// Replicates the inputs of narrow groups, so that each output finds its own in its lane.
#pragma once

#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

// Gives each of these outputs a lane of its own. `plain` holds inputs_for() them in one slab, with a vector to spare at
// its end, and each input of a group gets its own slabs in `lanes`, `input_pitch` after the last.
template <class T>
void replicate(const Sweep& sweep, Range outputs, int64_t pixels, const Slabs<T>& plain, const Slabs<T>& lanes,
               int64_t input_pitch);

}  // namespace convprim::CP_ISA
