#include "convprim_gpu/runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>

namespace convprim {
namespace {

constexpr int kOutOfMemory = 2, kNotInitialized = 3;
constexpr char kForkAdvice[] =
    "CUDA can't be used in a child that was forked after its parent used it; start processes with 'spawn'";

bool forked = false;

}  // namespace

void* find_driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw Failure("no NVIDIA driver was found (libcuda.so.1 does not load)");
  return dlsym(library, name);
}

void throw_driver_error(const char* function, int result) {
  if (result == kNotInitialized) throw Failure(kForkAdvice);
  const char* text = nullptr;
  DriverFunction<int, const char**>("cuGetErrorString").unchecked(result, &text);
  throw Failure(std::string(function) + " failed: " + (text ? text : "unknown error") + " (CUDA error " +
                    std::to_string(result) + ")",
                result == kOutOfMemory ? CP_OUT_OF_MEMORY : CP_FAILED);
}

const Driver& driver() {
  if (forked) throw Failure(kForkAdvice);
  static const Driver started = [] {
    Driver functions;
    functions.init(0);
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    return functions;
  }();
  return started;
}

}  // namespace convprim
