#include "convprim_cpu/weights/sums.h"

#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/tasks/long_sums.h"
#include "convprim_cpu/weights/filters.h"

namespace convprim::CP_ISA {
namespace {

// `inputs` count within the block.
template <class T>
void write_panel(const Call& call, const Sweep& sweep, const WeightBlock<T>& block, int64_t group, int64_t panel,
                 Range inputs, Range taps) {
  const auto write = [&](auto to, const Matrix<T>& sums) {
    if (call.problem.accumulate) add_matrix(to, sums);
    copy_matrix(sums, to);
  };
  for_each_matrix<true>(sweep, sweep.filters(call.tensor(CP_WEIGHTS), block.groups.first + group),
                        block.outputs.block(panel, block.width), {block.inputs.first + inputs.first, inputs.count},
                        taps, block.panel(group, panel) + inputs.first * block.width, block.inputs.count * block.width,
                        block.width, write);
}

}  // namespace

template <class T>
void WeightSums<T>::operator()(const cp_boxed_conf& conf, const Call& call) const {
  const Sweep sweep(call.problem);
  const BoxGrid grid{sweep.batch, sweep.out_size, conf.box};
  const int64_t width = conf.panel_width;
  const Range groups{0, sweep.groups_in(conf.form)}, inputs{0, sweep.inputs};
  const Range outputs{0, sweep.groups * sweep.outputs / groups.count}, boxes{0, grid.count()};
  const int64_t input_blocks = inputs.blocks(conf.input_block), output_blocks = outputs.blocks(conf.output_block);
  const int64_t blocks = groups.blocks(conf.group_block) * input_blocks * output_blocks;
  const Tensor weights = call.tensor(CP_WEIGHTS);
  // An old value must be added to just once, or each addition would round at its magnitude.
  const bool sums_at_once = sweep.batch * volume(sweep.out_size) <= 2 * kLongestRun &&
                            (conf.skips_padding || conf.copy == CP_PADDED || sweep.tap_count == 1);
  const bool is_in_place = can_sum_in_place && conf.form == CP_BROADCAST && conf.tile_unit == CP_VECTORS &&
                           boxes.count == 1 && conf.parts == 1 && conf.totals.offset < 0 &&
                           (sums_at_once || !call.problem.accumulate) && weights.dtype == kDtype<T> &&
                           weights.stride[0] == 1;
  const auto block_at = [&](int64_t index, int64_t buffer) {
    return WeightBlock<T>{.groups = groups.block(index / output_blocks / input_blocks, conf.group_block),
                          .inputs = inputs.block(index / output_blocks % input_blocks, conf.input_block),
                          .outputs = outputs.block(index % output_blocks, conf.output_block),
                          .width = width,
                          .taps = sweep.tap_count,
                          .sums = call.region<T>(conf.sums, buffer),
                          .is_in_place = is_in_place};
  };

  parallel_for(conf.threads, conf.parts * blocks, [&](int64_t task, int worker) {
    const WeightBlock<T> block = block_at(task % blocks, conf.parts > 1 ? task : worker);
    const Range own = boxes.part(task / blocks, conf.parts);
    if (own.count) {
      double* totals = call.region<double>(conf.totals, worker);
      LongSums<T> long_sums(block.sums, block.values(), totals);
      const int64_t carried_boxes = greater<int64_t>(1, conf.carried_pixels / (conf.box[0] * volume(conf.box + 1)));
      for_each_block(own, totals ? carried_boxes : own.count, [&](Range some) {
        if (some.first > own.first) long_sums.carry();
        checkpoint();
        sum_block({conf, call, sweep, grid, worker}, block, some);
      });
      long_sums.finish();
    } else {
      block.clear();
    }
    for (int64_t i = 0; conf.parts == 1 && !is_in_place && i < block.groups.count * block.panels(); ++i) {
      write_panel(call, sweep, block, i / block.panels(), i % block.panels(), {0, block.inputs.count}, {0, block.taps});
    }
  });
  if (conf.parts == 1) return;

  const int64_t most_panels = ceil_div(conf.output_block, width), block_panels = conf.group_block * most_panels;
  // Where the panels are fewer than the threads, each is sliced along its inputs, and then along its taps.
  const int64_t wanted_slices = ceil_div(conf.threads, blocks * block_panels);
  const int64_t input_slices = lesser(wanted_slices, conf.input_block);
  const int64_t tap_slices = lesser(wanted_slices / input_slices, sweep.tap_count), slices = input_slices * tap_slices;
  const Range all{0, blocks * block_panels * slices};
  const int64_t tasks = lesser<int64_t>(all.count, 4 * conf.threads);
  parallel_for(conf.threads, tasks, [&](int64_t task, int) {
    const Range own = all.part(task, tasks);
    for (int64_t i = own.first; i < own.end(); ++i) {
      const int64_t number = i / slices, index = number / block_panels;
      const int64_t group = number % block_panels / most_panels, panel = number % most_panels;
      const WeightBlock<T> block = block_at(index, index);
      if (group >= block.groups.count || panel >= block.panels()) continue;
      const Range own_inputs = Range{0, block.inputs.count}.part(i % input_slices, input_slices);
      const Range taps = Range{0, block.taps}.part(i % slices / input_slices, tap_slices);
      const int64_t tap_pitch = block.inputs.count * width, joined_taps = input_slices == 1 ? taps.count : 1;
      T* __restrict total = block.panel(group, panel);
      for (int64_t part = 1; part < conf.parts; ++part) {
        const T* __restrict more = block_at(index, part * blocks + index).panel(group, panel);
        for (int64_t tap = taps.first; tap < taps.end(); tap += joined_taps) {
          const Range cells{tap * tap_pitch + own_inputs.first * width, joined_taps * own_inputs.count * width};
          for (int64_t cell = cells.first; cell < cells.end(); ++cell) total[cell] += more[cell];
        }
      }
      write_panel(call, sweep, block, group, panel, own_inputs, taps);
    }
  });
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE_CLASS, WeightSums)

}  // namespace convprim::CP_ISA
