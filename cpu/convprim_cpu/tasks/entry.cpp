#include "convprim_cpu/tasks/entry.h"

#include "convprim_cpu/gemm/gemm.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/tasks/bias_gradient.h"
#include "convprim_cpu/tasks/boxed.h"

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
    T* target = static_cast<T*>(packed);
    if constexpr (!kIsComplex<T>) {
      if (plan.impl == CP_DIRECT || plan.impl == CP_SLIDING) return pack_panels(plan, weights, target);
      if constexpr (!kIsInteger<T>) {
        if (plan.impl == CP_WINOGRAD) return pack_winograd(plan, weights, target);
        if (plan.impl == CP_ROWS) return pack_rows(plan, weights, target);
      }
    }
    pack_matrix(plan, weights, target);
  });
}

template <class T>
void run_image_pass(const cp_cpu_plan& plan, const Call& call) {
  if constexpr (!kIsComplex<T>) {
    if (plan.impl == CP_DIRECT) return direct_image<T>(plan, call);
    if constexpr (!kIsInteger<T>) {
      if (plan.impl == CP_SLIDING) return sliding_image<T>(plan, call);
      if (plan.impl == CP_WINOGRAD) return winograd_image<T>(plan, call);
      if (plan.impl == CP_ROWS) return rows_image<T>(plan, call);
    }
  }
  if (plan.problem.pass == CP_BACKWARD_DATA && !plan.gemm.is_pointwise) return gemm_backward_data<T>(plan, call);
  gemm_forward<T>(plan, call);
}

template <class T>
void run_weights_pass(const cp_cpu_plan& plan, const Call& call) {
  if (plan.bias_parts) bias_gradient<T>(plan, call);
  if constexpr (!kIsComplex<T>) {
    if (plan.impl == CP_DIRECT) return direct_weights<T>(plan, call);
    if (plan.impl == CP_WINOGRAD) return winograd_weights<T>(plan, call);
    if (plan.impl == CP_ROWS) return rows_weights<T>(plan, call);
  }
  gemm_backward_weights<T>(plan, call);
}

void execute(const cp_cpu_plan& plan, const Call& call) {
  with_wide_type(plan.problem, [&](auto wide) {
    using T = decltype(wide);
    if constexpr (!kIsInteger<T>) {
      if (plan.problem.pass == CP_BACKWARD_WEIGHTS) return run_weights_pass<T>(plan, call);
    }
    run_image_pass<T>(plan, call);
  });
}

}  // namespace

const Kernels kernels{pack, execute};

}  // namespace convprim::CP_ISA
