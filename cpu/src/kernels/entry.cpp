#include "cpu/src/kernels/entry.h"

#include "cpu/src/blas.h"
#include "cpu/src/kernels/direct.h"
#include "cpu/src/kernels/gemm.h"

namespace convprim::CP_ISA {
namespace {

// Calls body with a value of the type that the problem sums in.
template <class Body>
void with_wide_type(const cp_problem& problem, const Body& body) {
#define CALL_IF_WIDE(T) \
  if (problem.wide == kDtype<T>) return body(T{});
  CP_FOR_WIDE_TYPES(CALL_IF_WIDE)
}

void pack(const cp_cpu_plan& plan, const Tensor& weights, void* packed) {
  with_wide_type(plan.problem, [&](auto wide) {
    using T = decltype(wide);
    if constexpr (!kIsComplex<T>) {
      if (plan.impl == CP_DIRECT) return pack_panels(plan, weights, static_cast<T*>(packed));
    }
    pack_matrix(plan, weights, static_cast<T*>(packed));
  });
}

void execute(const cp_cpu_plan& plan, const Call& call) {
  with_wide_type(plan.problem, [&](auto wide) {
    using T = decltype(wide);
    if constexpr (!kIsComplex<T>) {
      if (plan.impl == CP_DIRECT) return direct_forward<T>(plan, call);
    }
    const blas::SingleThreaded hold;
    if constexpr (!kIsInteger<T>) {
      if (plan.problem.pass == CP_BACKWARD_WEIGHTS) return gemm_backward_weights<T>(plan, call);
    }
    if (plan.problem.pass == CP_BACKWARD_DATA && !plan.gemm.is_pointwise) return gemm_backward_data<T>(plan, call);
    gemm_forward<T>(plan, call);
  });
}

}  // namespace

const Kernels kernels{pack, execute};

}  // namespace convprim::CP_ISA
