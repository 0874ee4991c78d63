// The second step of backward-weights on tensor cores and over boxes: adds up
// [part][y channel][tap][x channel of the group].
// Given by the builder: kCorrects, if a sum may be wrongly not finite.
#pragma once

#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/common/limbs.cuh"
#include "convprim_gpu/common/plain_sums.cuh"
#include "convprim_gpu/reductions/parts.cuh"

__device__ inline void store_gradients(const Parts& parts, const ReduceParams& p, i64 first_cell,
                                       Pack<float, kReduceVector> sums) {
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
  for (i64 cell = first_cell; cell < lesser(first_cell + kReduceVector, parts.cells); ++cell) {
    float sum = sums.at[0];
    UNROLL for (int i = 1; i < kReduceVector; ++i) sums.at[i - 1] = sums.at[i];
    channel = peel(index = cell, p.channels);
    tap = Position<int>::of_pixel(index, p.taps[0], p.taps[1], p.taps[2]);
    if (kCorrects && is_doubtful(sum)) {
      // Where the parts follow the samples, the first doubtful one is close to a NaN that ends the loop.
      const float* partials = static_cast<const float*>(parts.data) + cell;
      int part = 0;
      while (part < parts.count - 1 && !is_doubtful(partials[part * parts.pitch])) ++part;
      sum = plain_weight_sum<double>(p.plain, tap, channel, part * p.plain.batch / parts.count);
    }
    store_gradient(gradients, p.accumulates, tap.offset_in(gradients) + channel * gradients.stride[1], sum);
  }
}

REDUCE_KERNEL weights_reduce(const __grid_constant__ Parts parts, const __grid_constant__ ReduceParams p) {
  Reduction<float, kReduceVector> own{parts};
  i64 filter = own.cell;
  const bool is_tail = p.tail_parts != parts.count && peel(filter, p.filter_size) >= p.first_tail_cell;
  if (own.add_up(is_tail ? p.tail_parts : parts.count)) store_gradients(parts, p, own.cell, own.sums);
}
