#include "convprim_cpu/runtime/signals.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <utility>

#include "convprim_cpu/runtime/library.h"
#include "convprim_cpu/runtime/python_abi.h"

namespace convprim {
namespace {

const pthread_key_t watch_key = new_thread_key();

std::atomic<pthread_t> handling_thread{};
struct {
  PyObject *type, *value, *traceback;
} raised;

int64_t milliseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// Returns whether one raised.
bool run_handlers() {
  const int gil = PyGILState_Ensure();
  const pthread_t outer = handling_thread.exchange(pthread_self());
  const bool has_raised = PyErr_CheckSignals() != 0;
  handling_thread = outer;
  if (has_raised) PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
  PyGILState_Release(gil);
  return has_raised;
}

}  // namespace

SignalWatch::SignalWatch() : next_poll_(milliseconds() + kPollMilliseconds) { adopt(this); }

SignalWatch* SignalWatch::current() { return static_cast<SignalWatch*>(pthread_getspecific(watch_key)); }
void SignalWatch::adopt(SignalWatch* watch) { pthread_setspecific(watch_key, watch); }
bool SignalWatch::is_in_handler() { return pthread_equal(handling_thread, pthread_self()); }

void SignalWatch::poll() {
  if (!pthread_equal(caller_, pthread_self()) || is_stopped() || milliseconds() < next_poll_) return;
  // Only the main thread runs handlers, and a daemon thread that asks for the GIL at exit is killed.
  const pid_t process = getpid();
  if (syscall(SYS_gettid) != process) {
    next_poll_ = INT64_MAX;
    return;
  }
  adopt(nullptr);  // a handler may convolve
  const bool has_raised = run_handlers();
  adopt(this);
  is_orphaned_ = getpid() != process;
  is_stopped_ = has_raised || is_orphaned_;
  next_poll_ = milliseconds() + kPollMilliseconds;
}

void checkpoint() {
  SignalWatch* watch = SignalWatch::current();
  if (!watch) return;
  watch->poll();
  if (watch->is_stopped()) throw Interrupted{};
}

}  // namespace convprim

void cp_cpu_raise_interrupt() {
  const auto own = std::exchange(convprim::raised, {});
  PyErr_Restore(own.type, own.value, own.traceback);
}
