// Strided copies on the device.
#pragma once

#include "gpu/convprim_cuda.h"

namespace convprim {

// Strides are in bytes, and nothing need be aligned.
void copy_strided(const cp_reorder_kernels& kernels, int rank, const int64_t* shape, int64_t element_bytes,
                  const void* source, const int64_t* source_strides, void* target, const int64_t* target_strides,
                  cp_stream stream);

void copy_tensor(const cp_cuda_plan& plan, const int64_t (&shape)[5], const Tensor& source, const Tensor& target,
                 cp_stream stream);

void pack_weights(const cp_cuda_plan& plan, const Tensor& weights, void* packed, cp_stream stream);

// The call's weights in the packed format, copied to scratch if they must be, or as they are if the plan has no room.
Tensor weights_for(const cp_cuda_plan& plan, const Call& call, cp_stream stream);

void derive_weights(const cp_cuda_plan& plan, const Tensor& weights, void* target, cp_stream stream);

// What the plan's `derive` kernel makes of `weights`, from the packed weights or by way of scratch.
void* derived_weights_for(const cp_cuda_plan& plan, const Call& call, const Tensor& weights, cp_stream stream);

}  // namespace convprim
