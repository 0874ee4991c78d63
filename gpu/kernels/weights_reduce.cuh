// The second step of backward-weights on tensor cores: adds up [part][y channel][tap][x channel of the group] in a
// fixed order. A block takes a run of weights, kReduceVector to a thread, and its other threads share out the parts.
// Given by gpu/sources.py: kCorrects, if a sum may be wrongly not finite.
#pragma once

#include "limbs.cuh"
#include "plain_sums.cuh"

namespace convprim {

__device__ inline void store_gradient(const DeviceTensor& gradients, bool accumulates, i64 offset, float sum) {
  Out& out = reinterpret_cast<Out*>(gradients.data)[offset];
  out = Out(accumulates ? sum + float(out) : sum);
}

__device__ inline int parts_of(const ReduceParams& p, i64 cell) {
  return p.tail_parts == p.parts || peel(cell, p.filter_size) < p.first_tail_cell ? p.parts : p.tail_parts;
}

extern "C" __global__ void __launch_bounds__(kReduceThreads) weights_reduce(const __grid_constant__ ReduceParams p) {
  using Vector = Pack<float, kReduceVector>;
  __shared__ Vector shares[kReduceThreads];
  const int lanes = 1 << p.lanes_log2, lane = threadIdx.x % lanes, sharers = kReduceThreads >> p.lanes_log2;
  const i64 first_cell = i64(blockIdx.x) * lanes * kReduceVector;
  Vector share{};
  if (const i64 cell = first_cell + lane * kReduceVector; cell < p.cells) {
    const int parts = parts_of(p, cell);
#pragma unroll 8
    for (int part = threadIdx.x >> p.lanes_log2; part < parts; part += sharers) {
      const Vector more = *reinterpret_cast<const Vector*>(p.partials + part * p.part_pitch + cell);
      UNROLL for (int i = 0; i < kReduceVector; ++i) share.at[i] += more.at[i];
    }
  }
  shares[threadIdx.x] = share;
  __syncthreads();

#pragma unroll 1
  for (int own = threadIdx.x; own < lanes * kReduceVector && first_cell + own < p.cells; own += kReduceThreads) {
    float sum = 0;
    for (int sharer = 0; sharer < sharers; ++sharer)
      sum += shares[sharer * lanes + own / kReduceVector].at[own % kReduceVector];
    sum = without_lift(sum);
    i64 index = first_cell + own;
    const i64 channel = peel(index, p.channels);
    const auto tap = Position<int>::of_pixel(index, p.taps[0], p.taps[1], p.taps[2]);
    if (kCorrects && is_doubtful(sum)) {
      // Where the parts follow the samples, the first doubtful one is close to a NaN that ends the loop.
      int part = 0;
      while (part < p.parts - 1 && !is_doubtful(p.partials[part * p.part_pitch + first_cell + own])) ++part;
      sum = plain_weight_sum<double>(p.plain, tap, channel, part * p.plain.batch / p.parts);
    }
    const DeviceTensor& gradients = p.plain.weights;
    store_gradient(gradients, p.accumulates, tap.offset_in(gradients) + channel * gradients.stride[1], sum);
  }
}

}  // namespace convprim
