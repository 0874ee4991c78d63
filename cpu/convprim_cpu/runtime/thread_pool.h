// The library's own threads. OpenMP's would hang in a forked child.
#pragma once

#include "convprim_conf/runtime/call.h"
#include "convprim_cpu/runtime/signals.h"

namespace convprim {

// The most that is left unused after a thread's buffers. A core prefetches far past the end of its own, and would take
// lines away from the thread that is writing the next.
constexpr int kThreadGapBytes = 262144;

// While it lives, this thread's tasks run on a caller's threads and not on the library's, unless they are null.
struct BorrowedThreads {
  explicit BorrowedThreads(const cp_threads* threads);
  ~BorrowedThreads();
};

using TaskFunction = void (*)(const void* context, int64_t task, int worker);
void run_tasks(int threads, int64_t count, TaskFunction function, const void* context);

// Calls body(task, worker) for each task. `worker` is below `threads` and names a thread's share of the scratch.
// Any number of workers up to `threads` may turn up, so results must not depend on which one runs a task.
// It throws Interrupted only once all of them have left.
template <class Body>
CP_INLINE void parallel_for(int threads, int64_t count, const Body& body) {
  const auto call = [](const void* context, int64_t task, int worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_tasks(threads, count, call, &body);
}

}  // namespace convprim
