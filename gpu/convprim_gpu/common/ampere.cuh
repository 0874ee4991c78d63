// The asynchronous copies and warp-wide matrix instructions of compute capability 8.0 and up.
#pragma once

#include "convprim_gpu/common/common.cuh"

extern __shared__ Piece shared_pieces[];

__device__ inline u32 shared_start() { return __cvta_generic_to_shared(shared_pieces); }

namespace async {

// Writes zeros, and reads nothing, unless the source exists.
template <int kBytes = 16>
__device__ inline void copy(u32 target, const void* source, bool exists) {
#define COPY(caches)                                                                                            \
  asm volatile("cp.async." caches ".shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(kBytes), \
               "r"(exists ? kBytes : 0)                                                                         \
               : "memory")
  if constexpr (kBytes == 16) COPY("cg");
  if constexpr (kBytes < 16) COPY("ca");  // only whole pieces may go around L1
#undef COPY
}
__device__ inline void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
__device__ inline void wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace async

// Behind an `if`, the compiler would also move the work that makes the value, and branch around it.
template <class T>
__device__ inline void store_if(bool wanted, void* target, const T& value) {
#define STORE_IF(form, ...)                                                                                       \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global" form "; }" ::"r"(int(wanted)), \
               "l"(target), __VA_ARGS__)
  static_assert(sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8);
  const u32* words = reinterpret_cast<const u32*>(&value);
  if constexpr (sizeof(T) == 2) STORE_IF(".b16 [%1], %2", "h"(reinterpret_cast<const unsigned short&>(value)));
  if constexpr (sizeof(T) == 4) STORE_IF(".b32 [%1], %2", "r"(words[0]));
  if constexpr (sizeof(T) == 8) STORE_IF(".v2.b32 [%1], {%2, %3}", "r"(words[0]), "r"(words[1]));
#undef STORE_IF
}

// A warp reads 8 x 8 matrices of 16-bit values; each lane gives one row.
__device__ inline void load_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row));
}
__device__ inline void load_transposed(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row));
}
__device__ inline void load_transposed(u32 (&words)[2], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(row));
}

// 16 x 8 sums over a depth of 16. Lane l holds columns 2 (l % 4) and the next, of row l / 4 and of the row 8 below.
#define DEFINE_MMA(Half, kind)                                                             \
  __device__ inline void mma(Half, float (&sums)[4], const u32(&a)[4], const u32(&b)[2]) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." kind "." kind                             \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));               \
  }
DEFINE_MMA(bfloat16, "bf16")
DEFINE_MMA(float16, "f16")
#undef DEFINE_MMA
