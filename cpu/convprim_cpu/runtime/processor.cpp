// What the processor has.
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "convprim_cpu/runtime/library.h"

const char* cp_cpu_best_isa() {
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? "avx512" : "avx2";
  }
#elif defined(__aarch64__)
  return "neon";
#endif
  return "generic";
}

int cp_cpu_has_vnni() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512vnni") != 0;
#elif defined(__aarch64__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  return (getauxval(AT_HWCAP2) & kI8mm) != 0;
#endif
  return 0;
}

int cp_cpu_is_xeon() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f");
#endif
  return 0;
}

// Intel's have them too, but take as long as two float32 products do.
int cp_cpu_has_quick_bfloat16_dots() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
#endif
  return 0;
}

// Linux refuses if a thread has a signal stack too small for the tiles. Its consent covers all threads, and a fork.
int cp_cpu_obtain_amx() {
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)  // as in isa/amx.h
  constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25, kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TileInt8) == kBf16TileInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return 0;
}

int64_t cp_cpu_l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 0;
}
