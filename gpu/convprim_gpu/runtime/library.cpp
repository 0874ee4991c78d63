// The exported functions. No exception crosses them.
#include <algorithm>
#include <memory>
#include <new>

#include "convprim_gpu/reductions/launch.h"
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/runtime/reorder.h"

using namespace convprim;

namespace {

// CUdevice_attribute and CUfunction_attribute.
constexpr int kClockRate = 13, kMultiprocessorCount = 16, kMemoryClockRate = 36, kMemoryBusWidth = 37;
constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76, kSharedMemoryPerBlockOptIn = 97;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr unsigned kNonBlocking = 1, kWithoutTiming = 2;  // of a stream, and of an event
constexpr int kNotReady = 600;

thread_local std::string last_error;

template <class Body>
cp_status guarded(const Body& body) {
  try {
    body();
    return CP_OK;
  } catch (const Failure& failure) {
    last_error = failure.what();
    return failure.status;
  } catch (const std::bad_alloc&) {
    last_error = "no host memory";  // short enough to need none
    return CP_OUT_OF_MEMORY;
  }
}

template <class Body>
cp_status guarded(void* context, const Body& body) {
  return guarded([&] {
    const ContextScope scope(context);
    body();
  });
}

template <class Body>
cp_status beside_capture(void* context, const Body& body) {
  return guarded(context, [&] {
    const RelaxedCapture relaxed;
    body();
  });
}

// Also for the legacy stream while a blocking one captures, since any use of it would spoil that capture.
bool is_off_limits(cp_stream stream) {
  int status;
  return driver().capture_status.unchecked(stream, &status) || status;
}

// The legacy stream and a blocking one wait for each other anyway. An event would tie all blocking streams together.
bool are_ordered(cp_stream first, cp_stream then) {
  if (first && then) return false;
  unsigned flags;
  driver().stream_flags(first | then, &flags);
  return !(flags & kNonBlocking);
}

using Event = std::unique_ptr<void, void (*)(void*)>;

Event recorded_on(cp_stream stream) {
  void* handle;
  driver().create_event(&handle, kWithoutTiming);
  Event event(handle, [](void* own) { driver().destroy_event.unchecked(own); });
  driver().record_event(handle, stream);
  return event;
}

}  // namespace

const char* cp_cuda_error() { return last_error.c_str(); }

cp_status cp_cuda_start(int* device_count, int* driver_version) {
  return guarded([&] {
    driver().device_count(device_count);
    driver().version(driver_version);
  });
}

cp_status cp_cuda_current_device(int* ordinal) {
  return guarded([&] {
    if (driver().current_device.unchecked(ordinal)) *ordinal = 0;  // this thread has no context yet
  });
}

cp_status cp_cuda_open(int ordinal, cp_cuda_device* device) {
  return guarded([&] {
    const Driver& cuda = driver();
    int handle;
    cuda.device(&handle, ordinal);
    cuda.device_name(device->name, sizeof device->name, handle);
    cuda.device_attribute(&device->major, kCapabilityMajor, handle);
    cuda.device_attribute(&device->minor, kCapabilityMinor, handle);
    cuda.device_attribute(&device->multiprocessors, kMultiprocessorCount, handle);
    cuda.device_attribute(&device->shared_bytes, kSharedMemoryPerBlockOptIn, handle);
    cuda.device_attribute(&device->clock_khz, kClockRate, handle);
    cuda.device_attribute(&device->memory_clock_khz, kMemoryClockRate, handle);
    cuda.device_attribute(&device->memory_bus_bits, kMemoryBusWidth, handle);
    const RelaxedCapture relaxed;
    cuda.retain_primary_context(&device->context, handle);
    const ContextScope scope(device->context);
    cuda.create_stream(&device->own_stream, kNonBlocking);
  });
}

cp_status cp_cuda_load(void* context, const void* image, void** module) {
  return beside_capture(context, [&] { driver().load_module(module, image); });
}

cp_status cp_cuda_function(void* context, void* module, const char* name, int shared_bytes, void** function) {
  return beside_capture(context, [&] {
    driver().module_function(function, module, name);
    if (shared_bytes) driver().set_function_attribute(*function, kMaxDynamicSharedBytes, shared_bytes);
  });
}

cp_status cp_cuda_allocate(void* context, int64_t bytes, void** memory) {
  return beside_capture(context, [&] { driver().allocate(memory, bytes); });
}

// The driver waits for the work that may still use the memory.
cp_status cp_cuda_free(void* context, void* memory) {
  return beside_capture(context, [&] { driver().free(memory); });
}

cp_status cp_cuda_allocate_on(void* context, cp_stream stream, int64_t bytes, void** memory) {
  return guarded(context, [&] { driver().allocate_on(memory, bytes, stream); });
}

cp_status cp_cuda_free_on(void* context, cp_stream stream, void* memory) {
  return guarded(context, [&] { driver().free_on(memory, stream); });
}

cp_status cp_cuda_synchronize(void* context, cp_stream stream) {
  return beside_capture(context, [&] { driver().synchronize(stream); });
}

cp_status cp_cuda_stream_state(void* context, cp_stream stream, cp_stream_state* state) {
  return guarded(context, [&] {
    driver().capture_status(stream, &state->is_capturing);
    if (!state->is_capturing) driver().stream_id(stream, &state->id);
  });
}

cp_status cp_cuda_order(void* context, cp_stream first, cp_stream then) {
  return guarded(context, [&] {
    if (is_off_limits(first) || is_off_limits(then) || are_ordered(first, then)) return;
    driver().wait_for_event(then, recorded_on(first).get(), 0);
  });
}

cp_status cp_cuda_record_event(void* context, cp_stream stream, void** event) {
  return guarded(context, [&] { *event = is_off_limits(stream) ? nullptr : recorded_on(stream).release(); });
}

int cp_cuda_is_pending(void* context, void* event) {
  bool is_pending = false;  // also after an error, which the next call will meet too
  beside_capture(context, [&] { is_pending = driver().query_event.unchecked(event) == kNotReady; });
  return is_pending;
}

cp_status cp_cuda_await_event(void* context, void* event) {
  return beside_capture(context, [&] { driver().synchronize_event(event); });
}

cp_status cp_cuda_destroy_event(void* context, void* event) {
  return beside_capture(context, [&] { driver().destroy_event(event); });
}

cp_status cp_cuda_transfer(void* context, uintptr_t source, uintptr_t target, int64_t bytes, cp_stream stream) {
  return beside_capture(context, [&] {
    driver().copy(target, source, bytes, stream);
    driver().synchronize(stream);
  });
}

cp_status cp_cuda_write(void* context, const cp_reorder_kernels* kernels, const uint32_t* words, int64_t count,
                        uintptr_t target, cp_stream stream) {
  return guarded(context, [&] {
    for (int64_t first = 0; first < count; first += kWordsPerWrite) {
      WriteParams p{};
      p.target = reinterpret_cast<u32*>(target) + first;
      p.count = int(lesser<int64_t>(count - first, kWordsPerWrite));
      std::copy_n(words + first, p.count, p.words);
      launch(kernels->write_words, 1, kWordsPerWrite, 0, stream, p);
    }
  });
}

cp_status cp_cuda_copy(void* context, const cp_reorder_kernels* kernels, int rank, const int64_t* shape,
                       int64_t element_bytes, uintptr_t source, const int64_t* source_strides, uintptr_t target,
                       const int64_t* target_strides, cp_stream stream) {
  return guarded(context, [&] {
    copy_strided(*kernels, rank, shape, element_bytes, reinterpret_cast<void*>(source), source_strides,
                 reinterpret_cast<void*>(target), target_strides, stream);
  });
}

cp_status cp_cuda_pack(const cp_cuda_plan* plan, void* weights, const cp_access* access, void* packed,
                       cp_stream stream) {
  return guarded(plan->context, [&] {
    const Tensor given = make_tensor(plan->problem, CP_WEIGHTS, weights, *access);
    pack_weights(*plan, given, packed, stream);
    if (plan->derive) plan->launcher->derive(*plan, given, static_cast<char*>(packed) + plan->derived_offset, stream);
  });
}

cp_status cp_cuda_execute(const cp_cuda_plan* plan, const cp_access* access, void* const* data, int packed,
                          void* scratch, int64_t scratch_bytes, cp_stream stream) {
  const CudaCall call{Call(plan->problem, data, access, packed, scratch), *plan, stream};
  if (!access && !call.dense_arrays_are_sound(CP_CUDA_ALIGNMENT, scratch_bytes)) return CP_NEEDS_CHECKS;
  return guarded(plan->context, [&] {
    plan->launcher->run(call);
    if (plan->bias.parts) run_bias_gradient(call);
  });
}
