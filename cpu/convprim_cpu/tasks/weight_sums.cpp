#include "convprim_cpu/tasks/weight_sums.h"

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/tasks/long_sums.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void write_panel(const Call& call, const WeightBlock<T>& block, int64_t group, int64_t panel) {
  const cp_geometry& g = call.problem.geometry;
  const Tensor weights = call.tensor(CP_WEIGHTS);
  const Range outputs = block.outputs.block(panel, block.width);
  const int64_t inputs = block.inputs.count, tap_pitch = inputs * block.width;
  with_typed_data<T>(weights, [&](auto* data) {
    const auto write = [&](const Site& first, int64_t rows, int64_t step, T* cells, int64_t pitch) {
      const auto to = matrix_at(data + first.offset_in(weights), rows, outputs.count, step, weights.stride[0]);
      const Matrix<T> sums{cells, rows, outputs.count, pitch, 1};
      for (int64_t column = 0; call.problem.accumulate && column < sums.columns; ++column) {
        for (int64_t row = 0; row < rows; ++row) *sums.at(row, column) += T(*to.at(row, column));
      }
      copy_matrix(sums, to);
    };
    Site first{{(block.groups.first + group) * g.y_channels + outputs.first, block.inputs.first}};
    T* cells = block.panel(group, panel);
    if (block.taps > 1 && has_adjacent_taps(weights, g.taps, 1)) {
      for (int64_t i = 0; i < inputs; ++i, ++first.at[kChannel])
        write(first, block.taps, 1, cells + i * block.width, tap_pitch);
    } else {
      for (int64_t t = 0; t < block.taps; ++t, first.advance(1, g.taps)) {
        write(first, inputs, weights.stride[kChannel], cells + t * tap_pitch, block.width);
      }
    }
  });
}

}  // namespace

template <class T>
void sum_weights(const cp_boxed_conf& conf, const Call& call, BlockFunction<T> sum_block) {
  const cp_geometry& g = call.problem.geometry;
  const Sweep sweep(call.problem);
  const BoxGrid grid{g.batch, g.y_size, conf.box};
  const int64_t width = conf.panel_width;
  const Range groups{0, is_thin(conf.form) ? 1 : g.groups}, inputs{0, g.x_channels};
  const Range outputs{0, g.groups * g.y_channels / groups.count}, boxes{0, grid.count()};
  const int64_t input_blocks = inputs.blocks(conf.input_block), output_blocks = outputs.blocks(conf.output_block);
  const int64_t blocks = groups.blocks(conf.group_block) * input_blocks * output_blocks;
  const int64_t buffers = conf.parts > 1 ? conf.parts * blocks : conf.threads;
  const auto block_at = [&](int64_t index, int64_t buffer) {
    return WeightBlock<T>{.groups = groups.block(index / output_blocks / input_blocks, conf.group_block),
                          .inputs = inputs.block(index / output_blocks % input_blocks, conf.input_block),
                          .outputs = outputs.block(index % output_blocks, conf.output_block),
                          .width = width,
                          .taps = volume(g.taps),
                          .sums = call.region<T>(conf.sums, buffer, buffers)};
  };

  parallel_for(conf.threads, conf.parts * blocks, [&](int64_t task, int worker) {
    const WeightBlock<T> block = block_at(task % blocks, conf.parts > 1 ? task : worker);
    const Range own = boxes.part(task / blocks, conf.parts);
    if (own.count) {
      double* totals = call.region<double>(conf.totals, worker, conf.threads);
      LongSums<T> long_sums(block.sums, block.panel(block.groups.count, 0) - block.sums, totals);
      const int64_t carried_boxes = greater<int64_t>(1, kCarriedPixels / (conf.box[0] * volume(conf.box + 1)));
      for_each_block(own, totals ? carried_boxes : own.count, [&](Range some) {
        if (some.first > own.first) long_sums.carry();
        checkpoint();
        sum_block({conf, call, sweep, grid, worker}, block, some);
      });
      long_sums.finish();
    } else {
      __builtin_memset(block.sums, 0, conf.sums.bytes / buffers);
    }
    for (int64_t i = 0; conf.parts == 1 && i < block.groups.count * block.panels(); ++i) {
      write_panel(call, block, i / block.panels(), i % block.panels());
    }
  });
  if (conf.parts == 1) return;

  const int64_t most_panels = ceil_div(conf.output_block, width), block_panels = conf.group_block * most_panels;
  const Range all{0, blocks * block_panels};
  const int64_t tasks = lesser<int64_t>(all.count, 4 * conf.threads);
  parallel_for(conf.threads, tasks, [&](int64_t task, int) {
    const Range own = all.part(task, tasks);
    for (int64_t i = own.first; i < own.end(); ++i) {
      const int64_t index = i / block_panels, group = i % block_panels / most_panels, panel = i % most_panels;
      const WeightBlock<T> block = block_at(index, index);
      if (group >= block.groups.count || panel >= block.panels()) continue;
      T* __restrict total = block.panel(group, panel);
      for (int64_t part = 1; part < conf.parts; ++part) {
        const T* __restrict more = block_at(index, part * blocks + index).panel(group, panel);
        for (int64_t cell = 0, cells = block.taps * block.inputs.count * width; cell < cells; ++cell)
          total[cell] += more[cell];
      }
      write_panel(call, block, group, panel);
    }
  });
}

#define INSTANTIATE(T) template void sum_weights(const cp_boxed_conf&, const Call&, BlockFunction<T>);
CP_FOR_FLOAT_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
