// Brings weights into the form that a kernel reads.
#pragma once

#include "convprim_gpu/runtime/library.h"

namespace convprim {

void pack_weights(const cp_cuda_plan& plan, const Tensor& weights, void* packed, cp_stream stream);

// The call's weights in the packed format, copied to scratch if they must be, or as they are if the plan has no room.
Tensor weights_for(const cp_cuda_plan& plan, const Call& call, cp_stream stream);

void derive_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream);

// What the plan's `derive` kernel makes of `weights`, from the packed weights or by way of scratch.
void* derived_weights_for(const cp_cuda_plan& plan, const Call& call, const Tensor& weights, cp_stream stream);

void derive_narrow_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream);
void derive_sm80_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream);
void derive_sm90_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream);

}  // namespace convprim
