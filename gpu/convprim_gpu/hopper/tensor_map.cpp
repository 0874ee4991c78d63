#include "convprim_gpu/hopper/tensor_map.h"

#include <utility>

namespace convprim {
namespace {

constexpr int64_t kMaxStrideBytes = 1ll << 40;
// The driver's enums.
constexpr int kUint8 = 0, kUint16 = 1, kUint32 = 2, kTf32 = 11, kNoSwizzle = 0, kSwizzle64 = 2, kSwizzle128 = 3;
constexpr int kNotInterleaved = 0, kPromote128 = 2, kPromote256 = 3, kFillWithZeros = 0;

// Unless it rounds them, TMA only moves the elements, so any type of their size serves.
int type_of(const Box& box) {
  return box.rounds_to_tf32 ? kTf32 : box.element_bytes == 4 ? kUint32 : box.element_bytes == 2 ? kUint16 : kUint8;
}

int swizzle_of(const Box& box) { return box.channels * box.element_bytes == 128 ? kSwizzle128 : kSwizzle64; }

}  // namespace

MapAxes::MapAxes(const Tensor& tensor, int64_t channels, const int64_t* image, int spatial_axes, int64_t batch)
    : data(tensor.data) {
  suits_tma = reinterpret_cast<uintptr_t>(data) % kMapAlignment == 0 && (channels == 1 || tensor.stride[kChannel] == 1);
  size[0] = channels;
  const int64_t bytes = size_of(tensor.dtype);
  int64_t span = round_up(channels * bytes, kMapAlignment);
  bool moved = false;
  for (; rank < spatial_axes + 2; ++rank) {
    const bool is_batch = rank > spatial_axes;
    size[rank] = is_batch ? batch : image[3 - rank];
    const int64_t stride = size[rank] == 1 ? span : tensor.stride[is_batch ? kSample : 5 - rank] * bytes;
    suits_tma &= stride >= span && stride % kMapAlignment == 0 && stride < kMaxStrideBytes;
    pixels_evenly_spaced &= !moved || stride == span;
    if (!moved) pixel_bytes = stride;
    moved |= size[rank] > 1;
    stride_bytes[rank - 1] = stride;
    span = stride * size[rank];
  }
}

bool has_whole_planes(const Tensor& image, int64_t batch, int64_t channels, const int64_t* size) {
  const int64_t bytes = size_of(image.dtype);
  int64_t span = volume(size);
  for (const auto& [axis, count] : {std::pair{kChannel, channels}, {kSample, batch}}) {
    const int64_t stride = count > 1 ? image.stride[axis] : span;
    if (stride < span || stride * bytes % kMapAlignment || stride * bytes >= kMaxStrideBytes) return false;
    span = stride * count;
  }
  return reinterpret_cast<uintptr_t>(image.data) % kMapAlignment == 0 &&
         same_strides(image, channels_first(image.data, image.dtype, channels, size),
                      {1, 1, size[0], size[1], size[2]});
}

TensorMap plane_map(const Tensor& image, int64_t batch, int64_t channels, int64_t pixels, const Box& box) {
  const u64 plane_bytes = (channels > 1 ? image.stride[kChannel] : pixels) * box.element_bytes;
  const u64 stride_bytes[] = {plane_bytes,
                              batch > 1 ? image.stride[kSample] * box.element_bytes : plane_bytes * channels};
  const u64 size[] = {u64(pixels), u64(channels), u64(batch)};
  const u32 extent[] = {u32(box.channels), u32(box.lines), 1}, steps[] = {1, 1, 1};
  TensorMap map;
  driver().encode_tiled(&map, type_of(box), 3, image.data, size, stride_bytes, extent, steps, kNotInterleaved,
                        swizzle_of(box), kPromote256, kFillWithZeros);
  return map;
}

TensorMap tiled_map(void* data, const u64 (&size)[3], const u64 (&stride_bytes)[2], const Box& box) {
  const u32 extent[] = {u32(box.channels), 1, u32(box.lines)}, steps[] = {1, 1, 1};
  TensorMap map;
  driver().encode_tiled(&map, type_of(box), 3, data, size, stride_bytes, extent, steps, kNotInterleaved,
                        swizzle_of(box), kPromote128, kFillWithZeros);
  return map;
}

TensorMap box_map(const MapAxes& image, const Box& lines, const int (&extents)[4], int w_step, bool swizzles) {
  const u32 spans[] = {u32(lines.channels), u32(extents[0] * w_step), u32(extents[1]), u32(extents[2]),
                       u32(extents[3])};
  const u32 steps[] = {1, u32(w_step), 1, 1, 1};
  TensorMap map;
  driver().encode_tiled(&map, type_of(lines), 5, image.data, image.size, image.stride_bytes, spans, steps,
                        kNotInterleaved, swizzles ? swizzle_of(lines) : kNoSwizzle, kPromote128, kFillWithZeros);
  return map;
}

TensorMap im2col_map(const MapAxes& image, const Sm90Axis (&axes)[3], const Box& box) {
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
  driver().encode_im2col(&map, type_of(box), image.rank, image.data, image.size, image.stride_bytes, lower, upper,
                         box.channels, box.lines, steps, kNotInterleaved, swizzle_of(box), kPromote128, kFillWithZeros);
  return map;
}

}  // namespace convprim
