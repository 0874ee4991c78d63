#pragma once

#include "convprim_cpu/runtime/library.h"

namespace convprim::CP_ISA {

void copy_view(cp_copy_job job, int threads);

}  // namespace convprim::CP_ISA
