#include "convprim_cpu/winograd/transforms.h"

namespace convprim::CP_ISA {
namespace {

template <class T, bool kOfResults>
CP_INLINE void transform_vector(const T* from, int64_t line, int64_t pitch, T* to, int64_t product_pitch) {
  const auto read = [&](int down, int across) { return load(from + down * line + across * pitch); };
  const auto write = [&](int down, int across, Vector<T> value) {
    store(to + (down * kPoints + across) * product_pitch, value);
  };
  if (kOfResults) return transform_tile<T, kTileSide, kPoints, Winograd<T>::of_results>(read, write);
  transform_tile<T, kPoints, kPoints, Winograd<T>::of_image>(read, write);
}

}  // namespace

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

#define INSTANTIATE(T)                                                                                      \
  template void transform_patch<T, false>(const Tensor&, const Patch&, const TileGrid&, Range, T*, int64_t, \
                                          const Transformed<T>&);                                           \
  template void transform_patch<T, true>(const Tensor&, const Patch&, const TileGrid&, Range, T*, int64_t,  \
                                         const Transformed<T>&);
CP_FOR_FLOAT_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
