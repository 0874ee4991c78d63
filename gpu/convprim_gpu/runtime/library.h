// The C interface of libconvprim_cuda. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/call.h"

extern "C" {

typedef uintptr_t cp_stream;

// The kernels of reorder.cu. The copies are for units of 1, 2, 4 and 8 bytes.
typedef struct {
  void *by_unit[4], *write_words;
} cp_reorder_kernels;

// See reductions/bias_gradient.py.
typedef struct {
  void *partials, *total;
  int parts;  // 0 if there is no bias gradient
  cp_region bias_sums;
} cp_bias_conf;

typedef struct cp_launcher cp_launcher;  // see launch.h

// See CudaConf in common/conf.py.
typedef struct {
  cp_problem problem;
  void* context;
  cp_reorder_kernels reorder;
  const cp_launcher* launcher;
  const void* own;               // a struct of the implementation's params.h
  void *sums, *reduce, *derive;  // kernels
  int64_t blocks, threads, shared_bytes, packed_strides[6], packed_zeros, derived_offset;
  cp_region x, y, weights, derived, partials;
  cp_bias_conf bias;
  int may_start_early;  // see Grid in launch.h
} cp_cuda_plan;

// Why this thread's last call failed.
CP_EXPORT const char* cp_cuda_error(void);

// The driver's function of this name, beside any capture. The context is null for one that needs none.
CP_EXPORT cp_status cp_cuda_call(void* context, const char* name, const uintptr_t words[4]);
// The same for one that takes a handle, in a form that can be a finalizer.
CP_EXPORT cp_status cp_cuda_release(void* context, const char* name, void* handle);

CP_EXPORT cp_status cp_cuda_current_device(int* ordinal);
// Gives -1 for a stream that is capturing. A handle is no id: the driver reuses them, and 2 differs in each thread.
CP_EXPORT cp_status cp_cuda_stream_id(void* context, cp_stream stream, int64_t* id);
CP_EXPORT cp_status cp_cuda_order(void* context, cp_stream first, cp_stream then);
// Gives null for a stream that is capturing.
CP_EXPORT cp_status cp_cuda_record_event(void* context, cp_stream stream, void** event);
CP_EXPORT int cp_cuda_is_pending(void* context, void* event);

// Between the host and the device, either way. Returns when the copy is complete.
CP_EXPORT cp_status cp_cuda_transfer(void* context, uintptr_t source, uintptr_t target, int64_t bytes,
                                     cp_stream stream);
// From the host, by launches that a graph can capture.
CP_EXPORT cp_status cp_cuda_write(void* context, const cp_reorder_kernels* kernels, const uint32_t* words,
                                  int64_t count, uintptr_t target, cp_stream stream);
// On the device, with up to six axes and strides in bytes.
CP_EXPORT cp_status cp_cuda_copy(void* context, const cp_reorder_kernels* kernels, int rank, const int64_t* shape,
                                 int64_t element_bytes, uintptr_t source, const int64_t* source_strides,
                                 uintptr_t target, const int64_t* target_strides, cp_stream stream);

CP_EXPORT cp_status cp_cuda_pack(const cp_cuda_plan* plan, void* weights, const cp_access* access, void* packed,
                                 cp_stream stream);
CP_EXPORT cp_status cp_cuda_execute(const cp_cuda_plan* plan, const cp_access* access, void* const* data, int packed,
                                    void* scratch, int64_t scratch_bytes, cp_stream stream);
CP_EXPORT const char* cp_cuda_enter(const cp_entry_point* entry, void* const* arrays, void* scratch, cp_stream stream);

// Takes a list of StencilPass; see stencil/params.h. `strides` has a row for each image among `arrays`, in bytes.
CP_EXPORT cp_status cp_cuda_stencils(void* context, const void* passes, int count, int rank, const int64_t* shape,
                                     const int64_t* strides, const uintptr_t* arrays, const void* table,
                                     cp_stream stream);

// Plans cuFFT's transforms, and gives a handle to destroy. `library` is cuFFT's, from dlopen. See fft/transforms.h.
CP_EXPORT cp_status cp_cuda_plan_transforms(void* context, void* library, int type, int rank, const int64_t* lengths,
                                            int64_t batch, int64_t work_bytes, void** transforms);
CP_EXPORT void cp_cuda_destroy_transforms(void* transforms);

}  // extern "C"
