#include "gpu/src/tensor_map.h"

namespace convprim {
namespace {

constexpr u32 kBoxChannels = 64;
constexpr int64_t kMaxStride = (1ll << 40) / kMapElementBytes;
// The driver's enums. TMA only moves the elements, so one 16-bit type serves for both.
constexpr int kUint16 = 1, kNotInterleaved = 0, kSwizzle128 = 3, kPromote128 = 2, kFillWithZeros = 0;

}  // namespace

MapAxes::MapAxes(const Tensor& tensor, int64_t channels, const int64_t* image, int spatial_axes, int64_t batch)
    : data(tensor.data) {
  suits_tma = reinterpret_cast<uintptr_t>(data) % 16 == 0 && (channels == 1 || tensor.stride[kChannel] == 1);
  size[0] = channels;
  int64_t span = round_up(channels, kMapAlignment);
  bool moved = false;
  for (; rank < spatial_axes + 2; ++rank) {
    const bool is_batch = rank > spatial_axes;
    size[rank] = is_batch ? batch : image[3 - rank];
    const int64_t stride = size[rank] == 1 ? span : tensor.stride[is_batch ? kSample : 5 - rank];
    suits_tma &= stride >= span && stride % kMapAlignment == 0 && stride < kMaxStride;
    pixels_evenly_spaced &= !moved || stride == span;
    if (!moved) pixel_bytes = stride * kMapElementBytes;
    moved |= size[rank] > 1;
    stride_bytes[rank - 1] = stride * kMapElementBytes;
    span = stride * size[rank];
  }
}

TensorMap tiled_map(void* data, const u64 (&size)[3], const u64 (&stride_bytes)[2], u32 box_rows) {
  const u32 box[] = {kBoxChannels, 1, box_rows}, steps[] = {1, 1, 1};
  TensorMap map;
  driver().encode_tiled(&map, kUint16, 3, data, size, stride_bytes, box, steps, kNotInterleaved, kSwizzle128,
                        kPromote128, kFillWithZeros);
  return map;
}

TensorMap im2col_map(const MapAxes& image, const Sm90Axis (&axes)[3], u32 box_pixels) {
  // The corners bound where a window may start, from the image's first and last pixel. They go innermost axis first.
  int lower[3], upper[3];
  u32 steps[] = {1, 1, 1, 1, 1};
  for (int i = 0; i < image.rank - 2; ++i) {
    const Sm90Axis& axis = axes[2 - i];
    lower[i] = axis.first_corner;
    upper[i] = int(lower[i] + (axis.pixels.divisor - 1) * axis.pixel_step - (i64(image.size[i + 1]) - 1));
    steps[i + 1] = axis.pixel_step;
  }
  TensorMap map;
  driver().encode_im2col(&map, kUint16, image.rank, image.data, image.size, image.stride_bytes, lower, upper,
                         kBoxChannels, box_pixels, steps, kNotInterleaved, kSwizzle128, kPromote128, kFillWithZeros);
  return map;
}

}  // namespace convprim
