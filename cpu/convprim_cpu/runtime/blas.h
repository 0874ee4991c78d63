// Calls the BLAS that NumPy has loaded.
#pragma once

#include "convprim_cpu/runtime/library.h"

namespace convprim::blas {

struct Operand {
  const void* data;
  int64_t leading;
  bool transposed;
};

// One call's use of the BLAS. It holds the BLAS at one thread, as the pool does the threading.
class Access {
 public:
  explicit Access(bool is_wanted);
  Access(const Access&) = delete;
  ~Access();

  // Row-major c = a * b, or c += a * b. Returns false if there is no BLAS to use, or it can't take this type or size.
  bool gemm(cp_dtype dtype, int64_t m, int64_t n, int64_t k, Operand a, Operand b, void* c, int64_t c_leading,
            bool add) const;

 private:
  const bool is_granted_;
};

}  // namespace convprim::blas
