// Runs Python's signal handlers during a long call, and stops the call if one raises, as Ctrl-C's does.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace convprim {

// A thread_local would be allocated at a thread's first use, and abort the process if memory is short.
inline pthread_key_t new_thread_key() {
  pthread_key_t key;
  pthread_key_create(&key, nullptr);
  return key;
}

struct Interrupted {};

// Throws Interrupted if the call that this thread works for is to stop. Kernels come by every few milliseconds.
void checkpoint();

// The same, unless the work that comes next is too short to repay the look.
__attribute__((always_inline)) inline void checkpoint_before(int64_t products) {
  if (products >= 1 << 16) checkpoint();
}

// Lives as long as a call.
class SignalWatch {
 public:
  static constexpr int kPollMilliseconds = 40;

  SignalWatch();
  ~SignalWatch() { adopt(nullptr); }

  // The watch of the call that this thread works for, if any.
  static SignalWatch* current();
  static void adopt(SignalWatch* watch);
  static bool is_in_handler();

  // Runs the handlers if this is the calling thread, and it is time.
  void poll();
  bool is_stopped() const { return is_stopped_.load(std::memory_order_relaxed); }
  // Whether a handler forked and this is the child, which has none of the call's workers.
  bool is_orphaned() const { return is_orphaned_; }

 private:
  const pthread_t caller_ = pthread_self();
  int64_t next_poll_;
  bool is_orphaned_ = false;
  std::atomic<bool> is_stopped_{false};
};

}  // namespace convprim
