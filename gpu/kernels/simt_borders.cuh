// What cuda:simt does at the edges of the image, beyond reading zeros.
#pragma once

#include "simt_addressing.cuh"

namespace convprim {

__device__ inline i64 modulo(i64 value, i64 period) { return (value % period + period) % period; }

__device__ inline i64 period_of(i64 size) {
  return kPaddingMode == PaddingMode::wrap || size == 1 ? size : 2 * size - 2 * (kPaddingMode == PaddingMode::reflect);
}

// The other position within a period that stands for the same pixel.
__device__ inline i64 mirrored(i64 at, i64 size) {
  return kPaddingMode == PaddingMode::wrap ? at : period_of(size) - at - (kPaddingMode == PaddingMode::symmetric);
}

// The pixel that a place stands for under the padding mode.
__device__ inline i64 pixel_for(i64 place, const SimtAxis& axis) {
  const i64 at = place - axis.kept_first, size = axis.kept_size;
  if (at >= 0 && at < size) return place;
  if (kPaddingMode == PaddingMode::edge) return axis.kept_first + (at < 0 ? 0 : size - 1);
  const i64 phase = modulo(at, period_of(size));
  return axis.kept_first + (phase < size ? phase : mirrored(phase, size));
}

// The first place from `from` on that stands for this pixel.
__device__ inline i64 next_place_of(i64 pixel, i64 from, const SimtAxis& axis) {
  const i64 at = pixel - axis.kept_first, size = axis.kept_size;
  if (at < 0 || at >= size) return axis.padded_end;
  if (kPaddingMode == PaddingMode::edge) {
    if (from <= pixel) return at == 0 ? from : pixel;
    return at == size - 1 ? from : axis.padded_end;
  }
  const i64 start = from - axis.kept_first, period = period_of(size);
  return from + lesser(modulo(at - start, period), modulo(mirrored(at, size) - start, period));
}

template <bool kConjugate, class T>
__device__ inline Wide widened(T value) {
  if constexpr (kConjugate) {
    return value.conjugate();
  } else {
    return Wide(value);
  }
}

// Backward-data at one place by a plain loop over the taps that reach it. It stops early at NaN.
template <class Sum>
__device__ inline Sum plain_sum(const SimtParams& p, const Position<i64>& place, i64 group, i64 column) {
  Sum sum = 0;
  Position<i64> pixel{place.lead}, tap{0};
  const auto reaches = [&](int i) {
    pixel.at[i] = place.at[i] + p.axes[i].pad - tap.at[i] * p.axes[i].dilation;
    return pixel.at[i] >= 0 && peel(pixel.at[i], p.axes[i].stride) == 0 && pixel.at[i] < p.axes[i].a_size;
  };
  const A* a = reinterpret_cast<const A*>(p.a.data) + group * p.a_channels.divisor * p.a.stride[1];
  const B* b = reinterpret_cast<const B*>(p.b.data) + group * p.b_group_stride + column * p.b.stride[1];
  for (tap.at[0] = 0; tap.at[0] < p.axes[0].filter_taps; ++tap.at[0]) {
    for (tap.at[1] = 0; reaches(0) && tap.at[1] < p.axes[1].filter_taps; ++tap.at[1]) {
      for (tap.at[2] = 0; reaches(1) && tap.at[2] < p.axes[2].filter_taps; ++tap.at[2]) {
        if (!reaches(2)) continue;
        const A* gradients = a + pixel.offset_in(p.a);
        const B* weights = b + tap.offset_in(p.b);
        for (i64 k = 0; k < p.a_channels.divisor; ++k) {
          sum += Sum(gradients[k * p.a.stride[1]]) * widened<kConjugateB>(weights[k * p.b.stride[0]]);
        }
        if (is_nan(sum)) return sum;
      }
    }
  }
  return sum;
}

__device__ inline bool may_have_copies(const SimtParams& p, const Place& pixel) {
  bool near_edge = false;
  UNROLL for (int i = 0; i < 3; ++i) {
    const SimtAxis& axis = p.axes[i];
    const i64 at = pixel.at[i] - axis.kept_first, after = axis.padded_end - axis.kept_first - axis.kept_size;
    const i64 reach = axis.pad > after ? axis.pad : after;
    near_edge |= reach > 0 && lesser(at, axis.kept_size - 1 - at) <= reach;
  }
  return near_edge;
}

// Puts right a sum of backward-data. A NaN may be only an infinite weight times a zero from beyond y's edge, so it is
// summed again. Under a padding mode, a pixel also collects the gradients of its copies in the padding.
template <class Sum>
__device__ inline void correct(const SimtParams& p, const Place& pixel, i64 group, i64 column, Sum& sum) {
  Position<i64> place{pixel.lead, {pixel.at[0], pixel.at[1], pixel.at[2]}};
  if (is_nan(sum)) sum = plain_sum<Sum>(p, place, group, column);
  if (kPaddingMode != PaddingMode::zeros && may_have_copies(p, pixel)) {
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
}

}  // namespace convprim
