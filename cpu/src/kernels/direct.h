// cpu:direct.
#pragma once

#include "cpu/convprim_cpu.h"

namespace convprim::CP_ISA {

template <class T>
void direct_forward(const cp_cpu_plan& plan, const Call& call);

// Writes each group's weights as panels of [tap][x channel][y channel in the panel]. A group's last panel is as many
// vectors wide as it needs, and is filled up with zeros.
template <class T>
void pack_panels(const cp_cpu_plan& plan, const Tensor& weights, T* packed);

}  // namespace convprim::CP_ISA
