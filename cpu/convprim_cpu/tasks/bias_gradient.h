// The bias gradient, which every implementation of backward-weights sums the same way.
#pragma once

#include "convprim_cpu/runtime/library.h"

namespace convprim::CP_ISA {

template <class T>
void bias_gradient(const cp_cpu_plan& plan, const Call& call);

}  // namespace convprim::CP_ISA
