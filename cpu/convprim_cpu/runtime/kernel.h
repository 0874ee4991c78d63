// How a folder offers a pass to kernel.py, which looks it up by name and puts it in the plan.
#pragma once

#include "convprim_conf/runtime/call.h"

namespace convprim {

// Turns into whichever struct the kernel asks for. The implementation's Python has filled that one.
struct AnyConf {
  const void* fields;

  template <class Conf>
  CP_INLINE operator const Conf&() const {
    return *static_cast<const Conf*>(fields);
  }
};

struct Kernel {
  void (*run)(AnyConf conf, const Call& call);
  void (*pack)(AnyConf conf, const cp_problem& problem, const Tensor& weights, void* packed);
};

// For a pass that reads no weights.
template <class... Arguments>
CP_INLINE void no_packing(const Arguments&...) {}

}  // namespace convprim

// Exports a table such as cp_rows_image_float32_avx2, for sums of type T.
#define CP_KERNEL(name, T, run, pack)                                                    \
  extern "C" CP_EXPORT constexpr Kernel CP_KERNEL_SYMBOL(name, T, CP_ISA) = {            \
      [](AnyConf conf, const Call& call) { run(conf, call); },                           \
      [](AnyConf conf, const cp_problem& problem, const Tensor& weights, void* packed) { \
        pack(conf, problem, weights, static_cast<T*>(packed));                           \
      }};
#define CP_KERNEL_SYMBOL(name, T, isa) CP_JOIN_SYMBOL(name, T, isa)
#define CP_JOIN_SYMBOL(name, T, isa) cp_##name##_##T##_##isa
