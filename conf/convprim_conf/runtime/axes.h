// Reduces the axes of a loop over strided arrays, for the C++ of both libraries.
#pragma once

#include "convprim_conf/runtime/call.h"

namespace convprim {

// Sorts the axes by key(axis), and keeps the order of equal ones. Then drops each that join(the one before, it) has
// merged into the one before. Returns how many are left.
template <class Loop, class Key, class Join>
CP_INLINE int sort_and_join(Loop* axes, int count, const Key& key, const Join& join) {
  for (int i = 1; i < count; ++i) {
    const Loop axis = axes[i];
    int place = i;
    for (; place > 0 && key(axis) < key(axes[place - 1]); --place) axes[place] = axes[place - 1];
    axes[place] = axis;
  }
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    if (!kept || !join(axes[kept - 1], axes[i])) axes[kept++] = axes[i];
  }
  return kept;
}

}  // namespace convprim
