// What each instruction set's build of this folder offers.
#pragma once

#include "convprim_cpu/runtime/library.h"

namespace convprim {

struct Kernels {
  void (*pack)(const cp_cpu_plan& plan, const Tensor& weights, void* packed);
  void (*execute)(const cp_cpu_plan& plan, const Call& call);
};

namespace generic {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace convprim
