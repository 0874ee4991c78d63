// What an exported function runs within: its context, and a net for exceptions.
#pragma once

#include <new>

#include "convprim_gpu/runtime/driver.h"

namespace convprim {

inline thread_local std::string last_error;

// Makes a context current, unless it is null, and puts the caller's back.
class ContextScope {
 public:
  explicit ContextScope(void* context) {
    void* current = nullptr;
    if (context) driver().current_context(&current);
    pushed_ = current != context;
    if (pushed_) driver().push_context(context);
  }
  ~ContextScope() {
    void* popped;
    if (pushed_) driver().pop_context.unchecked(&popped);
  }

 private:
  bool pushed_;
};

// Lets this thread allocate, free, load and wait while any thread captures a graph, without spoiling the capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

template <class Body>
cp_status guarded(void* context, const Body& body) {
  try {
    const ContextScope scope(context);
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
cp_status beside_capture(void* context, const Body& body) {
  return guarded(context, [&] {
    const RelaxedCapture relaxed;
    body();
  });
}

}  // namespace convprim
