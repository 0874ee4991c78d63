// One result by a plain loop. The fast kernels multiply by zeros that are no part of the problem, and float32 limbs
// can't hold the top of the range. Either way a wrong sum is not finite, so such sums are done again here.
//
// Given by source.py: kPass and kBackward, the types A and B, and kConjugateB.
#pragma once

#include "convprim_gpu/common/padding.cuh"

template <bool kConjugate, class Sum, class T>
__device__ inline Sum widened(T value) {
  if constexpr (kConjugate) {
    return value.conjugate();
  } else {
    return Sum(value);
  }
}

// Moves `pixel` to what one tap of `place` reads on an axis, and returns whether that is inside the image.
__device__ inline bool find_source(const WindowAxis& axis, i64 place, i64 tap, i64& pixel) {
  if constexpr (kPass == Pass::backward_data) {
    pixel = place + axis.pad - tap * axis.dilation;
    return pixel >= 0 && peel(pixel, axis.stride) == 0 && pixel < axis.y_size;
  } else {
    pixel = pixel_for(place * axis.stride.divisor - axis.pad + tap * axis.dilation, axis);
    return pixel >= 0 && pixel < axis.x_size;
  }
}

// Forward or backward-data, at one place and one channel of a group. It stops early at NaN.
template <class Sum>
__device__ inline Sum plain_sum(const PlainParams& p, const Position<i64>& place, i64 group, i64 column) {
  const DeviceTensor& image = kBackward ? p.y : p.x;
  const i64 channels = kBackward ? p.y_channels : p.x_channels, weight_step = p.weights.stride[!kBackward];
  const A* a = reinterpret_cast<const A*>(image.data) + group * channels * image.stride[1];
  const B* b = reinterpret_cast<const B*>(p.weights.data) + group * p.y_channels * p.weights.stride[0] +
               column * p.weights.stride[kBackward];
  Sum sum = 0;
  Position<i64> pixel{place.lead}, tap{0};
  for (tap.at[0] = 0; tap.at[0] < p.axes[0].taps; ++tap.at[0]) {
    for (tap.at[1] = 0; tap.at[1] < p.axes[1].taps; ++tap.at[1]) {
      for (tap.at[2] = 0; tap.at[2] < p.axes[2].taps; ++tap.at[2]) {
        bool inside = true;
        UNROLL for (int i = 0; i < 3; ++i) inside &= find_source(p.axes[i], place.at[i], tap.at[i], pixel.at[i]);
        // Padding is a zero to multiply by, but what lies beyond y's edge is not.
        if (kBackward && !inside) continue;
        const A* values = a + pixel.offset_in(image);
        const B* weights = b + tap.offset_in(p.weights);
#pragma unroll 2
        for (i64 k = 0; k < channels; ++k) {
          sum += (inside ? Sum(values[k * image.stride[1]]) : Sum(0)) *
                 widened<kConjugateB, Sum>(weights[k * weight_step]);
        }
        if (is_nan(sum)) return sum;
      }
    }
  }
  return sum;
}

// Replaces a doubtful sum. Under a padding mode, backward-data also collects the gradients of the pixel's copies.
template <class Sum, class Coordinate>
__device__ inline void correct(const PlainParams& p, const Position<Coordinate>& pixel, i64 group, i64 column,
                               bool is_doubtful, Sum& sum) {
  Position<i64> place{pixel.lead, {pixel.at[0], pixel.at[1], pixel.at[2]}};
  if (is_doubtful) sum = plain_sum<Sum>(p, place, group, column);
  if (kPass != Pass::backward_data || !may_have_copies(p.axes, pixel)) return;
  const auto start = [&](int i) { place.at[i] = next_place_of(pixel.at[i], -p.axes[i].pad, p.axes[i]); };
  const auto more = [&](int i) { return place.at[i] < p.axes[i].padded_end; };
  const auto advance = [&](int i) { place.at[i] = next_place_of(pixel.at[i], place.at[i] + 1, p.axes[i]); };
  for (start(0); more(0); advance(0)) {
    for (start(1); more(1); advance(1)) {
      for (start(2); more(2); advance(2)) {
        const bool is_copy = place.at[0] != pixel.at[0] || place.at[1] != pixel.at[1] || place.at[2] != pixel.at[2];
        if (is_copy) sum += plain_sum<Sum>(p, place, group, column);
      }
    }
  }
}

// Backward-weights at one filter (`tap.lead`), tap and channel of the group. It goes round the samples from
// `first_sample`, and stops early at NaN.
template <class Sum>
__device__ inline Sum plain_weight_sum(const PlainParams& p, const Position<int>& tap, i64 channel, i64 first_sample) {
  const A* x =
      reinterpret_cast<const A*>(p.x.data) + (tap.lead / p.y_channels * p.x_channels + channel) * p.x.stride[1];
  const B* y = reinterpret_cast<const B*>(p.y.data) + tap.lead * p.y.stride[1];
  Sum total = 0;
  for (i64 turn = 0; turn < p.batch; ++turn) {
    Position<i64> place{(first_sample + turn) % p.batch}, pixel = place;
    for (place.at[0] = 0; place.at[0] < p.axes[0].y_size; ++place.at[0]) {
      for (place.at[1] = 0; place.at[1] < p.axes[1].y_size; ++place.at[1]) {
        bool line_is_inside = true;
        UNROLL for (int i = 0; i < 2; ++i) line_is_inside &=
            find_source(p.axes[i], place.at[i], tap.at[i], pixel.at[i]);
        Sum sum = 0;
#pragma unroll 4
        for (place.at[2] = 0; place.at[2] < p.axes[2].y_size; ++place.at[2]) {
          const bool inside = find_source(p.axes[2], place.at[2], tap.at[2], pixel.at[2]) && line_is_inside;
          sum += (inside ? Sum(x[pixel.offset_in(p.x)]) : Sum(0)) * Sum(y[place.offset_in(p.y)]);
        }
        total += sum;
        if (is_nan(total)) return total;
      }
    }
  }
  return total;
}
