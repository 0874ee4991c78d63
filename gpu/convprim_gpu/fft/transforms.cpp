#include "convprim_gpu/fft/transforms.h"

#include <dlfcn.h>

#include "convprim_gpu/runtime/guards.h"

namespace convprim {

constexpr int kAllocationFailed = 2;  // of cufftResult

template <class... Arguments>
void Transforms::call(const char* name, Arguments... arguments) const {
  if (const int result = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name))(arguments...)) {
    throw Failure(std::string(name) + " failed (cuFFT error " + std::to_string(result) + ")",
                  result == kAllocationFailed ? CP_OUT_OF_MEMORY : CP_FAILED);
  }
}

Transforms::Transforms(void* context, void* library, int type, int rank, const int64_t* lengths, int64_t batch,
                       int64_t work_bytes)
    : context_(context), library_(library) {
  call("cufftCreate", &handle_);
  try {
    const int64_t *dense = nullptr, unused = 1;
    size_t needed;
    call("cufftSetAutoAllocation", handle_, 0);
    call("cufftMakePlanMany64", handle_, rank, lengths, dense, unused, unused, dense, unused, unused, type, batch, &needed);
    if (needed > size_t(work_bytes)) {
      throw Failure("cuFFT needs " + std::to_string(needed) + " bytes of work area, above the " +
                    std::to_string(work_bytes) + " that cuda:fft books; use algorithm=\"direct\"");
    }
  } catch (...) {
    call("cufftDestroy", handle_);
    throw;
  }
}

Transforms::~Transforms() {
  beside_capture(context_, [&] { call("cufftDestroy", handle_); });
}

void Transforms::run(Direction direction, void* values, void* work, cp_stream stream) {
  const std::lock_guard lock(in_use_);
  call("cufftSetStream", handle_, stream);
  call("cufftSetWorkArea", handle_, work);
  call("cufftXtExec", handle_, values, values, int(direction));
}

}  // namespace convprim

using namespace convprim;

cp_status cp_cuda_plan_transforms(void* context, void* library, int type, int rank, const int64_t* lengths,
                                  int64_t batch, int64_t work_bytes, void** transforms) {
  return beside_capture(context,
                        [&] { *transforms = new Transforms(context, library, type, rank, lengths, batch, work_bytes); });
}

void cp_cuda_destroy_transforms(void* transforms) { delete static_cast<Transforms*>(transforms); }
