// A task lists, for a block of pixels, a pointer to the channels that each tap reads; taps in the padding point to a
// row of zeros. It then runs the microkernel over that list once for each of its panels of weights.
#include "cpu/src/kernels/direct.h"

#include "cpu/src/kernels/convert.h"
#include "cpu/src/kernels/epilogue.h"
#include "cpu/src/kernels/im2col.h"
#include "cpu/src/kernels/microkernel.h"
#include "cpu/src/kernels/padding.h"
#include "cpu/src/thread_pool.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
struct Panels {
  const cp_geometry& geometry;

  int64_t per_group() const { return ceil_div(geometry.y_channels, kPanelWidth<T>); }
  int64_t depth() const { return volume(geometry.taps) * geometry.x_channels; }
  // Counted through all groups.
  Range channels(int64_t group, int64_t panel) const {
    return Range{group * geometry.y_channels, geometry.y_channels}.block(panel, kPanelWidth<T>);
  }
  int64_t offset(int64_t group, int64_t panel) const {
    return (group * round_up(geometry.y_channels, kLanes<T>) + panel * kPanelWidth<T>)*depth();
  }
};

template <class T>
class Direct {
 public:
  Direct(const cp_cpu_plan& plan, const Call& call)
      : plan_(plan),
        conf_(plan.direct),
        geometry_(plan.problem.geometry),
        call_(call),
        panels_{geometry_},
        x_(with_channel_rows(call.x())),
        weights_(static_cast<T*>(call.data[CP_WEIGHTS])),
        zero_row_(call.region<T>(conf_.zero_row)),
        epilogue_(call, call.y()) {
    __builtin_memset(zero_row_, 0, geometry_.x_channels * sizeof(T));
    if (!call.packed) pack_panels(plan, call.tensor(CP_WEIGHTS), weights_ = call.region<T>(conf_.weights));
  }

  void run() const {
    const Range all_pixels{0, geometry_.batch * volume(geometry_.y_size)}, all_panels{0, panels_.per_group()};
    const int64_t panel_blocks = all_panels.blocks(conf_.panel_block);
    const int64_t tasks = all_pixels.blocks(conf_.pixel_block) * geometry_.groups * panel_blocks;
    parallel_for(plan_.threads, tasks, [&](int64_t task, int worker) {
      const int64_t group = task / panel_blocks % geometry_.groups;
      const Range pixels = all_pixels.block(task / panel_blocks / geometry_.groups, conf_.pixel_block);
      const Range panels = all_panels.block(task % panel_blocks, conf_.panel_block);
      const T** rows = call_.region<const T*>(conf_.row_pointers, worker, plan_.threads);
      list_rows(group, pixels, rows);
      for (int64_t panel = panels.first; panel < panels.end(); ++panel) {
        run_panel<kTileVectors>(rows, pixels, weights_ + panels_.offset(group, panel), panels_.channels(group, panel));
      }
    });
  }

 private:
  // The microkernel reads adjacent channels of type T. Anything else is copied.
  Tensor with_channel_rows(const Tensor& x) const {
    if (x.dtype == kDtype<T> && (x.stride[kChannel] == 1 || geometry_.x_channels == 1)) return x;
    constexpr int64_t kPixelBlock = 64, kChannelBlock = 128;
    const Range pixels{0, geometry_.batch * volume(geometry_.x_size)};
    const Window window = pixel_window(geometry_.groups * geometry_.x_channels, geometry_.x_size);
    const auto copy = Matrix<T>::dense(call_.region<T>(conf_.src), pixels.count, window.channels, true);
    const int64_t parts = 4 * plan_.threads;
    parallel_for(plan_.threads, parts, [&](int64_t part, int) {
      for_each_block(pixels.part(part, parts), kPixelBlock, [&](Range rows) {
        for_each_block({0, window.channels}, kChannelBlock, [&](Range columns) {
          im2col(x, window, rows, columns,
                 copy.take_rows(rows.first, rows.count).take_columns(columns.first, columns.count));
        });
      });
    });
    return channels_last(copy.data, kDtype<T>, window.channels, geometry_.x_size);
  }

  // Fills rows[tile][tap][pixel in the tile].
  void list_rows(int64_t group, Range pixels, const T** rows) const {
    const cp_geometry& g = geometry_;
    const T* x = reinterpret_cast<const T*>(x_.data) + group * g.x_channels * x_.stride[kChannel];
    const int64_t taps = volume(g.taps);
    Site pixel = Site::of_pixel(pixels.first, g.y_size);
    for (int64_t i = 0; i < round_up(pixels.count, kTileRows); ++i, pixel.advance(1, g.y_size)) {
      const T** entry = rows + i / kTileRows * taps * kTileRows + i % kTileRows;
      const auto source = [&](int axis, int64_t tap) {
        const int64_t place = pixel.at[kDepth + axis] * g.stride[axis] - g.pad[axis] + tap * g.dilation[axis];
        return pixel_for(place, g.padding_mode, {g.kept_first[axis], g.kept_size[axis]});
      };
      for (int64_t tap_d = 0; tap_d < g.taps[0]; ++tap_d) {
        for (int64_t tap_h = 0; tap_h < g.taps[1]; ++tap_h) {
          const Site row{{pixel.at[kSample], 0, source(0, tap_d), source(1, tap_h), 0}};
          const bool exists = i < pixels.count && row.at[kDepth] >= 0 && row.at[kHeight] >= 0;
          const T* start = exists ? x + row.offset_in(x_) : nullptr;
          for (int64_t tap_w = 0; tap_w < g.taps[2]; ++tap_w, entry += kTileRows) {
            const int64_t w = source(2, tap_w);
            *entry = exists && w >= 0 ? start + w * x_.stride[kWidth] : zero_row_;
          }
        }
      }
    }
  }

  template <int kVectors>
  void run_panel(const T* const* rows, Range pixels, const T* weights, Range channels) const {
    if constexpr (kVectors > 1) {
      if (channels.count <= (kVectors - 1) * kLanes<T>) return run_panel<kVectors - 1>(rows, pixels, weights, channels);
    }
    const int64_t taps = volume(geometry_.taps), depth = geometry_.x_channels;
    const Tensor& y = epilogue_.out();
    const bool adjacent = y.stride[kChannel] == 1;
    const bool stores_directly =
        epilogue_.only_stores() && adjacent && y.dtype == kDtype<T> && channels.count == kVectors * kLanes<T>;
    Tile<T> tile;
    tile.lane_axis = kChannel;
    tile.lanes = int(channels.count);
    Site pixel = Site::of_pixel(pixels.first, geometry_.y_size);
    pixel.at[kChannel] = channels.first;

    for (int64_t done = 0; done < pixels.count; done += kTileRows) {
      tile.rows = int(lesser<int64_t>(kTileRows, pixels.count - done));
      T* targets[kTileRows];
      for (int r = 0; r < kTileRows; ++r) targets[r] = tile.values[r];
      for (int r = 0; r < tile.rows; ++r, pixel.advance(1, geometry_.y_size)) {
        char* out = y.data + pixel.offset_in(y) * size_of(y.dtype);
        for (int byte = 0; adjacent && byte < kVectors * kVectorBytes; byte += 64) __builtin_prefetch(out + byte, 1);
        if (stores_directly) {
          targets[r] = reinterpret_cast<T*>(out);
        } else {
          tile.sites[r] = pixel;
        }
      }
      multiply_tile<kVectors>(rows + done * taps, weights, taps, depth, targets);
      if (!stores_directly) epilogue_.finish(tile);
    }
  }

  // Not inlined, so that the sums and the row pointers have the registers to themselves.
  template <int kVectors>
  __attribute__((noinline)) static void multiply_tile(const T* const* rows, const T* weights, int64_t taps,
                                                      int64_t depth, T* const* targets) {
    Vector<T> sums[kTileRows][kVectors];
    CP_UNROLL for (int r = 0; r < kTileRows; ++r) {
      CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Vector<T>{};
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      accumulate(sums, rows + tap * kTileRows, weights + tap * depth * kVectors * kLanes<T>, depth);
    }
    CP_UNROLL for (int r = 0; r < kTileRows; ++r) {
      CP_UNROLL for (int v = 0; v < kVectors; ++v) store(targets[r] + v * kLanes<T>, sums[r][v]);
    }
  }

  const cp_cpu_plan& plan_;
  const cp_direct_conf& conf_;
  const cp_geometry& geometry_;
  const Call& call_;
  const Panels<T> panels_;
  const Tensor x_;
  T* weights_;
  T* const zero_row_;
  const Epilogue epilogue_;
};

}  // namespace

template <class T>
void pack_panels(const cp_cpu_plan& plan, const Tensor& weights, T* packed) {
  const cp_geometry& geometry = plan.problem.geometry;
  const Panels<T> panels{geometry};
  parallel_for(plan.threads, geometry.groups * panels.per_group(), [&](int64_t task, int) {
    const int64_t group = task / panels.per_group(), panel = task % panels.per_group();
    const Range channels = panels.channels(group, panel);
    const int64_t width = round_up(channels.count, kLanes<T>);
    T* cells = packed + panels.offset(group, panel);
    with_typed_data<T>(weights, [&](const auto* data) {
      // A few x channels at a time, so that the lines that they share in OIX weights stay in L1 through the taps.
      for_each_block({0, geometry.x_channels}, 16, [&](Range inputs) {
        Site tap{};
        for (int64_t t = 0; t < volume(geometry.taps); ++t, tap.advance(1, geometry.taps)) {
          const auto* filters = data + channels.first * weights.stride[0] + tap.offset_in(weights);
          for (int64_t c = inputs.first; c < inputs.end(); ++c) {
            T* line = cells + (t * geometry.x_channels + c) * width;
            store(line + width - kLanes<T>, Vector<T>{});
            copy_run(filters + c * weights.stride[kChannel], weights.stride[0], line, 1, channels.count);
            if constexpr (kIsInteger<T>) {
              for (int64_t k = 0; k < channels.count; ++k)
                line[k] -= weights_zero_point(plan.problem.quant, channels.first + k);
            }
          }
        }
      });
    });
  });
}

template <class T>
void direct_forward(const cp_cpu_plan& plan, const Call& call) {
  Direct<T>(plan, call).run();
}

#define INSTANTIATE(T)                                              \
  template void pack_panels(const cp_cpu_plan&, const Tensor&, T*); \
  template void direct_forward<T>(const cp_cpu_plan&, const Call&);
CP_FOR_REAL_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
