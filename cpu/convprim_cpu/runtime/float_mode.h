#pragma once

#include <cfenv>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace convprim {

// Rounds to nearest and keeps subnormals while it lives, whatever mode the caller is in.
class DefaultFloatMode {
#if defined(__x86_64__)
  static constexpr unsigned kDefaultControl = 0x1f80;
  const unsigned saved_ = _mm_getcsr();

 public:
  DefaultFloatMode() { _mm_setcsr(kDefaultControl); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }
#else
  std::fenv_t saved_;

 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }
#endif
};

}  // namespace convprim
