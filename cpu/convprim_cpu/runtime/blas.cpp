#include "convprim_cpu/runtime/blas.h"

#include <pthread.h>
#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace convprim::blas {
namespace {

constexpr int kRowMajor = 101, kNoTranspose = 111, kTranspose = 112;
constexpr int kMaxCallers = 64;  // OpenBLAS has a fixed number of buffers

cp_blas library{};
std::atomic<int> callers{0};
std::mutex holders_mutex;
int holders = 0;
int threads_before = 1;

// Returns the previous count.
int swap_threads(int count) {
  if (!library.get_threads) return reinterpret_cast<int (*)(int)>(library.set_threads)(count);
  const int before = reinterpret_cast<int (*)()>(library.get_threads)();
  if (before != count) reinterpret_cast<void (*)(int)>(library.set_threads)(count);
  return before;
}

bool threads_are_shared() { return library.set_threads && !library.threads_are_per_caller; }

void restore_threads() {
  if (threads_before == 1) return;
  // If someone set another count meanwhile, theirs stands.
  if (const int current = swap_threads(threads_before); current != 1) swap_threads(current);
}

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

void enter() {
  for (int inside = callers; inside >= kMaxCallers || !callers.compare_exchange_weak(inside, inside + 1);
       inside = callers) {
    if (inside >= kMaxCallers) nap();
  }
}

// A fork would copy OpenBLAS's locks as they are held, and at exit it unmaps its buffers under its callers. So both
// first wait for those to leave, and let no more in.
void close_for_fork() {
  holders_mutex.lock();
  for (callers += kMaxCallers; callers > kMaxCallers;) nap();
}

// Not for ever, since OpenBLAS may call exit itself, on a thread that we would wait for.
void close_for_exit() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  const auto has_time = [&] { return std::chrono::steady_clock::now() < deadline; };
  while (!holders_mutex.try_lock() && has_time()) nap();
  for (callers += kMaxCallers; callers > kMaxCallers && has_time();) nap();
}

void reopen() {
  callers = 0;
  holders_mutex.unlock();
}

void reopen_in_child() {
  if (holders) restore_threads();
  holders = 0;
  reopen();
}

// These come after the BLAS's own, and so run before them.
[[maybe_unused]] const int fork_handlers = pthread_atfork(close_for_fork, reopen, reopen_in_child),
                           exit_handler = std::atexit(close_for_exit);

// OpenBLAS ends the process if it can't map a buffer.
bool memory_is_capped() {
  rlimit space, data;
  getrlimit(RLIMIT_AS, &space), getrlimit(RLIMIT_DATA, &data);
  return space.rlim_cur != RLIM_INFINITY || data.rlim_cur != RLIM_INFINITY;
}

template <class Size>
void call(cp_dtype dtype, int64_t m, int64_t n, int64_t k, Operand a, Operand b, void* c, int64_t c_leading, bool add) {
  // The real functions take alpha and beta by value, and the complex ones by address.
  const auto gemm = [&](void* function, auto one, decltype(one) beta) {
    using Scalar = decltype(one);
    using Gemm =
        void (*)(int, int, int, Size, Size, Size, Scalar, const void*, Size, const void*, Size, Scalar, void*, Size);
    reinterpret_cast<Gemm>(function)(kRowMajor, a.transposed ? kTranspose : kNoTranspose,
                                     b.transposed ? kTranspose : kNoTranspose, m, n, k, one, a.data, a.leading, b.data,
                                     b.leading, beta, c, c_leading);
  };
  // Each holds the complex number 1, and one place later 0.
  static constexpr float kFloats[] = {1, 0, 0};
  static constexpr double kDoubles[] = {1, 0, 0};
  if (dtype == CP_FLOAT32) gemm(library.gemms[0], 1.0f, add);
  if (dtype == CP_FLOAT64) gemm(library.gemms[1], 1.0, add);
  if (dtype == CP_COMPLEX64) gemm(library.gemms[2], kFloats, kFloats + !add);
  if (dtype == CP_COMPLEX128) gemm(library.gemms[3], kDoubles, kDoubles + !add);
}

}  // namespace

Access::Access(bool is_wanted) : is_granted_(is_wanted && library.gemms[0] && !memory_is_capped()) {
  if (!is_granted_ || !threads_are_shared()) return;
  const std::lock_guard<std::mutex> lock(holders_mutex);
  if (holders++ == 0) threads_before = swap_threads(1);
}

Access::~Access() {
  if (!is_granted_ || !threads_are_shared()) return;
  const std::lock_guard<std::mutex> lock(holders_mutex);
  if (holders && --holders == 0) restore_threads();  // none, in the child of a signal handler
}

bool Access::gemm(cp_dtype dtype, int64_t m, int64_t n, int64_t k, Operand a, Operand b, void* c, int64_t c_leading,
                  bool add) const {
  if (!is_granted_ || dtype == CP_INT32) return false;
  if (!library.has_64_bit_sizes && (m | n | k | a.leading | b.leading | c_leading) > INT32_MAX) return false;

  enter();
  const bool per_caller = library.set_threads && library.threads_are_per_caller;
  const int before = per_caller ? swap_threads(1) : 0;
  (library.has_64_bit_sizes ? call<int64_t> : call<int32_t>)(dtype, m, n, k, a, b, c, c_leading, add);
  if (per_caller) swap_threads(before);
  --callers;
  return true;
}

}  // namespace convprim::blas

void cp_cpu_use_blas(const cp_blas* blas) { convprim::blas::library = *blas; }
