// The implementations that work box by box: cpu:direct, cpu:depthwise, cpu:winograd and cpu:rows.
#pragma once

#include "convprim_cpu/runtime/library.h"

namespace convprim::CP_ISA {

// Forward and backward-data. cpu:depthwise runs on either of the first two.
template <class T>
void direct_image(const cp_cpu_plan& plan, const Call& call);
template <class T>
void sliding_image(const cp_cpu_plan& plan, const Call& call);
template <class T>
void winograd_image(const cp_cpu_plan& plan, const Call& call);
template <class T>
void rows_image(const cp_cpu_plan& plan, const Call& call);

template <class T>
void pack_winograd(const cp_cpu_plan& plan, const Tensor& weights, T* packed);
template <class T>
void pack_rows(const cp_cpu_plan& plan, const Tensor& weights, T* packed);

template <class T>
void direct_weights(const cp_cpu_plan& plan, const Call& call);
template <class T>
void nine_tap_weights(const cp_cpu_plan& plan, const Call& call);
template <class T>
void winograd_weights(const cp_cpu_plan& plan, const Call& call);
template <class T>
void rows_weights(const cp_cpu_plan& plan, const Call& call);

}  // namespace convprim::CP_ISA
