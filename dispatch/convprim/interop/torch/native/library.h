// The C interface of libconvprim_torch. The C++ compiler and cffi both read this file.
#pragma once
#include <stdint.h>

#define CPT_EXPORT __attribute__((visibility("default")))

extern "C" {

typedef enum { CPT_FORWARD, CPT_BACKWARD_DATA, CPT_BACKWARD_WEIGHTS } cpt_pass;
// A gradient has the slot of its tensor.
typedef enum { CPT_INPUT, CPT_WEIGHT, CPT_OUTPUT, CPT_BIAS, CPT_RESIDUAL, CPT_SLOTS } cpt_slot;
// How a call came: by one of our operators, or by PyTorch's with `fallback` off or on.
typedef enum { CPT_OWN, CPT_FORCED, CPT_QUICKER } cpt_route;
typedef enum { CPT_STRICT, CPT_TF32, CPT_BF16 } cpt_fpmath;

typedef struct {
  int64_t rank, sizes[5], strides[5];
} cpt_layout;

typedef struct {
  int64_t is_given, dtype, is_cuda, device_index;
  cpt_layout layout;
} cpt_tensor;

enum { CPT_FIELD_BITS = 12 };  // of a value for one axis, where the settings come packed; see _settings.py

// The arguments that end each of our operators, in order.
typedef struct {
  int64_t stride[3], padding_before[3], padding_after[3], dilation[3], output_padding[3];
  int64_t transposed, groups, channels_last, permits_winograd;
} cpt_settings;

// Everything that a plan or a choice depends on. It is hashed and compared as bytes, so it has no gaps.
typedef struct {
  int64_t pass_, route, has_bias;
  cpt_tensor tensors[CPT_SLOTS];
  cpt_settings settings;
  int64_t activation, adds_first;  // see _post_ops.py
  double constants[2];
  uintptr_t frozen_weight;  // its address, if its values never change
  int64_t fpmath, threads, is_deterministic, peer_is_enabled, peer_benchmarks;
} cpt_call;

typedef enum { CPT_READ, CPT_COPY, CPT_WRITE } cpt_use;

// One of an entry point's arrays, and the layout that it must have.
typedef struct {
  cpt_slot slot;
  cpt_use use;
  cpt_layout layout;
} cpt_array;

typedef struct {
  uintptr_t entry_point;
  int alignment, array_count;
  cpt_array arrays[CPT_SLOTS];
} cpt_plan;

typedef enum { CPT_RARE, CPT_PREPARING, CPT_ON_TRIAL, CPT_OURS, CPT_THEIRS, CPT_SHORT_OF_MEMORY } cpt_state;

// One pass of all the calls that are alike.
typedef struct {
  int64_t id, call_count;
  cpt_call call;
  cpt_layout result;  // as PyTorch's kernel made it
  cpt_state state;
  cpt_plan plan;
  double our_seconds, their_seconds;  // 0 until timed
  char failure[512];                  // why one of our operators has no plan
} cpt_layer;

// What the listener is told, with the address of a cpt_layer.
typedef enum {
  CPT_PLAN_NOW,    // it fills in the plan
  CPT_PLAN_LATER,  // it answers by cpt_install
  CPT_DECIDED,
  CPT_DROPPED,
  CPT_FIND_FPMATH  // it fills in call.fpmath, which PyTorch 2.9 doesn't tell native code
} cpt_event;

// These give null, or why they failed. `listener` is a Python callable that lives for ever.
CPT_EXPORT const char* cpt_register_own_kernels(void* listener, int has_cuda);
CPT_EXPORT const char* cpt_enable(cpt_route route, int permits_winograd, int has_cuda);
// Passes every call on to PyTorch's kernels.
CPT_EXPORT void cpt_disable(void);
// Spares them even that step, for a fair timing. PyTorch crashes if another thread is convolving meanwhile.
CPT_EXPORT void cpt_unregister(void);

// Gives a layer this state, plan and times. It is false if the layer no longer waits for them.
CPT_EXPORT int cpt_install(const cpt_layer* prepared);
// Drops the layers of one frozen weight, or for 0 all that no graph has captured.
CPT_EXPORT void cpt_drop(uintptr_t frozen_weight);
// Copies as many layers as there is room for, and gives the number of all.
CPT_EXPORT int64_t cpt_list(cpt_layer* layers, int64_t room);
// PyTorch's number for a type such as "float32", or -1.
CPT_EXPORT int cpt_dtype_code(const char* name);

}  // extern "C"
