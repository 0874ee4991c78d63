// Which pixel a place in the padding stands for, and the reverse. Given by source.py: kPaddingMode.
#pragma once

#include "convprim_gpu/common/common.cuh"

__device__ inline i64 modulo(i64 value, i64 period) { return (value % period + period) % period; }

__device__ inline i64 period_of(i64 size) {
  return kPaddingMode == PaddingMode::wrap || size == 1 ? size : 2 * size - 2 * (kPaddingMode == PaddingMode::reflect);
}

// The other position within a period that stands for the same pixel.
__device__ inline i64 mirrored(i64 at, i64 size) {
  return kPaddingMode == PaddingMode::wrap ? at : period_of(size) - at - (kPaddingMode == PaddingMode::symmetric);
}

// Under zero padding it is the place itself, which may lie outside.
__device__ inline i64 pixel_for(i64 place, const WindowAxis& axis) {
  const i64 at = place - axis.kept_first, size = axis.kept_size;
  if (kPaddingMode == PaddingMode::zeros || (at >= 0 && at < size)) return place;
  if (kPaddingMode == PaddingMode::edge) return axis.kept_first + (at < 0 ? 0 : size - 1);
  const i64 phase = modulo(at, period_of(size));
  return axis.kept_first + (phase < size ? phase : mirrored(phase, size));
}

// The same in few instructions, for padding that is shorter than what it repeats. A place beyond gets some pixel.
__device__ inline int nearby_pixel_for(int place, int kept_first, int kept_size) {
  if (kPaddingMode == PaddingMode::zeros) return place;
  constexpr int kEdgeRepeats = kPaddingMode == PaddingMode::symmetric;
  int at = place - kept_first;
  if constexpr (kPaddingMode == PaddingMode::wrap) {
    at += at < 0 ? kept_size : at >= kept_size ? -kept_size : 0;
  } else if constexpr (kPaddingMode != PaddingMode::edge) {
    at = at < 0 ? -at - kEdgeRepeats : lesser(at, 2 * kept_size - 2 + kEdgeRepeats - at);
  }
  return kept_first + max(0, min(at, kept_size - 1));
}

// The first place from `from` on that stands for this pixel.
__device__ inline i64 next_place_of(i64 pixel, i64 from, const WindowAxis& axis) {
  const i64 at = pixel - axis.kept_first, size = axis.kept_size;
  if (at < 0 || at >= size) return axis.padded_end;
  if (kPaddingMode == PaddingMode::edge) {
    if (from <= pixel) return at == 0 ? from : pixel;
    return at == size - 1 ? from : axis.padded_end;
  }
  const i64 start = from - axis.kept_first, period = period_of(size);
  return from + lesser(modulo(at - start, period), modulo(mirrored(at, size) - start, period));
}

template <class Coordinate>
__device__ inline bool may_have_copies(const WindowAxis (&axes)[3], const Position<Coordinate>& pixel) {
  bool near_edge = false;
  UNROLL for (int i = 0; kPaddingMode != PaddingMode::zeros && i < 3; ++i) {
    const WindowAxis& axis = axes[i];
    const i64 at = pixel.at[i] - axis.kept_first, after = axis.padded_end - axis.kept_first - axis.kept_size;
    const i64 reach = axis.pad > after ? axis.pad : after;
    near_edge |= reach > 0 && lesser(at, axis.kept_size - 1 - at) <= reach;
  }
  return near_edge;
}
