// cpu:gemm and cpu:im2col.
#pragma once

#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/gemm/conf.h"
#include "convprim_cpu/runtime/blas.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/tasks/im2col.h"

namespace convprim::CP_ISA {

constexpr int kABlockBytes = 98304;  // of a thread's copy of part of a product's left operand
// A product goes by dots from this depth on, where a side of the result is at most half a vector, or this many.
constexpr int kLeastDotDepth = 256, kShortSide = 3;

// What follows a product whose rows are channels, tile by tile. Only real floats have more than an addend, which is
// laid out like the product and may be it.
template <class T>
struct RowChain : UsualChain<T> {
  static RowChain adding(const Matrix<T>& c, bool add) { return {{.addend = add ? c.data : nullptr}}; }

  // For the part of the product that starts in this row, so many values on.
  RowChain from(int64_t row, int64_t offset) const {
    RowChain own = *this;
    if (own.bias) own.bias += row;
    if (own.addend) own.addend += offset;
    return own;
  }
  // For these of the sum's `count` terms, whose shares add up in `c`.
  RowChain for_terms(const Matrix<T>& c, Range terms, int64_t count) const {
    RowChain own = terms.first ? adding(c, true) : *this;
    own.activation = terms.end() == count ? this->activation : nullptr;
    return own;
  }
};

// What the three passes share, for one call.
class GemmPass {
 public:
  GemmPass(const cp_gemm_conf& conf, const Call& call) : conf_(conf), call_(call) {}

 protected:
  // c = a * b, or c += a * b. All three must suit BLAS. `thread` names a share of the scratch.
  template <class T>
  void multiply(int thread, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool add) const;
  // By the microkernel. The columns of `c` must be adjacent, unless the chain only adds to it.
  template <class T>
  void multiply(int thread, const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, const RowChain<T>& chain) const;

  // Calls body(group, block, worker), in the conf's loop order.
  template <class Body>
  void for_each_task(int threads, int64_t blocks, const Body& body) const {
    const int64_t groups = geometry_.groups;
    parallel_for(threads, groups * blocks, [&](int64_t task, int worker) {
      const bool pixels_first = conf_.pixels_first;
      body(pixels_first ? task % groups : task / blocks, pixels_first ? task / groups : task % blocks, worker);
    });
  }

  const cp_gemm_conf& conf_;
  const Call& call_;
  const cp_geometry& geometry_ = call_.problem.geometry;
  const blas::Access blas_{conf_.uses_blas != 0};
};

// For CP_KERNEL.
template <class Pass>
void run_pass(const cp_gemm_conf& conf, const Call& call) {
  Pass(conf, call).run();
}

}  // namespace convprim::CP_ISA
