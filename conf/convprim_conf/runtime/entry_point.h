// How native code executes a primitive without Python; see Primitive.entry_point. This layout is public.
#pragma once
#include <stdint.h>

// A caller's own CPU threads. `run` calls work(worker, context) once for each worker below `workers`, and waits.
typedef struct {
  int count;
  void (*run)(int workers, void (*work)(int worker, void* context), void* context);
} cp_threads;

typedef struct cp_entry_point {
  // Gives null, or why it failed. `where` is the CUDA stream; for arrays on the host, it is a cp_threads* or 0.
  const char* (*run)(const struct cp_entry_point* self, void* const* arrays, void* scratch, uintptr_t where);
  int64_t scratch_bytes;
  void *plan, *packed_weights;  // private
} cp_entry_point;
