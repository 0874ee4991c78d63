// cpu:gemm and cpu:im2col.
#pragma once

#include "convprim_cpu/gemm/im2col.h"
#include "convprim_cpu/runtime/library.h"

namespace convprim::CP_ISA {

// Also the backward-data of a plain 1x1, which is the same product with the weights transposed.
template <class T>
void gemm_forward(const cp_cpu_plan& plan, const Call& call);
template <class T>
void gemm_backward_data(const cp_cpu_plan& plan, const Call& call);
template <class T>
void gemm_backward_weights(const cp_cpu_plan& plan, const Call& call);

// Writes the weights as one row-major matrix: a row for each channel of y, and im2col's columns.
template <class T>
void pack_matrix(const cp_cpu_plan& plan, const Tensor& weights, T* packed);

// Hands out blocks of that matrix. It packs the whole of it first, unless the plan has no room for that.
template <class T>
class WeightsMatrix {
 public:
  WeightsMatrix(const cp_cpu_plan& plan, const Call& call);
  Matrix<T> block(Range rows, Range columns, T* buffer) const;

 private:
  const cp_problem& problem_;
  const cp_geometry& geometry_;
  Tensor weights_;
  T* whole_;
};

// Orders (group, block) pairs by the conf's loop order.
struct GroupTask {
  int64_t group, block;

  GroupTask(const cp_cpu_plan& plan, int64_t task, int64_t blocks) {
    const int64_t groups = plan.problem.geometry.groups;
    group = plan.gemm.pixels_first ? task % groups : task / blocks;
    block = plan.gemm.pixels_first ? task / groups : task % blocks;
  }
};

}  // namespace convprim::CP_ISA
