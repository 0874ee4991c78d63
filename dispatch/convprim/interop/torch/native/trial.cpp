#include "convprim/interop/torch/native/trial.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>

namespace convprim {
namespace {

constexpr size_t kLeastLaps = 2, kMostLaps = 5;  // a first lap may load code
constexpr double kClearLoss = 1.5;               // which ends a trial early; a lead might be a busy machine's doing
constexpr double kWinningShare = 0.97;           // of PyTorch's time; a tie goes to it

constexpr int kNotReady = 600, kRelaxedCapture = 2;

template <class... Parameters>
auto from_driver(const char* name) {
  return reinterpret_cast<int (*)(Parameters...)>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
}

// PyTorch has loaded the driver by the time that a CUDA tensor arrives.
struct Driver {
  int (*capture_status)(uintptr_t, int*) = from_driver<uintptr_t, int*>("cuStreamIsCapturing");
  int (*exchange_capture_mode)(int*) = from_driver<int*>("cuThreadExchangeStreamCaptureMode");
  int (*device)(int*, int) = from_driver<int*, int>("cuDeviceGet");
  int (*retain_context)(void**, int) = from_driver<void**, int>("cuDevicePrimaryCtxRetain");
  int (*release_context)(int) = from_driver<int>("cuDevicePrimaryCtxRelease_v2");
  int (*push_context)(void*) = from_driver<void*>("cuCtxPushCurrent_v2");
  int (*pop_context)(void**) = from_driver<void**>("cuCtxPopCurrent_v2");
  int (*create_event)(void**, unsigned) = from_driver<void**, unsigned>("cuEventCreate");
  int (*record_event)(void*, uintptr_t) = from_driver<void*, uintptr_t>("cuEventRecord");
  int (*milliseconds_between)(float*, void*, void*) = from_driver<float*, void*, void*>("cuEventElapsedTime");
  int (*destroy_event)(void*) = from_driver<void*>("cuEventDestroy_v2");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// Makes a GPU current, and keeps this thread's calls from spoiling a graph that another is capturing.
class OnDevice {
 public:
  explicit OnDevice(int index) {
    driver().device(&device_, index);
    driver().retain_context(&context_, device_);
    driver().push_context(context_);
    driver().exchange_capture_mode(&capture_mode_);
  }
  ~OnDevice() {
    driver().exchange_capture_mode(&capture_mode_);
    driver().pop_context(&context_);
    driver().release_context(device_);
  }

 private:
  int device_ = 0, capture_mode_ = kRelaxedCapture;
  void* context_ = nullptr;
};

}  // namespace

bool Place::is_capturing() const {
  int status = 0;
  if (is_cuda && stream) driver().capture_status(stream, &status);  // the legacy stream never captures
  return status;
}

Lap::Lap(const Place& place) : place_(place) {
  if (place.is_cuda) {
    const OnDevice scope(place.device_index);
    driver().create_event(&start_event_, 0);
    driver().create_event(&stop_event_, 0);
    driver().record_event(start_event_, place.stream);
  }
  start_ = std::chrono::steady_clock::now();
}

Lap::~Lap() {
  if (!place_.is_cuda) return;
  const OnDevice scope(place_.device_index);
  driver().destroy_event(start_event_);
  driver().destroy_event(stop_event_);
}

void Lap::stop() {
  host_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (place_.is_cuda) {
    const OnDevice scope(place_.device_index);
    driver().record_event(stop_event_, place_.stream);
  } else {
    seconds_ = host_seconds_;
  }
}

std::optional<double> Lap::seconds() {
  if (seconds_) return seconds_;
  const OnDevice scope(place_.device_index);
  float milliseconds;
  const int status = driver().milliseconds_between(&milliseconds, start_event_, stop_event_);
  if (status != kNotReady) seconds_ = status ? INFINITY : std::max(milliseconds * 1e-3, host_seconds_);
  return seconds_;
}

std::optional<Side> Trial::next() const {
  const Side side = laps_[kOurs].size() <= laps_[kTheirs].size() ? kOurs : kTheirs;
  return laps_[side].size() < kMostLaps ? std::optional(side) : std::nullopt;
}

std::optional<Side> Trial::judge(double (&best)[2]) {
  size_t fewest_finished = kMostLaps;
  for (const Side side : {kOurs, kTheirs}) {
    size_t finished = 0;
    best[side] = INFINITY;
    for (const auto& lap : laps_[side]) {
      if (const auto seconds = lap->seconds()) ++finished, best[side] = std::min(best[side], *seconds);
    }
    fewest_finished = std::min(fewest_finished, finished);
  }
  if (fewest_finished < (best[kOurs] > kClearLoss * best[kTheirs] ? kLeastLaps : kMostLaps)) return {};
  return best[kOurs] < kWinningShare * best[kTheirs] ? kOurs : kTheirs;
}

}  // namespace convprim
