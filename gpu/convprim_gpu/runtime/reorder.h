// Strided copies on the device.
#pragma once

#include "convprim_gpu/runtime/library.h"

namespace convprim {

// Strides are in bytes, and nothing need be aligned.
void copy_strided(const cp_reorder_kernels& kernels, int rank, const int64_t* shape, int64_t element_bytes,
                  const void* source, const int64_t* source_strides, void* target, const int64_t* target_strides,
                  cp_stream stream);

void copy_tensor(const cp_cuda_plan& plan, const int64_t (&shape)[5], const Tensor& source, const Tensor& target,
                 cp_stream stream);

}  // namespace convprim
