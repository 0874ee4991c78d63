// Hopper's asynchronous instructions.
#pragma once

#include "convprim_gpu/common/common.cuh"
#include "convprim_gpu/hopper/params.h"

// A tile in shared memory has lines of 64 or 128 bytes, whose pieces are permuted by which 128 bytes they lie in.
template <int kLineBytes>
__device__ inline u32 swizzled(u32 tile, int line, int piece) {
  return tile + line * kLineBytes + (piece ^ line * kLineBytes / 128 % (kLineBytes / 16)) * 16;
}

// The same for any address in tiles that start on 1,024 bytes.
template <int kLineBytes>
__device__ inline u32 with_swizzle(u32 address) {
  return address ^ (address >> 3 & kLineBytes - 16);
}

struct Barrier {
  u32 address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // When this thread's `cp.async` copies have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  __device__ void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void sync_warpgroup(int barrier) { asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory"); }

// Makes the writes to shared memory that this thread has made or waited for visible to TMA and wgmma.
__device__ inline void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
__device__ inline void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ inline void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

namespace tma {

__device__ inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where kMulticasts, a load goes to the same places in both blocks of a cluster of two.
constexpr unsigned short kBothBlocks = 0b11;

template <bool kMulticasts = false>
__device__ inline void load(u32 tile, const TensorMap& map, Barrier done, int inner, int middle, int outer) {
#define LOAD(form, blocks)                                                                         \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" form  \
               " [%0], [%1, {%3, %4, %5}], [%2]" blocks ";" ::"r"(tile),                           \
               "l"(&map), "r"(done.address), "r"(inner), "r"(middle), "r"(outer), "h"(kBothBlocks) \
               : "memory")
  if constexpr (kMulticasts) LOAD(".multicast::cluster", ", %6");
  if constexpr (!kMulticasts) LOAD("", "");
#undef LOAD
}

__device__ inline void load_box(u32 box, const TensorMap& map, Barrier done, int channel, const Position<int>& corner) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
      "[%2];"
      :
      : "r"(box), "l"(&map), "r"(done.address), "r"(channel), "r"(corner.at[2]), "r"(corner.at[1]), "r"(corner.at[0]),
        "r"(int(corner.lead))
      : "memory");
}

__device__ inline void load_bytes(u32 target, const void* source, int bytes, Barrier done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(target), "l"(source), "r"(bytes), "r"(done.address)
               : "memory");
}

// Loads one tap of consecutive pixels. `corner` is the first pixel's window and `tap` the offset in it, as (d, h, w).
template <int kSpatialAxes, bool kMulticasts = false>
__device__ inline void load_im2col(u32 tile, const TensorMap& map, Barrier done, int channel, int sample,
                                   const int (&corner)[3], const unsigned short (&tap)[3]) {
#define LOAD(rank, coordinates, offsets, form, blocks)                                                         \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" form \
               " [%0], [%1, {%3, " coordinates ", %7}], [%2], {" offsets "}" blocks ";" ::"r"(tile),           \
               "l"(&map), "r"(done.address), "r"(channel), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]),     \
               "r"(sample), "h"(tap[2]), "h"(tap[1]), "h"(tap[0]), "h"(kBothBlocks)                            \
               : "memory")
#define LOAD_IM2COL(...)                               \
  if constexpr (kMulticasts)                           \
    LOAD(__VA_ARGS__, ".multicast::cluster", ", %11"); \
  else                                                 \
    LOAD(__VA_ARGS__, "", "")
  if constexpr (kSpatialAxes == 1) LOAD_IM2COL("3d", "%4", "%8");
  if constexpr (kSpatialAxes == 2) LOAD_IM2COL("4d", "%4, %5", "%8, %9");
  if constexpr (kSpatialAxes == 3) LOAD_IM2COL("5d", "%4, %5, %6", "%8, %9, %10");
#undef LOAD_IM2COL
#undef LOAD
}

__device__ inline void store(const TensorMap& map, u32 tile, int inner, int middle, int outer) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               :
               : "l"(&map), "r"(tile), "r"(inner), "r"(middle), "r"(outer)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ inline void store_bytes(void* target, u32 source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(source), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until all but the last kPending stores have finished reading shared memory.
template <int kPending>
__device__ inline void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace tma

namespace cluster {

// Of all threads that have not exited. It orders only `publish_barriers`, since a full fence takes a microsecond.
__device__ inline void sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// The same place in another block's shared memory.
__device__ inline u32 address_in(int block, u32 own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own), "r"(block));
  return address;
}

__device__ inline void arrive_in(int block, Barrier own) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, own.address)) : "memory");
}

// The bytes complete on a barrier of the same block.
__device__ inline void store(u32 address, const float* four, Barrier done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(done.address)
               : "memory");
}

}  // namespace cluster

namespace wgmma {

// Describes a swizzled tile. If its lines run across the depth, the next 64 rows or columns start `box_bytes` further
// on.
template <int kLineBytes>
__device__ inline u64 descriptor(u32 address, u32 box_bytes, u32 eight_lines_pitch = 8 * kLineBytes) {
  constexpr u64 kSwizzle = (kLineBytes == 128 ? 1ull : 2ull) << 62;
  return (address & 0x3ffff) / 16 | u64(box_bytes / 16) << 16 | u64(eight_lines_pitch / 16) << 32 | kSwizzle;
}

__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
__device__ inline void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving a register's reads and writes across a wait or a fence.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

__device__ inline void pin(u32& word) { asm volatile("" : "+r"(word)::"memory"); }

}  // namespace wgmma

// Of an 8 x 8 matrix of 16-bit values, of which each lane holds a pair.
__device__ inline u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A warp writes four 8 x 8 matrices of 16-bit values; each lane gives the address of one row.
template <bool kTransposes = false>
__device__ inline void store_matrices(u32 row, const u32 (&pairs)[4]) {
#define STORE_MATRICES(form)                                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                          \
               : "r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])     \
               : "memory")
  if constexpr (kTransposes) STORE_MATRICES(".trans");
  if constexpr (!kTransposes) STORE_MATRICES("");
#undef STORE_MATRICES
}
