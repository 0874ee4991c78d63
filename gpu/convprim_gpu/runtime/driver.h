// The CUDA driver, opened on first use and declared here, so that the library builds and loads without a toolkit.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include "convprim_gpu/common/params.h"
#include "convprim_gpu/runtime/library.h"

namespace convprim {

struct Failure : std::runtime_error {
  cp_status status;
  explicit Failure(const std::string& message, cp_status status = CP_FAILED) : runtime_error(message), status(status) {}
};

[[noreturn]] void throw_driver_error(const char* function, int result);
void* find_driver_symbol(const char* name);

// A function of the driver that throws if it fails.
template <class... Arguments>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(find_driver_symbol(name))) {}

  void operator()(Arguments... arguments) const {
    if (const int result = unchecked(arguments...)) throw_driver_error(name_, result);
  }
  int unchecked(Arguments... arguments) const {
    if (!function_) throw Failure(std::string("the NVIDIA driver lacks ") + name_ + "; update it");
    return function_(arguments...);
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

struct Driver {
  using Handle = void*;

  DriverFunction<unsigned> init{"cuInit"};
  DriverFunction<int*> version{"cuDriverGetVersion"};
  DriverFunction<int*> device_count{"cuDeviceGetCount"};
  DriverFunction<int*, int> device{"cuDeviceGet"};
  DriverFunction<char*, int, int> device_name{"cuDeviceGetName"};
  DriverFunction<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  DriverFunction<Handle*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  DriverFunction<Handle*> current_context{"cuCtxGetCurrent"};
  DriverFunction<int*> current_device{"cuCtxGetDevice"};
  DriverFunction<Handle> push_context{"cuCtxPushCurrent_v2"};
  DriverFunction<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  DriverFunction<Handle*, const void*> load_module{"cuModuleLoadData"};
  DriverFunction<Handle*, Handle, const char*> module_function{"cuModuleGetFunction"};
  DriverFunction<Handle, int, int> set_function_attribute{"cuFuncSetAttribute"};
  DriverFunction<void**, size_t> allocate{"cuMemAlloc_v2"};
  DriverFunction<void*> free{"cuMemFree_v2"};
  DriverFunction<void**, size_t, cp_stream> allocate_on{"cuMemAllocAsync"};
  DriverFunction<void*, cp_stream> free_on{"cuMemFreeAsync"};
  DriverFunction<uintptr_t, uintptr_t, size_t, cp_stream> copy{"cuMemcpyAsync"};
  DriverFunction<cp_stream*, unsigned> create_stream{"cuStreamCreate"};
  DriverFunction<cp_stream, unsigned*> stream_flags{"cuStreamGetFlags"};
  DriverFunction<cp_stream, unsigned long long*> stream_id{"cuStreamGetId"};
  DriverFunction<cp_stream, Handle, unsigned> wait_for_event{"cuStreamWaitEvent"};
  DriverFunction<Handle*, unsigned> create_event{"cuEventCreate"};
  DriverFunction<Handle, cp_stream> record_event{"cuEventRecord"};
  DriverFunction<Handle> query_event{"cuEventQuery"};
  DriverFunction<Handle> synchronize_event{"cuEventSynchronize"};
  DriverFunction<Handle> destroy_event{"cuEventDestroy_v2"};
  DriverFunction<cp_stream> synchronize{"cuStreamSynchronize"};
  DriverFunction<cp_stream, int*> capture_status{"cuStreamIsCapturing"};
  DriverFunction<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  DriverFunction<Handle, u32, u32, u32, u32, u32, u32, u32, cp_stream, void**, void**> launch{"cuLaunchKernel"};
  DriverFunction<TensorMap*, int, u32, void*, const u64*, const u64*, const u32*, const u32*, int, int, int, int>
      encode_tiled{"cuTensorMapEncodeTiled"};
  DriverFunction<TensorMap*, int, u32, void*, const u64*, const u64*, const int*, const int*, u32, u32, const u32*, int,
                 int, int, int>
      encode_im2col{"cuTensorMapEncodeIm2col"};
};

// Throws if there is no driver or GPU, or if this process was forked from one that had used them.
const Driver& driver();

// Makes a context current, and puts the caller's back.
class ContextScope {
 public:
  explicit ContextScope(void* context);
  ~ContextScope();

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

}  // namespace convprim
