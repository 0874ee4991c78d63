#include "cpu/src/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/src/float_mode.h"

namespace convprim {
namespace {

// Long enough to bridge the Python between two layers, so that a network's workers never sleep.
constexpr std::chrono::microseconds kSpinTime{300};

// Returns whether `ready` came true before the spinning time ran out.
template <class Predicate>
bool spin_until(const Predicate& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
    std::this_thread::yield();  // the thread that we wait for may need this core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A worker starts with its own run of the tasks, so that it follows memory and meets the same data in the next call.
// It then helps with the other runs.
struct Job {
  static constexpr int kMostRuns = 64;
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  TaskFunction function;
  const void* context;
  int run_count;
  Run runs[kMostRuns];

  Job(TaskFunction function, const void* context, int64_t count, int workers)
      : function(function), context(context), run_count(lesser(workers, kMostRuns)) {
    for (int i = 0; i < run_count; ++i) {
      runs[i].next.store(count * i / run_count, std::memory_order_relaxed);
      runs[i].end = count * (i + 1) / run_count;
    }
  }

  void drain(int worker) {
    for (int i = 0; i < run_count; ++i) {
      Run& run = runs[(worker + i) % run_count];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        if (const int64_t task = run.next.fetch_add(1, std::memory_order_relaxed); task < run.end)
          function(context, task, worker);
      }
    }
  }
};

class alignas(64) Worker {
 public:
  explicit Worker(int index) {
    // Signals belong to the threads of the application.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    struct Restore {
      const sigset_t& mask;
      ~Restore() { pthread_sigmask(SIG_SETMASK, &mask, nullptr); }
    } restore{before};
    std::thread([this, index] { serve(index); }).detach();
  }

  void offer(Job* job) {
    job_ = job;
    change_state(kOffered);
  }

  // Takes back an offer that the worker has not seen yet, or else waits for it to finish.
  void recall() {
    State offered = kOffered;
    if (state_.compare_exchange_strong(offered, kIdle)) return;
    while (state_ != kIdle) await(kIdle);
  }

 private:
  enum State { kIdle, kOffered, kRunning };

  void serve(int index) {
    const DefaultFloatMode mode;
    for (;;) {
      await(kOffered);
      State offered = kOffered;
      if (!state_.compare_exchange_strong(offered, kRunning)) continue;
      job_->drain(index);
      change_state(kIdle);
    }
  }

  void change_state(State state) {
    state_ = state;
    if (sleepers_ == 0) return;
    const std::lock_guard<std::mutex> lock(mutex_);
    changed_.notify_all();
  }

  // May return early. An offer that was taken back thus restarts the spin, which is right: another is likely near.
  void await(State wanted) {
    if (spin_until([&] { return state_ == wanted; })) return;
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    if (state_ != wanted) changed_.wait(lock);
    --sleepers_;
  }

  std::atomic<State> state_{kIdle};
  std::atomic<int> sleepers_{0};
  Job* job_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
};

struct Pool {
  std::mutex in_use;
  std::vector<std::unique_ptr<Worker>> workers;

  // Returns how many there are, up to `wanted`; the system may refuse to start more.
  int hire(int wanted) {
    try {
      workers.reserve(wanted);
      while (int(workers.size()) < wanted) workers.push_back(std::make_unique<Worker>(int(workers.size()) + 1));
    } catch (const std::exception&) {
    }
    return lesser(wanted, int(workers.size()));
  }
};

std::atomic<int> limit{1};

// Never destroyed, as detached workers use it until the process ends. A forked child has none of them, and starts anew.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

int thread_limit() { return limit.load(std::memory_order_relaxed); }
void set_thread_limit(int count) { limit = greater(count, 1); }

void run_tasks(int threads, int64_t count, TaskFunction function, const void* context) {
  const int wanted = int(lesser<int64_t>(lesser(threads, thread_limit()), count)) - 1;
  Job job(function, context, count, greater(wanted + 1, 1));
  // A caller that finds the pool busy works alone: the cores are taken anyway.
  if (wanted <= 0 || !pool->in_use.try_lock()) return job.drain(0);
  const std::lock_guard<std::mutex> lock(pool->in_use, std::adopt_lock);
  const int helpers = pool->hire(wanted);
  for (int i = 0; i < helpers; ++i) pool->workers[i]->offer(&job);
  job.drain(0);
  for (int i = 0; i < helpers; ++i) pool->workers[i]->recall();
}

}  // namespace convprim
