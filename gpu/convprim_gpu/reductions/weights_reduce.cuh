// The second step of backward-weights, except in cuda:simt and cuda:direct: adds up
// [part][y channel][tap][x channel of the group] in a fixed order. A block takes a run of weights, kReduceVector to a
// thread, and its other threads share out the parts.
// Given by the builder: kCorrects, if a sum may be wrongly not finite.
#pragma once

#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/common/limbs.cuh"
#include "convprim_gpu/common/plain_sums.cuh"
#include "convprim_gpu/reductions/params.h"

__device__ inline void store_gradient(const DeviceTensor& gradients, bool accumulates, i64 offset, float sum) {
  Out& out = reinterpret_cast<Out*>(gradients.data)[offset];
  out = Out(accumulates ? sum + float(out) : sum);
}

__device__ inline int parts_of(const ReduceParams& p, i64 cell) {
  return p.tail_parts == p.parts || peel(cell, p.filter_size) < p.first_tail_cell ? p.parts : p.tail_parts;
}

using WeightSums = Pack<float, kReduceVector>;

__device__ inline void store_gradients(const ReduceParams& p, i64 first_cell, WeightSums sums) {
  const DeviceTensor& gradients = p.plain.weights;
  bool has_doubts = false;
  UNROLL for (float& sum : sums.at) has_doubts |= is_doubtful(sum = without_lift(sum));
  i64 index = first_cell, channel = peel(index, p.channels);
  auto tap = Position<int>::of_pixel(index, p.taps[0], p.taps[1], p.taps[2]);
  if (channel + kReduceVector <= p.channels.divisor && !(kCorrects && has_doubts) && !p.accumulates) {
    Out* first = reinterpret_cast<Out*>(gradients.data) + tap.offset_in(gradients) + channel * gradients.stride[1];
    return store_channels(gradients, first, sums);
  }
#pragma unroll 1
  for (i64 cell = first_cell; cell < lesser(first_cell + kReduceVector, p.cells); ++cell) {
    float sum = sums.at[0];
    UNROLL for (int i = 1; i < kReduceVector; ++i) sums.at[i - 1] = sums.at[i];
    channel = peel(index = cell, p.channels);
    tap = Position<int>::of_pixel(index, p.taps[0], p.taps[1], p.taps[2]);
    if (kCorrects && is_doubtful(sum)) {
      // Where the parts follow the samples, the first doubtful one is close to a NaN that ends the loop.
      int part = 0;
      while (part < p.parts - 1 && !is_doubtful(p.partials[part * p.part_pitch + cell])) ++part;
      sum = plain_weight_sum<double>(p.plain, tap, channel, part * p.plain.batch / p.parts);
    }
    store_gradient(gradients, p.accumulates, tap.offset_in(gradients) + channel * gradients.stride[1], sum);
  }
}

extern "C" __global__ void __launch_bounds__(kReduceThreads) weights_reduce(const __grid_constant__ ReduceParams p) {
  __shared__ WeightSums shares[kReduceThreads];
  const int lanes = 1 << p.lanes_log2, sharers = kReduceThreads >> p.lanes_log2;
  const i64 cell = (i64(blockIdx.x) * lanes + (threadIdx.x & lanes - 1)) * kReduceVector;
  WeightSums sums{};
  if (cell < p.cells) {
    const int parts = parts_of(p, cell);
#pragma unroll 8
    for (int part = threadIdx.x >> p.lanes_log2; part < parts; part += sharers) {
      const auto more = *reinterpret_cast<const WeightSums*>(p.partials + part * p.part_pitch + cell);
      UNROLL for (int i = 0; i < kReduceVector; ++i) sums.at[i] += more.at[i];
    }
  }
  if (sharers > 1) {
    shares[threadIdx.x] = sums;
    __syncthreads();
#pragma unroll 8
    for (int sharer = 1; threadIdx.x < lanes && sharer < sharers; ++sharer) {
      const WeightSums more = shares[sharer * lanes + threadIdx.x];
      UNROLL for (int i = 0; i < kReduceVector; ++i) sums.at[i] += more.at[i];
    }
  }
  if (threadIdx.x < lanes && cell < p.cells) store_gradients(p, cell, sums);
}
