// The parameters of cuda:narrow.
#pragma once

#include "convprim_gpu/hopper/box_params.h"

namespace convprim {

constexpr int kMostTaps = 64, kMostPhases = 32, kMostTeams = 4;

// The taps, phase after phase.
struct TapTable {
  SmallDivisor phases[3];
  int count, phase_count, phase_starts[kMostPhases + 1];
  u32 places[kMostTaps];  // in the patch
  unsigned char filter_taps[kMostTaps][3];
};

struct NarrowConf {
  BoxConf boxes;
  TapTable taps;
  int tap_pieces;  // of one slice's weights
};

}  // namespace convprim
