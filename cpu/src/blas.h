// Calls the BLAS that NumPy has loaded.
#pragma once

#include "cpu/convprim_cpu.h"

namespace convprim::blas {

void use(const cp_blas& functions);

// Holds the BLAS at one thread while any of these lives, as the pool does the threading.
class SingleThreaded {
 public:
  SingleThreaded();
  ~SingleThreaded();
};

struct Operand {
  const void* data;
  int64_t leading;
  bool transposed;
};

// Row-major c = a * b, or c += a * b. Returns false if there is no BLAS, or it can't take this type or size.
bool gemm(cp_dtype dtype, int64_t m, int64_t n, int64_t k, Operand a, Operand b, void* c, int64_t c_leading, bool add);

}  // namespace convprim::blas
