// The way back into Python, which plans.
#pragma once

#include "convprim/interop/torch/native/library.h"

namespace convprim {

void set_listener(void* callable);

// Takes the GIL, so the caller must hold no lock. It is false if a signal handler raised meanwhile, as Ctrl-C's does;
// Python then gets that exception when the operator has returned.
bool tell_python(cpt_event event, cpt_layer& layer);

}  // namespace convprim
