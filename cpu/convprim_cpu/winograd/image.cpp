// Forward and backward-data of cpu:winograd. A task transforms the tiles of a box, and then takes one panel at a time
// through the products and back.
#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/micro/tiles.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/winograd/transforms.h"

namespace convprim::CP_ISA {
namespace {

// The filters that are transformed at a time.
constexpr int64_t kInputs = 8, kMostTaps = kMostDepthTaps * kFilterSide * kFilterSide;
template <class T>
constexpr int64_t kTapPitch = kInputs * kPanelWidth<T>;

// Inlined into its large caller, it takes more instructions.
template <class T>
__attribute__((noinline)) void store_tiles(const Box& box, const Slabs<T>& products, int vectors,
                                           const Pitches& pitches, Target<T> target) {
  const int spare = target.spare;
  const T* tile = products.data;
  for (int64_t plane = 0; plane < box.samples.count * box.at[0].count; ++plane) {
    const int64_t start = plane / box.at[0].count * pitches.sample + plane % box.at[0].count * pitches.at[0];
    for (int64_t h = 0; h < box.at[1].count; h += kTileSide) {
      for (int64_t w = 0; w < box.at[2].count; w += kTileSide, tile += products.width) {
        const int64_t first = start + h * pitches.at[1] + w * pitches.at[2], height = box.at[1].count - h,
                      width = box.at[2].count - w;
        for (int64_t column = 0; column < vectors * kLanes<T>; column += kLanes<T>) {
          target.spare = column == (vectors - 1) * kLanes<T> ? spare : 0;
          transform_tile<T, kPoints, kTileSide, Winograd<T>::to_results>(
              [&](int down, int across) { return load(tile + (down * kPoints + across) * products.pitch + column); },
              [&](int down, int across, Vector<T> sums) {
                if (down < height && across < width)
                  target.put(first + down * pitches.at[1] + across * pitches.at[2], column, sums);
              });
        }
      }
    }
  }
}

// A panel's taps are [product][depth].
template <class T>
void pack_winograd(const cp_boxed_conf& conf, const cp_problem& problem, const Tensor& weights, T* packed) {
  const Sweep sweep(problem);
  const Panels<T> panels(sweep, conf, kProducts * sweep.taps[0]);
  panels.for_each_slice(conf.threads, sweep.inputs, kInputs, [&](const auto& panel, Range slice) {
    const Range outputs = panel.in_group(sweep);
    const int64_t width = panel.vectors * kLanes<T>, product_pitch = panel.size / kProducts;
    T filters[kMostTaps * kTapPitch<T>] = {};
    for_each_block(slice, kInputs, [&](Range inputs) {
      copy_filters(sweep, sweep.filters(weights, panel.group), outputs, inputs, {0, sweep.tap_count}, filters,
                   kTapPitch<T>, width);
      for (int64_t depth = 0; depth < sweep.taps[0]; ++depth) {
        T* cells = packed + panel.offset + (depth * sweep.inputs + inputs.first) * width;
        for (int64_t i = 0; i < inputs.count * width; i += kLanes<T>) {
          transform_tile<T, kFilterSide, kPoints, Winograd<T>::of_filter>(
              [&](int down, int across) {
                return load(filters + ((depth * kFilterSide + down) * kFilterSide + across) * kTapPitch<T> + i);
              },
              [&](int down, int across, Vector<T> value) {
                store(cells + (down * kPoints + across) * product_pitch + i, value);
              });
        }
      }
    });
  });
}

template <class T>
void winograd_image(const cp_boxed_conf& conf, const Call& call) {
  const Sweep sweep(call.problem);
  const Panels<T> panels(sweep, conf, kProducts * sweep.taps[0]);
  const T* weights = packed_weights<T>(conf, call, pack_winograd<T>);
  const Results<T> results(call, sweep, conf);

  panels.for_each_task(sweep, conf, [&](const Box& box, Range groups, Range own_panels, int worker) {
    const auto buffer = [&](cp_region region) { return call.region<T>(region, worker); };
    const int64_t group = groups.first, pitch = conf.patch_pitch;
    const TileGrid grid(box);
    const Patch patch(sweep, grid.whole(box), CP_PADDED, conf.has_strips);
    const int64_t sample_tiles = box.at[0].count * grid.plane(), tiles = box.samples.count * sample_tiles;
    const int64_t patch_tiles = patch.axes[0].length * grid.plane();
    const Transformed<T> image(buffer(conf.transformed), box.samples.count * patch_tiles, pitch, pitch);
    transform_patch<T, false>(sweep.image(call), patch, grid, {group * sweep.inputs, sweep.inputs}, buffer(conf.patch),
                              pitch, image);

    Row* rows = call.region<Row>(conf.rows, worker);
    for (int64_t i = 0; i < tiles; ++i)
      rows[i] = {(i / sample_tiles * patch_tiles + i % sample_tiles) * pitch, i * panels.width};
    const Slabs<T> products = Slabs<T>::of(buffer(conf.products), tiles, panels.width);
    T* staged = buffer(conf.staged);
    const int64_t sides[] = {box.at[0].count, box.at[1].count, box.at[2].count};
    for_each_block(own_panels, conf.staged_panels, [&](Range own) {
      const Range channels = panels.channels(group, own);
      for (int64_t index = own.first; index < own.end(); ++index) {
        checkpoint();
        const auto panel = panels.at(group, index);
        const int64_t width = panel.vectors * kLanes<T>, size = panel.size / kProducts;
        const Tiles<T> kernel(conf, CP_BROADCAST, panel.vectors);
        const Loops loops{
            {{}, {}, {sweep.taps[0], grid.plane() * pitch, sweep.inputs * width}, {sweep.inputs, 1, width}}};
        const Target<T> target = results.target(box, panel.channels, staged, channels.first);
        const Pitches pitches = results.pitches(box);
        Site pixel{};
        for (int64_t i = 0; i < kProducts; ++i) {
          for (int64_t left = ceil_div(box.pixels(), kProducts); left > 0; --left, pixel.advance(1, sides)) {
            const T* out = target.data + pitches.offset_of(pixel);
            for (int64_t lane = 0; lane < width; lane += kLineValues<T>) __builtin_prefetch(out + lane, 0, 2);
          }
          const T* filters = weights + panel.offset + i * size;
          Ahead ahead = fetching(filters + size, size * sizeof(T), ceil_div(tiles, kTileRows) * loops.steps());
          kernel.run_all(image.product(i), rows, tiles, filters, loops, {products.data + i * products.pitch}, ahead);
        }
        store_tiles(box, products, panel.vectors, pitches, target);
      }
      results.flush(box, channels, staged);
    });
  });
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, winograd_image, cp_boxed_conf, winograd_image<T>, pack_winograd<T>)

}  // namespace convprim::CP_ISA
