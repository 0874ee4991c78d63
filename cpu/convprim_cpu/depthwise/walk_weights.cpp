// The walks of backward-weights, under 3 x 3 filters, and the tasks that they share with the runs across.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/depthwise/across.h"
#include "convprim_cpu/tasks/weight_sums.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
struct GradientLanes {
  const T *pixels, *y;
  T* sums;
  int64_t tap_pitch;
  int spare;  // lanes
};

template <class T, int kStep, bool kIsWhole>
__attribute__((noinline)) void sum_lanes(const RowParts& parts, const GradientLanes<T>& lanes) {
  Vector<T> sums[kSide][kSide];  // by column
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap) sums[tap % kSide][tap / kSide] = Vector<T>{};
  for (const RowPart& row_part : parts) {
    const int64_t pitch = row_part.out_pitch, ahead = row_part.out_ahead;
    const T* next_y = lanes.y + row_part.out;
    const int spare = lanes.spare;
    Vector<T> y = load_lanes<T, kIsWhole>(next_y, spare);
    Columns<T, kStep, kIsWhole> columns(row_part, lanes.pixels, spare);
    columns.move_on(), columns.add_to(sums[0], y);
    columns.move_on(), columns.add_to(sums[1], y);
    for (int64_t left = row_part.pixels - 1; left > 0; --left) {
      const Vector<T> last_y = y;
      y = load_lanes<T, kIsWhole>(next_y += pitch, spare);
      __builtin_prefetch(next_y + ahead);
      if (kStep == 1) columns.add_to(sums[0], y);
      columns.move_on(), columns.add_to(sums[2], last_y);
      if (kStep == 2) columns.add_to(sums[0], y), columns.move_on();
      columns.add_to(sums[1], y);
    }
    columns.move_on(), columns.add_to(sums[2], y);
  }
  T* total = lanes.sums;
  const int64_t tap_pitch = lanes.tap_pitch;
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap, total += tap_pitch)
      store(total, load(total) + sums[tap % kSide][tap / kSide]);
}

template <class T, int kStep>
void sum_parts(const RowParts& parts, const GradientLanes<T>& lanes) {
  lanes.spare ? sum_lanes<T, kStep, false>(parts, lanes) : sum_lanes<T, kStep, true>(parts, lanes);
}

template <class T>
void add_box(const WeightTask& task, const WeightBlock<T>& block, const Box& box) {
  checkpoint();
  const Sweep& sweep = task.sweep;
  const Range channels = block.outputs;
  const auto in_place = [&](const Tensor& tensor, int64_t offset) {
    T* const data = has_adjacent_channels<T>(tensor) ? reinterpret_cast<T*>(tensor.data) + offset : nullptr;
    return Slabs<T>{data, block.width, block.width};
  };
  const auto copied = [&](const Tensor& tensor, const Patch& patch, cp_region region) {
    const auto slabs = Slabs<T>::of(task.buffer<T>(region), patch.pixels(), block.width);
    return gather(tensor, patch, channels, slabs), slabs;
  };
  Slabs<T> x = in_place(task.call.x(), channels.first),
           y = in_place(task.call.y(), box.corner(channels.first).offset_in(task.call.y()));
  Source source(sweep, task.call.x());
  Pitches y_pitches = Pitches::of(task.call.y());
  if (!x.data || sweep.padding_mode != CP_ZEROS) {
    const Patch patch(sweep, box, task.conf.copy, task.conf.has_strips);
    x = copied(task.call.x(), patch, task.conf.patch), source = {patch, block.width, task.conf.has_strips};
  }
  if (!y.data)
    y = copied(task.call.y(), {box, sweep.out_size}, task.conf.y_patch), y_pitches = Pitches::dense(box, block.width);

  if (task.conf.run_pixels)
    return across_weights<T>(sweep.axes[task.conf.run_axis], task.conf.run_pixels)
        .run(sweep, task.conf, source, box, y_pitches, {x, y, channels.count, block.sums});
  const auto kernel = sweep.axes[2].step == 1 ? sum_parts<T, 1> : sum_parts<T, 2>;
  walk_box<T>(task.conf, {sweep, box, y_pitches}, source, {0, channels.count}, kernel, [&](Range own) {
    const int64_t first = own.first;
    T* sums = block.panel(0, first / block.width) + first % block.width;
    return GradientLanes<T>{.pixels = x.data + x.offset(first),
                            .y = y.data + y.offset(first),
                            .sums = sums,
                            .tap_pitch = block.width,
                            .spare = int(kLanes<T> - own.count)};
  });
}

template <class T>
void sum_block(const WeightTask& task, const WeightBlock<T>& block, Range boxes) {
  block.clear();
  for (int64_t i = boxes.first; i < boxes.end(); ++i) add_box(task, block, task.boxes[i]);
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, walk_weights, cp_boxed_conf, WeightSums<T>{sum_block<T>}, no_packing)

}  // namespace convprim::CP_ISA
