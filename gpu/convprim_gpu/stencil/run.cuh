// A thread's run: neighbours along the last column, whose sums share the values that it reads.
//
// Given by builder.py: the types Src, Dst, Sum and Coordinate; kColumns, kRun, kPaddingMode, kIsMean, kSkipsZeros,
// kFirstSum and kJoins.
#pragma once

#include "convprim_conf/runtime/stencil_results.h"
#include "convprim_gpu/common/padding.cuh"
#include "convprim_gpu/stencil/weights.cuh"

constexpr int kLast = kColumns - 1;
constexpr bool kPads = kPaddingMode == PaddingMode::zeros;

// Left alone, the compiler multiplies in 64 bits.
template <class Byte>
__device__ inline Byte* stepped(Byte* from, Coordinate steps, Coordinate stride) {
  if (sizeof(Coordinate) == 8) return from + steps * stride;
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(int(steps)), "r"(int(stride)));
  return from;
}

class Run {
 public:
  const char* src;               // at the start of each column
  Coordinate at[kColumns] = {};  // of the first result

  // A thread that has none repeats the first, and stores nothing.
  __device__ explicit Run(const StencilParams& p) : src(p.src), p_(p), target_{p.dst} {
    const Coordinate own = own_index();
    Coordinate index = own < p.runs ? own : 0;
    const auto locate = [&](const ThreadAxis& axis) {
      const Coordinate place = peel(index, axis.count) * (axis.column == kLast ? kRun : 1);
      src = stepped(src, place, axis.src_stride);
      target_.first = stepped(target_.first, place, axis.dst_stride);
      UNROLL for (int column = 0; column < kColumns; ++column) at[column] = axis.column == column ? place : at[column];
    };
    locate(p.axes[0]), locate(p.axes[1]);  // the launcher lists two or more
#pragma unroll 1
    for (int i = 2; i < p.rank; ++i) locate(p.axes[i]);
    target_.count = own < p.runs ? lesser<Coordinate>(p.columns[kLast].size - at[kLast], kRun) : 0;
    UNROLL for (Sum& sum : sums_) sum = kFirstSum;
  }

  // In float64 each product is rounded, so that every processor gives the same bits.
  template <class Weights>
  __device__ void add(const Weights& weights, int term, const Sum (&values)[kRun]) {
    const Sum weight = weights[term];
    const bool is_skipped = kSkipsZeros && weights.is_zero(term);
    UNROLL for (int i = 0; i < kRun; ++i) {
      const Sum product = sizeof(Sum) == 8 && !kIsMean ? rounded_product(values[i], weight) : values[i] * weight;
      if (!is_skipped) sums_[i] += product;
    }
  }

  __device__ void store() const {
    Dst results[kRun];
    UNROLL for (int i = 0; i < kRun; ++i) results[i] = stored_as<Dst>(kIsMean ? sums_[i] / p_.taps : sums_[i]);
    if (!p_.runs_are_adjacent) {
      UNROLL for (int i = 0; i < kRun; ++i) store(target_, i, results[i]);
      return;
    }
    // The warp deals its results out anew, or each store would write a part of many sectors.
    __shared__ Target targets[kStencilThreads];
    __shared__ Dst dealt[kStencilThreads * kRun];
    targets[threadIdx.x] = target_;
    UNROLL for (int i = 0; i < kRun; ++i) dealt[threadIdx.x * kRun + i] = results[i];
    __syncwarp();
    UNROLL for (int turn = 0; turn < kRun; ++turn) {
      const u32 own = (threadIdx.x / 32 * kRun + turn) * 32 + threadIdx.x % 32;
      store(Target(targets[own / kRun]), own % kRun, dealt[own]);
    }
  }

 private:
  struct alignas(16) Target {
    char* first;
    int count;
  };

  // The warps of a block take neighbouring rows, whose windows overlap in L1.
  __device__ Coordinate own_index() const {
    Coordinate block = blockIdx.x;
    if (!p_.across) return block * kStencilThreads + threadIdx.x;
    const Coordinate across = p_.across, within_row = peel(block, p_.strips) * 32 + threadIdx.x % 32;
    return within_row < across ? (block * (kStencilThreads / 32) + threadIdx.x / 32) * across + within_row
                               : Coordinate(p_.runs);
  }

  __device__ void store(const Target& target, int i, Dst result) const {
    Dst* const to = reinterpret_cast<Dst*>(stepped(target.first, i, p_.run_stride));
    __builtin_assume(__isGlobal(to));
    if (i >= target.count) return;
    *to = kJoins ? joined(result, p_.adds ? *to : result, {p_.squares, p_.adds, p_.takes_root}) : result;
  }

  const StencilParams& p_;
  Target target_;
  Sum sums_[kRun];
};
