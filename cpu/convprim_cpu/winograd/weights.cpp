// Backward-weights of cpu:winograd. The products of x's and y's tiles are summed over many boxes before they are
// transformed back.
#include "convprim_cpu/micro/tiles.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/weights/sums.h"
#include "convprim_cpu/winograd/transforms.h"

namespace convprim::CP_ISA {
namespace {

constexpr int64_t kMostBoxes = 64;  // of one sum, since the transform magnifies its rounding

template <class T>
void add_boxes(const WeightTask& task, const WeightBlock<T>& block, Range boxes, bool is_first) {
  const Sweep& sweep = task.sweep;
  const int64_t group = block.groups.first, depth_taps = sweep.taps[0], inputs = block.inputs.count,
                width = block.width;
  const auto vectors_of = [&](int64_t panel) {
    return int(ceil_div(block.outputs.block(panel, width).count, kLanes<T>));
  };
  // [product][panel][depth][input][output]
  const int64_t panel_pitch = depth_taps * inputs * width;
  const Slabs<T> products = Slabs<T>::of(task.buffer<T>(task.conf.products), block.panels(), panel_pitch);

  for (int64_t index = boxes.first; index < boxes.end(); ++index) {
    const Box box = task.boxes[index];
    checkpoint();
    const TileGrid grid(box);
    const Patch patch(sweep, grid.whole(box), CP_PADDED, task.conf.has_strips);
    const int64_t x_tiles = patch.axes[0].length * grid.plane(), y_tiles = box.at[0].count * grid.plane();
    const Transformed<T> x(task.buffer<T>(task.conf.transformed), box.samples.count * x_tiles, inputs, kLineValues<T>);
    const Transformed<T> y(task.buffer<T>(task.conf.y_patch), box.samples.count * y_tiles, block.outputs.count, width);
    transform_patch<T, false>(task.call.x(), patch, grid, {group * sweep.inputs + block.inputs.first, inputs},
                              task.buffer<T>(task.conf.patch), round_up(inputs, kLanes<T>), x);
    transform_patch<T, true>(task.call.y(), Patch(grid.whole(box), sweep.out_size), grid,
                             {group * sweep.outputs + block.outputs.first, block.outputs.count},
                             task.buffer<T>(task.conf.patch), round_up(block.outputs.count, kLanes<T>), y);

    Row* rows = task.buffer<Row>(task.conf.rows);
    for (int64_t i = 0; i < depth_taps * inputs; ++i)
      rows[i] = {x.slabs.offset(i % inputs) + i / inputs * grid.plane() * kLineValues<T>, i * width};
    const Loop samples{box.samples.count, x_tiles * kLineValues<T>, y_tiles * width};
    const Loops loops = Loops{{{}, {}, samples, {y_tiles, kLineValues<T>, width}}}.simplified();
    const int64_t steps = block.panels() * (depth_taps * inputs / kTileRows) * loops.steps();
    for (int64_t product = 0; product < kProducts; ++product) {
      Ahead ahead = fetching(x.product(product + 1), x.product_pitch * sizeof(T), steps);
      for (int64_t panel = 0; panel < block.panels(); ++panel) {
        T* sums = products.data + product * products.pitch + panel * panel_pitch;
        Tiles<T>(task.conf, CP_BROADCAST, vectors_of(panel))
            .run_all(x.product(product), rows, depth_taps * inputs, y.product(product) + panel * y.slabs.pitch, loops,
                     Target<T>::summing(sums, index > boxes.first), ahead);
      }
    }
  }

  for (int64_t panel = 0; panel < block.panels(); ++panel) {
    for (int64_t row = 0; row < depth_taps * inputs; ++row) {
      const T* from = products.data + panel * panel_pitch + row * width;
      T* to = block.panel(0, panel) + (row / inputs * kFilterSide * kFilterSide * inputs + row % inputs) * width;
      for (int64_t column = 0; column < vectors_of(panel) * kLanes<T>; column += kLanes<T>) {
        transform_tile<T, kPoints, kFilterSide, Winograd<T>::to_filter>(
            [&](int down, int across) { return load(from + (down * kPoints + across) * products.pitch + column); },
            [&](int down, int across, Vector<T> sums) {
              T* total = to + (down * kFilterSide + across) * inputs * width + column;
              store(total, is_first ? sums : sums + load(total));
            });
      }
    }
  }
}

template <class T>
void sum_block(const WeightTask& task, const WeightBlock<T>& block, Range boxes) {
  for_each_block(boxes, kMostBoxes, [&](Range own) { add_boxes(task, block, own, own.first == boxes.first); });
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, winograd_weights, cp_boxed_conf, WeightSums<T>{sum_block<T>}, no_packing)

}  // namespace convprim::CP_ISA
