#include "convprim_gpu/hopper/tensor_map.h"

namespace convprim {
namespace {

constexpr int64_t kMaxStrideBytes = 1ll << 40;
// The driver's enums.
constexpr int kUint8 = 0, kUint16 = 1, kUint32 = 2, kTf32 = 11, kNoSwizzle = 0, kSwizzle64 = 2, kSwizzle128 = 3;
constexpr int kNotInterleaved = 0, kPromote128 = 2, kFillWithZeros = 0;

// Unless it rounds them, TMA only moves the elements, so any type of their size serves.
int type_of(const Box& box) {
  return box.rounds_to_tf32 ? kTf32 : box.element_bytes == 4 ? kUint32 : box.element_bytes == 2 ? kUint16 : kUint8;
}

int swizzle_of(const Box& box) { return box.channels * box.element_bytes == 128 ? kSwizzle128 : kSwizzle64; }

bool is_aligned(const void* data, int alignment = kMapAlignment) {
  return reinterpret_cast<uintptr_t>(data) % alignment == 0;
}

// In bytes, for an axis around inner ones that take `span`.
bool suits_stride(i64 stride, i64 span, int alignment = kMapAlignment) {
  return stride >= span && stride % alignment == 0 && stride < kMaxStrideBytes;
}

}  // namespace

std::pair<Image, Image> images_of(const CudaCall& call, int spatial_axes) {
  const cp_geometry& g = call.problem.geometry;
  const Image x{call, call.x(), g.groups * g.x_channels, g.x_size, call.plan.x, spatial_axes};
  const Image y{call, call.y(), g.groups * g.y_channels, g.y_size, call.plan.y, spatial_axes};
  return call.problem.pass == CP_BACKWARD_DATA ? std::pair{y, x} : std::pair{x, y};
}

MapAxes Image::axes(const Tensor& where) const {
  MapAxes map;
  map.data = where.data;
  map.suits_tma = is_aligned(where.data) && (channels == 1 || where.stride[kChannel] == 1);
  map.size[0] = channels;
  int64_t span = round_up(channels * bytes(), kMapAlignment);
  bool moved = false;
  for (int& axis = map.rank; axis < spatial_axes + 2; ++axis) {
    const bool is_batch = axis > spatial_axes;
    const int64_t count = map.size[axis] = is_batch ? batch() : size[3 - axis];
    const int64_t stride = count == 1 ? span : where.stride[is_batch ? kSample : 5 - axis] * bytes();
    map.suits_tma &= suits_stride(stride, span);
    map.pixels_evenly_spaced &= !moved || stride == span;
    if (!moved) map.pixel_bytes = stride;
    moved |= count > 1;
    map.stride_bytes[axis - 1] = stride;
    span = stride * count;
  }
  return map;
}

bool Image::is_one_run() const {
  const Tensor dense = channels_last(tensor.data, tensor.dtype, channels, size);
  return is_aligned(tensor.data) && same_strides(tensor, dense, {batch(), channels, size[0], size[1], size[2]});
}

Tensor scratch_image(void* data, cp_dtype dtype, int64_t channels, const int64_t* size, bool pads_pixels) {
  return channels_last(data, dtype, pads_pixels ? round_up(channels, kMapAlignment / size_of(dtype)) : channels, size);
}

Tensor Image::in_scratch(bool pads_pixels) const {
  return scratch_image(call.region<void>(spare), tensor.dtype, channels, size, pads_pixels);
}

void Image::copy(const Tensor& source, const Tensor& target) const {
  int64_t shape[] = {batch(), channels, size[0], size[1], size[2]}, from[5], to[5];
  for (int i = 0; i < 5; ++i) from[i] = source.stride[i] * bytes(), to[i] = target.stride[i] * bytes();
  copy_strided(call.plan.reorder, 5, shape, bytes(), source.data, from, target.data, to, call.stream);
}

MapAxes Image::for_reading() const {
  if (const MapAxes own = axes(tensor); own.suits_tma) return own;
  copy(tensor, in_scratch());
  return axes(in_scratch());
}

Tensor Image::as_planes(int alignment) const {
  const Tensor dense = channels_first(call.region<void>(spare), tensor.dtype, channels, size);
  Tensor own = tensor;
  int64_t &plane = own.stride[kChannel], &sample = own.stride[kSample];
  if (channels == 1) plane = volume(size);
  if (batch() == 1) sample = plane * channels;
  const bool in_place = is_aligned(own.data, alignment) &&
                        same_strides(own, dense, {1, 1, size[0], size[1], size[2]}) &&
                        suits_stride(plane * bytes(), volume(size) * bytes(), alignment) &&
                        suits_stride(sample * bytes(), plane * channels * bytes(), alignment);
  if (!in_place) copy(tensor, dense);
  return in_place ? own : dense;
}

Tensor Image::as_matrix(int alignment) const {
  const int64_t pitch = even_pitch(tensor, {batch(), channels, size[0], size[1], size[2]});
  const bool suits = is_aligned(tensor.data, alignment) && suits_stride(pitch * bytes(), channels * bytes(), alignment);
  if (suits) return channels_last(tensor.data, tensor.dtype, pitch, size);
  copy(tensor, in_scratch(false));
  return in_scratch(false);
}

TensorMap Image::plane_map(const Box& box) const {
  return tiled_map(tensor.data, {u64(volume(size)), u64(channels), u64(batch())},
                   {u64(tensor.stride[kChannel] * bytes()), u64(tensor.stride[kSample] * bytes())}, box, true);
}

TensorMap Image::map(const Box& box, const Windows& windows) const {
  const MapAxes image = for_reading();
  // The corners bound where a window may start, from the image's first and last pixel. They go innermost axis first.
  int lower[3], upper[3];
  u32 steps[] = {1, 1, 1, 1, 1};
  for (int i = 0, axis = 2; i < spatial_axes; ++i, --axis) {
    lower[i] = windows.first[axis];
    upper[i] = int(lower[i] + i64(windows.count[axis] - 1) * windows.step[axis] - (size[axis] - 1));
    steps[i + 1] = windows.step[axis];
  }
  TensorMap map;
  driver().encode_im2col(&map, type_of(box), image.rank, image.data, image.size, image.stride_bytes, lower, upper,
                         box.channels, box.lines, steps, kNotInterleaved, swizzle_of(box), kPromote128, kFillWithZeros);
  return map;
}

TensorMap Image::pixel_map(const Box& box, const Windows& windows, bool& is_matrix) const {
  const MapAxes own = axes(tensor);
  is_matrix = !own.suits_tma || own.pixels_evenly_spaced;
  if (!is_matrix) return map(box, windows);
  const MapAxes image = for_reading();
  return tiled_map(image.data, {u64(channels), 1, u64(batch() * volume(size))}, {image.pixel_bytes, image.pixel_bytes},
                   box);
}

TensorMap Image::box_map(const BoxMap& load, int samples, bool swizzles) const {
  const MapAxes image = for_reading();
  const Box lines{bytes(), load.line_channels, 0};
  const auto [depth, height, width] = load.extents;
  const u32 spans[] = {u32(lines.channels), u32(width * load.strips), u32(height), u32(depth), u32(samples)};
  const u32 steps[] = {1, u32(load.strips), 1, 1, 1};
  TensorMap map;
  driver().encode_tiled(&map, type_of(lines), 5, image.data, image.size, image.stride_bytes, spans, steps,
                        kNotInterleaved, swizzles ? swizzle_of(lines) : kNoSwizzle, kPromote128, kFillWithZeros);
  return map;
}

TensorMap tiled_map(void* data, const u64 (&size)[3], const u64 (&stride_bytes)[2], const Box& box, bool is_planar) {
  u32 extent[] = {u32(box.channels), 1, 1}, steps[] = {1, 1, 1};
  extent[is_planar ? 1 : 2] = box.lines;
  TensorMap map;
  driver().encode_tiled(&map, type_of(box), 3, data, size, stride_bytes, extent, steps, kNotInterleaved,
                        swizzle_of(box), kPromote128, kFillWithZeros);
  return map;
}

}  // namespace convprim
