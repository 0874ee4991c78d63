// The C interface of libconvprim_cpu. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/call.h"

extern "C" {

typedef struct {
  cp_problem problem;
  const void *kernel, *kernel_conf;  // see kernel.h
  const void* bias_kernel;           // null if there is no bias gradient; this plan is its conf
  int threads;
  int64_t bias_parts;
  cp_region bias_sums;
} cp_cpu_plan;

// A CBLAS.
typedef struct {
  void* gemms[4];  // s, d, c and z
  int has_64_bit_sizes;
  void *get_threads, *set_threads;  // without a getter, the setter returns the previous count
  int threads_are_per_caller;
} cp_blas;

// Two views of one shape. A value's size is a power of two, which divides both addresses. Strides count values.
typedef struct {
  char *source, *target;
  int64_t value_bytes, rank, shape[6], source_strides[6], target_strides[6];
} cp_copy_job;

CP_EXPORT const char* cp_cpu_best_isa(void);
CP_EXPORT int cp_cpu_has_vnni(void);
CP_EXPORT int cp_cpu_is_xeon(void);
CP_EXPORT int cp_cpu_has_quick_bfloat16_dots(void);
CP_EXPORT int cp_cpu_obtain_amx(void);    // whether the processor has it, and Linux lets this process use it
CP_EXPORT int64_t cp_cpu_l2_bytes(void);  // 0 if the C library can't tell, as on Arm
CP_EXPORT int cp_cpu_get_threads(void);
CP_EXPORT void cp_cpu_set_threads(int count);
CP_EXPORT void cp_cpu_use_blas(const cp_blas* blas);

CP_EXPORT void cp_cpu_pack(const cp_cpu_plan* plan, void* weights, const cp_access* access, void* packed);
CP_EXPORT cp_status cp_cpu_execute(const cp_cpu_plan* plan, const cp_access* access, void* const* data, int packed,
                                   void* scratch, int64_t scratch_bytes, uintptr_t unused_stream);
CP_EXPORT const char* cp_cpu_enter(const cp_entry_point* entry, void* const* arrays, void* scratch, uintptr_t threads);
// With the GIL: a new reference to a Kernel.run_numpy. See numpy_call.cpp for the tuple that it takes.
CP_EXPORT void* cp_cpu_bind_numpy(void* bound);
// Calls a `void kernel(void* job, int threads)` that needs no plan.
CP_EXPORT cp_status cp_cpu_run(const void* kernel, void* job, int most_threads);
// After CP_INTERRUPTED, and with the GIL: sets the exception that the signal handler raised.
CP_EXPORT void cp_cpu_raise_interrupt(void);

}  // extern "C"
