#include "convprim_gpu/fft/transforms.h"

#include <dlfcn.h>

#include "convprim_gpu/runtime/guards.h"

namespace convprim {

constexpr int kAllocationFailed = 2;  // of cufftResult

Transforms::Function::Function(void* library, const char* name) : name_(name), address_(dlsym(library, name)) {}

template <class... Arguments>
void Transforms::Function::operator()(Arguments... arguments) const {
  if (const int result = reinterpret_cast<int (*)(Arguments...)>(address_)(arguments...)) {
    throw Failure(std::string(name_) + " failed (cuFFT error " + std::to_string(result) + ")",
                  result == kAllocationFailed ? CP_OUT_OF_MEMORY : CP_FAILED);
  }
}

Transforms::Transforms(void* context, void* library, int type, int rank, const int64_t* lengths, int64_t batch,
                       int64_t work_bytes)
    : context_(context),
      set_stream_(library, "cufftSetStream"),
      set_work_area_(library, "cufftSetWorkArea"),
      execute_(library, "cufftXtExec"),
      destroy_(library, "cufftDestroy") {
  Function(library, "cufftCreate")(&handle_);
  try {
    const int64_t *dense = nullptr, unused = 1;
    size_t needed;
    Function(library, "cufftSetAutoAllocation")(handle_, 0);
    Function(library, "cufftMakePlanMany64")(handle_, rank, lengths, dense, unused, unused, dense, unused, unused, type,
                                             batch, &needed);
    if (needed > size_t(work_bytes)) {
      throw Failure("cuFFT needs " + std::to_string(needed) + " bytes of work area, above the " +
                    std::to_string(work_bytes) + " that cuda:fft books; use algorithm=\"direct\"");
    }
  } catch (...) {
    destroy_(handle_);
    throw;
  }
}

Transforms::~Transforms() {
  beside_capture(context_, [&] { destroy_(handle_); });
}

void Transforms::run(Direction direction, void* values, void* work, cp_stream stream) {
  const std::lock_guard lock(in_use_);
  set_stream_(handle_, stream);
  set_work_area_(handle_, work);
  execute_(handle_, values, values, int(direction));
}

}  // namespace convprim

using namespace convprim;

cp_status cp_cuda_plan_transforms(void* context, void* library, int type, int rank, const int64_t* lengths,
                                  int64_t batch, int64_t work_bytes, void** transforms) {
  return beside_capture(
      context, [&] { *transforms = new Transforms(context, library, type, rank, lengths, batch, work_bytes); });
}

void cp_cuda_destroy_transforms(void* transforms) { delete static_cast<Transforms*>(transforms); }
