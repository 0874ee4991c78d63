// The layers that have been seen, and who runs each.
#pragma once

#include "convprim/interop/torch/native/library.h"
#include "convprim/interop/torch/native/trial.h"

namespace convprim {

// The plan is set once, before any thread is told to run it. The table's lock guards what else changes.
struct Layer : cpt_layer {
  Trial trial;
  bool is_in_use = false;    // since the last sweep
  bool is_captured = false;  // nothing says when a graph dies, so the layer stays
  bool is_known_to_python = false;

  explicit Layer(const cpt_call& own);
  ~Layer();
};

// What to do with one call. There is no layer if the call is the first of its kind.
struct Turn {
  std::shared_ptr<Layer> layer;
  Side side = kTheirs;
  bool is_timed = false;
};

Turn take_turn(const cpt_call& call, bool is_capturing);
void add_layer(const std::shared_ptr<Layer>& layer);
void add_lap(const Turn& turn, std::unique_ptr<Lap> lap);
void mark_short_of_memory(Layer& layer);

}  // namespace convprim
