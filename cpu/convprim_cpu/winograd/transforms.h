// Winograd's F(4 x 4, 3 x 3). A tile of 4 x 4 results takes 36 products in place of 144, by way of polynomials' values
// at 0, +-kNear, +-kFar and infinity. These points round better than the usual 1 and 2. The taps along the depth are
// summed as they are.
#pragma once

#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

constexpr int kTileSide = 4, kPoints = 6, kProducts = kPoints * kPoints, kFilterSide = 3, kMostDepthTaps = 3;

// Each transform works along one axis. Backward-weights uses the adjoints of the last two.
template <class T>
struct Winograd {
  using V = Vector<T>;
  static constexpr T kNear = 0.625, kFar = 1.5, kNear2 = kNear * kNear, kFar2 = kFar * kFar;
  static constexpr T kAtZero = 1 / (kNear2 * kFar2), kAtNear = 1 / (2 * kNear2 * (kNear2 - kFar2)),
                     kAtFar = 1 / (2 * kFar2 * (kFar2 - kNear2));

  static CP_INLINE V add(V sum, T factor, V value) { return multiply_add(broadcast(factor), value, sum); }

  static CP_INLINE void of_image(const V (&d)[kPoints], V (&out)[kPoints]) {
    const V near_even = add(d[4], -kFar2, d[2]), near_odd = add(d[3], -kFar2, d[1]);
    const V far_even = add(d[4], -kNear2, d[2]), far_odd = add(d[3], -kNear2, d[1]);
    out[0] = add(near_even, -kNear2, add(d[2], -kFar2, d[0]));
    out[1] = add(near_even, kNear, near_odd), out[2] = add(near_even, -kNear, near_odd);
    out[3] = add(far_even, kFar, far_odd), out[4] = add(far_even, -kFar, far_odd);
    out[5] = add(add(d[5], -kFar2, d[3]), -kNear2, near_odd);
  }

  static CP_INLINE void of_filter(const V (&g)[kFilterSide], V (&out)[kPoints]) {
    const V near_even = add(g[0], kNear2, g[2]), far_even = add(g[0], kFar2, g[2]);
    out[0] = g[0] * kAtZero;
    out[1] = add(near_even, kNear, g[1]) * kAtNear, out[2] = add(near_even, -kNear, g[1]) * kAtNear;
    out[3] = add(far_even, kFar, g[1]) * kAtFar, out[4] = add(far_even, -kFar, g[1]) * kAtFar;
    out[5] = g[2];
  }

  static CP_INLINE void to_results(const V (&m)[kPoints], V (&out)[kTileSide]) {
    const V near_sum = m[1] + m[2], near_gap = (m[1] - m[2]) * kNear, far_sum = m[3] + m[4],
            far_gap = (m[3] - m[4]) * kFar;
    out[0] = m[0] + near_sum + far_sum;
    out[1] = near_gap + far_gap;
    out[2] = add(near_sum * kNear2, kFar2, far_sum);
    out[3] = add(add(m[5], kNear2, near_gap), kFar2, far_gap);
  }

  static CP_INLINE void of_results(const V (&y)[kTileSide], V (&out)[kPoints]) {
    const V near_even = add(y[0], kNear2, y[2]), near_odd = add(y[1], kNear2, y[3]);
    const V far_even = add(y[0], kFar2, y[2]), far_odd = add(y[1], kFar2, y[3]);
    out[0] = y[0];
    out[1] = add(near_even, kNear, near_odd), out[2] = add(near_even, -kNear, near_odd);
    out[3] = add(far_even, kFar, far_odd), out[4] = add(far_even, -kFar, far_odd);
    out[5] = y[3];
  }

  static CP_INLINE void to_filter(const V (&m)[kPoints], V (&out)[kFilterSide]) {
    const V near_sum = (m[1] + m[2]) * kAtNear, far_sum = (m[3] + m[4]) * kAtFar;
    out[0] = add(near_sum + far_sum, kAtZero, m[0]);
    out[1] = add((m[1] - m[2]) * (kNear * kAtNear), kFar * kAtFar, m[3] - m[4]);
    out[2] = add(add(m[5], kNear2, near_sum), kFar2, far_sum);
  }
};

// Applies kTransform down and then across. It calls read(down, across) and write(down, across, vector).
template <class T, int kIn, int kOut, void (*kTransform)(const Vector<T> (&)[kIn], Vector<T> (&)[kOut]), class Read,
          class Write>
CP_INLINE void transform_tile(const Read& read, const Write& write) {
  Vector<T> halfway[kOut][kIn], in[kIn], out[kOut];
  CP_UNROLL for (int across = 0; across < kIn; ++across) {
    CP_UNROLL for (int down = 0; down < kIn; ++down) in[down] = read(down, across);
    kTransform(in, out);
    CP_UNROLL for (int down = 0; down < kOut; ++down) halfway[down][across] = out[down];
  }
  CP_UNROLL for (int down = 0; down < kOut; ++down) {
    kTransform(halfway[down], out);
    CP_UNROLL for (int across = 0; across < kOut; ++across) write(down, across, out[across]);
  }
}

// A box's tiles, as [sample][depth][down][across].
struct TileGrid {
  int64_t down, across;

  explicit TileGrid(const Box& box)
      : down(ceil_div(box.at[1].count, kTileSide)), across(ceil_div(box.at[2].count, kTileSide)) {}
  int64_t plane() const { return down * across; }
  Box whole(Box box) const {
    box.at[1].count = down * kTileSide, box.at[2].count = across * kTileSide;
    return box;
  }
};

// A patch's tiles after their transform: for each product, slabs of [plane][tile].
template <class T>
struct Transformed {
  Slabs<T> slabs;
  int64_t product_pitch;

  Transformed(T* data, int64_t tiles, int64_t channels, int64_t slab_width)
      : slabs(Slabs<T>::of(data, tiles, slab_width)) {
    product_pitch = (ceil_div(channels, slab_width) | 1) * slabs.pitch;
  }
  const T* product(int64_t index) const { return slabs.data + index * product_pitch; }
};

template <class T, bool kOfResults>
CP_INLINE void transform_vector(const T* from, int64_t line, int64_t pitch, T* to, int64_t product_pitch) {
  const auto read = [&](int down, int across) { return load(from + down * line + across * pitch); };
  const auto write = [&](int down, int across, Vector<T> value) {
    store(to + (down * kPoints + across) * product_pitch, value);
  };
  if (kOfResults) return transform_tile<T, kTileSide, kPoints, Winograd<T>::of_results>(read, write);
  transform_tile<T, kPoints, kPoints, Winograd<T>::of_image>(read, write);
}

// Gathers a patch of the image, or with kOfResults of y, by way of `buffer`, which holds one plane of `pitch` channels.
template <class T, bool kOfResults>
void transform_patch(const Tensor& image, const Patch& patch, const TileGrid& grid, Range channels, T* buffer,
                     int64_t pitch, const Transformed<T>& target) {
  const int64_t line = patch.axes[2].length * pitch, product_pitch = target.product_pitch;
  const Slabs<T> slabs = target.slabs;
  T* tile = slabs.data;
  Patch plane = patch;
  plane.samples.count = plane.axes[0].length = 1;
  for (int64_t i = 0; i < patch.samples.count * patch.axes[0].length; ++i) {
    plane.samples.first = patch.samples.first + i / patch.axes[0].length;
    plane.axes[0].first = patch.axes[0].first + i % patch.axes[0].length;
    gather(image, plane, channels, Slabs<T>{buffer, pitch, 0});
    for (int64_t index = 0; index < grid.plane(); ++index, tile += slabs.width) {
      const T* from = buffer + (index / grid.across * line + index % grid.across * pitch) * kTileSide;
      T* to = tile;
      for (int64_t channel = 0, in_slab = 0; channel < channels.count; channel += kLanes<T>, from += kLanes<T>) {
        transform_vector<T, kOfResults>(from, line, pitch, to + in_slab, product_pitch);
        if ((in_slab += kLanes<T>) == slabs.width) in_slab = 0, to += slabs.pitch;
      }
    }
  }
}

}  // namespace convprim::CP_ISA
