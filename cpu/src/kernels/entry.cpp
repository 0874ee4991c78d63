#include "cpu/src/kernels/entry.h"

#include "cpu/src/blas.h"
#include "cpu/src/kernels/direct.h"
#include "cpu/src/kernels/gemm.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void pack_as(const cp_cpu_plan& plan, const Tensor& weights, void* packed) {
  (plan.impl == CP_DIRECT ? pack_panels<T> : pack_matrix<T>)(plan, weights, static_cast<T*>(packed));
}

template <class T>
void execute_as(const cp_cpu_plan& plan, const Call& call) {
  if (plan.impl == CP_DIRECT) return direct_forward<T>(plan, call);
  const blas::SingleThreaded hold;
  if (plan.problem.pass == CP_BACKWARD_WEIGHTS) return gemm_backward_weights<T>(plan, call);
  if (plan.problem.pass == CP_BACKWARD_DATA && !conv_window(plan.problem.geometry).is_pointwise()) {
    return gemm_backward_data<T>(plan, call);
  }
  gemm_forward<T>(plan, call);
}

void pack(const cp_cpu_plan& plan, const Tensor& weights, void* packed) {
  (plan.problem.wide == CP_FLOAT64 ? pack_as<double> : pack_as<float>)(plan, weights, packed);
}

void execute(const cp_cpu_plan& plan, const Call& call) {
  (plan.problem.wide == CP_FLOAT64 ? execute_as<double> : execute_as<float>)(plan, call);
}

}  // namespace

const Kernels kernels{pack, execute};

}  // namespace convprim::CP_ISA
