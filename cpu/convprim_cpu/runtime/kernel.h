// How a folder offers a pass to kernel.py, which looks it up by name and puts it in the plan.
#pragma once

#include "convprim_conf/runtime/call.h"

namespace convprim {

// `conf` is the struct that CP_KERNEL names. The implementation's Python has filled it.
struct Kernel {
  void (*run)(const void* conf, const Call& call);
  void (*pack)(const void* conf, const cp_problem& problem, const Tensor& weights, void* packed);
};

// For a pass that reads no weights.
template <class... Arguments>
CP_INLINE void no_packing(const Arguments&...) {}

}  // namespace convprim

// Exports a table such as cp_rows_image_float32_avx2. In `run` and `pack`, T stands for the type of the sums.
#define CP_KERNEL(Sum, name, Conf, run, pack)                                                \
  extern "C" CP_EXPORT constexpr Kernel CP_KERNEL_SYMBOL(name, Sum, CP_ISA) = {              \
      [](const void* conf, const Call& call) {                                               \
        using T [[maybe_unused]] = Sum;                                                      \
        run(*static_cast<const Conf*>(conf), call);                                          \
      },                                                                                     \
      [](const void* conf, const cp_problem& problem, const Tensor& weights, void* packed) { \
        using T = Sum;                                                                       \
        pack(*static_cast<const Conf*>(conf), problem, weights, static_cast<T*>(packed));    \
      }};
#define CP_KERNEL_SYMBOL(name, T, isa) CP_JOIN_SYMBOL(name, T, isa)
#define CP_JOIN_SYMBOL(name, T, isa) cp_##name##_##T##_##isa
