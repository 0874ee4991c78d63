// Launches cuda:sm90, and builds its tensor maps.
#include "gpu/src/launch.h"
#include "gpu/src/reorder.h"

namespace convprim {
namespace {

constexpr int kElementBytes = 2, kRowAlignment = 16 / kElementBytes;
constexpr u32 kBoxChannels = 64, kStorePixels = 64;
constexpr int64_t kMaxStride = (1ll << 40) / kElementBytes;
// The driver's enums. TMA only moves the elements, so one 16-bit type serves for both.
constexpr int kUint16 = 1, kNotInterleaved = 0, kSwizzle128 = 3, kPromote128 = 2, kFillWithZeros = 0;

// Channels, then the spatial axes from the innermost, then the batch, as a tensor map lists them.
struct MapAxes {
  int rank = 1;
  u64 size[5], stride_bytes[4], pixel_bytes = 0;
  bool suits_tma, pixels_evenly_spaced = true;

  MapAxes(const Tensor& tensor, int64_t channels, const int64_t* image, int spatial_axes, int64_t batch) {
    suits_tma = reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && (channels == 1 || tensor.stride[kChannel] == 1);
    size[0] = channels;
    int64_t span = round_up(channels, kRowAlignment);
    bool moved = false;
    for (; rank < spatial_axes + 2; ++rank) {
      const bool is_batch = rank > spatial_axes;
      size[rank] = is_batch ? batch : image[3 - rank];
      const int64_t stride = size[rank] == 1 ? span : tensor.stride[is_batch ? kSample : 5 - rank];
      suits_tma &= stride >= span && stride % kRowAlignment == 0 && stride < kMaxStride;
      pixels_evenly_spaced &= !moved || stride == span;
      if (!moved) pixel_bytes = stride * kElementBytes;
      moved |= size[rank] > 1;
      stride_bytes[rank - 1] = stride * kElementBytes;
      span = stride * size[rank];
    }
  }
};

TensorMap tiled_map(void* data, const u64 (&size)[3], const u64 (&stride_bytes)[2], u32 box_rows) {
  const u32 box[] = {kBoxChannels, 1, box_rows}, steps[] = {1, 1, 1};
  TensorMap map;
  driver().encode_tiled(&map, kUint16, 3, data, size, stride_bytes, box, steps, kNotInterleaved, kSwizzle128,
                        kPromote128, kFillWithZeros);
  return map;
}

// Copies x to channels last in scratch unless TMA can read it where it is.
TensorMap x_map(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm90_conf& conf = plan.sm90;
  const int64_t channels = g.groups * g.x_channels;
  Tensor x = call.x();
  MapAxes axes(x, channels, g.x_size, conf.spatial_axes, g.batch);
  if (!axes.suits_tma) {
    const Tensor copy =
        channels_last(call.region<void>(conf.src), x.dtype, round_up(channels, kRowAlignment), g.x_size);
    copy_tensor(plan, {g.batch, channels, g.x_size[0], g.x_size[1], g.x_size[2]}, x, copy, stream);
    axes = MapAxes(x = copy, channels, g.x_size, conf.spatial_axes, g.batch);
  }
  // The corners bound where a window may start, from the image's first and last pixel. They go innermost axis first.
  int lower[3], upper[3];
  u32 steps[] = {1, 1, 1, 1, 1};
  for (int i = 0; i < conf.spatial_axes; ++i) {
    const int axis = 2 - i;
    lower[i] = int(-g.pad[axis]);
    upper[i] = int(lower[i] + (g.y_size[axis] - 1) * g.stride[axis] - (g.x_size[axis] - 1));
    steps[i + 1] = u32(g.stride[axis]);
  }
  TensorMap map;
  driver().encode_im2col(&map, kUint16, axes.rank, x.data, axes.size, axes.stride_bytes, lower, upper, kBoxChannels,
                         conf.tile_pixels, steps, kNotInterleaved, kSwizzle128, kPromote128, kFillWithZeros);
  return map;
}

TensorMap weights_map(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const Tensor weights = weights_for(plan, call, stream);
  return tiled_map(weights.data, {u64(g.x_channels), u64(volume(g.taps)), u64(g.groups * g.y_channels)},
                   {u64(weights.stride[kWidth] * kElementBytes), u64(weights.stride[0] * kElementBytes)},
                   plan.sm90.tile_channels);
}

}  // namespace

void run_sm90(const cp_cuda_plan& plan, const Call& call, cp_stream stream) {
  const cp_geometry& g = plan.problem.geometry;
  const cp_sm90_conf& conf = plan.sm90;
  const int64_t pixels = g.batch * volume(g.y_size), channels = g.groups * g.y_channels;
  if (pixels == 0) return;
  TensorMap x = x_map(plan, call, stream), weights = weights_map(plan, call, stream), y{};

  Tensor out = call.y();
  bool staged = false;
  if (conf.stores_by_tma) {
    const MapAxes axes(out, channels, g.y_size, conf.spatial_axes, g.batch);
    staged = !axes.suits_tma || !axes.pixels_evenly_spaced;
    if (staged) out = channels_last(call.region<void>(conf.dst), out.dtype, channels, g.y_size);
    // The groups have an axis of their own, so that TMA cuts a tile off at its group's last channel.
    y = tiled_map(out.data, {u64(g.y_channels), u64(g.groups), u64(pixels)},
                  {u64(g.y_channels * kElementBytes), staged ? channels * kElementBytes : axes.pixel_bytes},
                  kStorePixels);
  }

  Sm90Params p{};
  p.out = on_device(out);
  p.column_tiles = divisor(ceil_div(g.y_channels, conf.tile_channels));
  p.groups = divisor(g.groups);
  p.pixels = int(pixels);
  p.x_channels = int(g.x_channels);
  p.y_channels = int(g.y_channels);
  p.tiles = int(ceil_div(pixels, conf.tile_pixels) * g.groups * p.column_tiles.divisor);
  for (int i = 0; i < 3; ++i) {
    p.out_size[i] = divisor(g.y_size[i]);
    p.taps[i] = int(g.taps[i]);
    p.stride[i] = int(g.stride[i]);
    p.dilation[i] = int(g.dilation[i]);
    p.pad[i] = int(g.pad[i]);
  }
  Epilogue epilogue(call, g.y_channels);
  launch(conf.kernel, conf.blocks, conf.threads, conf.shared_bytes, stream, x, weights, y, p, epilogue);
  if (staged) copy_tensor(plan, {g.batch, channels, g.y_size[0], g.y_size[1], g.y_size[2]}, out, call.y(), stream);
}

}  // namespace convprim
