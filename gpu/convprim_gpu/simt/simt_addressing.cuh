// Where the rows and the depth of cuda:simt's GEMM lie in the tensors.
//
// A cell of the im2col matrix is at (a pixel's offset + a tap's offset), if (the pixel's place + the tap's place) is
// inside the image. That is symmetric, so one kernel serves every pass: rows are pixels and depth is (tap, channel),
// or the other way round for backward-weights.
#pragma once

#include "convprim_conf/runtime/scatter.h"
#include "convprim_gpu/common/common.cuh"
#include "convprim_gpu/simt/params.h"

using Place = Position<Coordinate>;

// Far enough outside that no place can bring it back in, and near enough that two of it don't overflow.
constexpr Coordinate kNowhere = -(Coordinate(1) << (8 * sizeof(Coordinate) - 2));

// A precomputed pointer step: one row's or one depth's share of an address.
struct alignas(16) Step {
  Coordinate place[3];
  int exists;
  i64 a_offset, b_offset;
};

struct Phase {
  Coordinate a_first[3], first_tap[3];
  int tap_divisor[3];
  i64 tap_count;
};

struct OutRow {
  Place place;
  i64 offset;
  bool exists;
};

__device__ inline Phase make_phase(const SimtParams& p, i64 index) {
  Phase phase{{}, {}, {}, 1};
  UNROLL for (int i = 2; i >= 0; --i) {
    const SimtAxis& axis = p.axes[i];
    const WindowAxis& window = p.plain.axes[i];
    if constexpr (kPass == Pass::backward_data) {
      // The taps that reach this residue solve tap * dilation = residue + pad, modulo the stride.
      const i64 reach = peel(index, axis.phases) + window.pad;
      i64 lifted = reach + (window.stride.divisor << 31);
      i64 residue = peel(lifted, window.stride);
      const bool solvable = peel(residue, axis.common) == 0;
      i64 product = residue * axis.inverse;
      const i64 first_tap = peel(product, axis.period);
      const bool reached = solvable && first_tap < window.taps;
      const bool fewer = first_tap + (axis.taps[0].divisor - 1) * axis.period.divisor >= window.taps;
      phase.first_tap[i] = first_tap;
      phase.a_first[i] = reached ? (reach - first_tap * window.dilation) / window.stride.divisor : 0;
      phase.tap_divisor[i] = fewer;
      phase.tap_count *= reached ? axis.taps[fewer].divisor : 0;
    } else {
      phase.a_first[i] = -window.pad;
      phase.tap_count *= window.taps;
    }
  }
  return phase;
}

__device__ inline Place pixel_at(const SimtParams& p, i64 index) {
  return Place::of_pixel(index, p.axes[0].pixels, p.axes[1].pixels, p.axes[2].pixels);
}

__device__ inline Place tap_at(const SimtParams& p, const int (&divisor)[3], i64 index) {
  const i64 channel = peel(index, p.a_channels);
  Place tap =
      Place::of_pixel(index, p.axes[0].taps[divisor[0]], p.axes[1].taps[divisor[1]], p.axes[2].taps[divisor[2]]);
  tap.lead = channel;
  return tap;
}

__device__ inline Step pixel_step(const SimtParams& p, const Phase& phase, i64 index, i64 end) {
  if (index >= end) return {{kNowhere}, false};
  const Place pixel = pixel_at(p, index);
  Place in_a = pixel;
  UNROLL for (int i = 0; i < 3; ++i) in_a.at[i] = phase.a_first[i] + pixel.at[i] * Coordinate(p.axes[i].pixel_step);
  const i64 b_offset = kPass == Pass::backward_weights ? pixel.offset_in(p.b) : 0;
  return {{in_a.at[0], in_a.at[1], in_a.at[2]}, true, in_a.offset_in(p.a), b_offset};
}

__device__ inline Step tap_step(const SimtParams& p, const Phase& phase, i64 index, i64 end) {
  if (index >= end) return {{kNowhere}, false};
  Place tap = tap_at(p, phase.tap_divisor, index), in_a = tap;
  UNROLL for (int i = 0; i < 3; ++i) {
    in_a.at[i] = tap.at[i] * Coordinate(p.axes[i].tap_step);
    if (kPass == Pass::backward_data) tap.at[i] = phase.first_tap[i] + tap.at[i] * p.axes[i].period.divisor;
  }
  const i64 a_offset = tap.lead * p.a.stride[1] + in_a.spatial_offset_in(p.a);
  return {{in_a.at[0], in_a.at[1], in_a.at[2]}, true, a_offset, tap.offset_in(p.b)};
}

// Negative for a pixel that is dropped.
__device__ inline i64 scattered_row(const ScatterParams& scatter, const Place& pixel) {
  return convprim::scattered_row(scatter.indices.data, pixel.offset_in(scatter.indices), scatter.index_bytes,
                                 scatter.is_signed, scatter.rows);
}

__device__ inline OutRow out_row(const SimtParams& p, i64 phase, i64 row) {
  Place place = kPass == Pass::backward_weights ? tap_at(p, {0, 0, 0}, row) : pixel_at(p, row);
  bool exists = row < p.rows.divisor;
  if constexpr (kPass == Pass::backward_data) {
    UNROLL for (int i = 2; i >= 0; --i) {
      place.at[i] = place.at[i] * p.plain.axes[i].stride.divisor + peel(phase, p.axes[i].phases);
      exists = exists && place.at[i] < p.plain.axes[i].x_size;
    }
  }
  if constexpr (kScatters) {
    const i64 target = exists ? scattered_row(p.scatter, place) : -1;
    return {place, target * p.out.stride[0], target >= 0};
  } else {
    return {place, place.offset_in(p.out), exists};
  }
}
