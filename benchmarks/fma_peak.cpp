// The CPU's peak rate of independent float32 multiply-adds, for fma_peak.py.
#include <omp.h>

#include <cstdint>

namespace {

#define DEFINE_PEAK(name, bytes, features)                                                                    \
  __attribute__((target(features))) double name() {                                                           \
    typedef float Vector __attribute__((vector_size(bytes)));                                                 \
    constexpr int64_t kSteps = 5'000'000, kSums = 12;                                                         \
    const double start = omp_get_wtime();                                                                     \
    _Pragma("omp parallel") {                                                                                 \
      Vector sums[kSums] = {}, factor = Vector{} + 0.001f;                                                    \
      for (int64_t step = 0; step < kSteps; ++step) {                                                         \
        _Pragma("GCC unroll 12") for (Vector& sum : sums) asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : \
                                                                       "v"(factor));                          \
      }                                                                                                       \
    }                                                                                                         \
    return omp_get_max_threads() * kSteps * kSums * (bytes / 2) / (omp_get_wtime() - start);                  \
  }
DEFINE_PEAK(peak_flops_256, 32, "avx2,fma")
DEFINE_PEAK(peak_flops_512, 64, "avx512f")

}  // namespace

extern "C" double peak_flops(int vector_bytes, int threads) {
  omp_set_num_threads(threads);
  return vector_bytes == 64 ? peak_flops_512() : peak_flops_256();
}
