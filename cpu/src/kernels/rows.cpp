// cpu:rows, whose vectors run along the rows of single channels. A task copies the planes that it needs, with their
// padding, and each tap is then an unaligned load.
#include "cpu/src/kernels/boxed.h"
#include "cpu/src/kernels/copy_matrix.h"
#include "cpu/src/kernels/epilogue.h"
#include "cpu/src/kernels/panels.h"
#include "cpu/src/kernels/patch.h"
#include "cpu/src/kernels/runs.h"
#include "cpu/src/kernels/weight_sums.h"
#include "cpu/src/thread_pool.h"

namespace convprim::CP_ISA {
namespace {

// The planes under a box of one sample, whose rows are made a whole number of short runs.
template <class T>
struct Planes {
  Slabs<T> slabs;
  int64_t row_pitches[2], tap_pitches[3];

  Planes(const Sweep& sweep, const cp_boxed_conf& conf, const Tensor& image, Box box, Range channels, T* buffer) {
    box.at[2].count = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const Patch patch(sweep, box, CP_PADDED, conf.has_strips);
    gather(image, patch, channels, slabs = Slabs<T>::of(buffer, patch.pixels(), 1));
    const Pitches entries = patch.pitches(1);
    for (int i = 0; i < 3; ++i) {
      if (i < 2) row_pitches[i] = entries.at[i] * (conf.has_strips[i] ? 1 : sweep.axes[i].step);
      tap_pitches[i] = entries.at[i] * (conf.has_strips[i] ? box.at[i].count : sweep.axes[i].gap);
    }
  }
};

// The microkernel's rows are taps. Each lane has sums of its own, so those beyond y's edge can be left out at the end.
template <class T>
void add_products(const Sweep& sweep, const Box& box, const Planes<T>& planes, const T* x, const T* y, int64_t y_width,
                  T* sums, int64_t tap_pitch) {
  constexpr int64_t kRun = kShortRun * kLanes<T>;
  const Tiles<T> tiles(CP_LANEWISE, kShortRun);
  const int64_t whole = box.at[2].count / kRun, rest = box.at[2].count % kRun;
  Loops loops{{{},
               {box.at[0].count, planes.row_pitches[0], box.at[1].count * y_width},
               {box.at[1].count, planes.row_pitches[1], y_width},
               {whole, kRun, kRun}}};
  const Loops all_but_last = loops.simplified();
  loops.at[3].count = 1;
  const Loops last = loops.simplified();
  Ahead ahead{};
  Site tap{};
  for (int64_t first = 0, taken; first < sweep.tap_count; first += taken) {
    Row rows[kTileRows];
    T lanes[2][kTileRows][kRun];
    taken = tiles.next_rows(sweep.tap_count - first);
    for (int r = 0; r < taken; ++r, tap.advance(1, sweep.taps)) {
      rows[r] = {tap.at[kDepth] * planes.tap_pitches[0] + tap.at[kHeight] * planes.tap_pitches[1] +
                     tap.at[kWidth] * planes.tap_pitches[2],
                 r * kRun};
    }
    tiles.run(x, rows, int(taken), y, all_but_last, {lanes[0][0]}, ahead);
    if (rest) tiles.run(x + whole * kRun, rows, int(taken), y + whole * kRun, last, {lanes[1][0]}, ahead);
    for (int r = 0; r < taken; ++r) {
      for (int64_t lane = 0; lane < rest; ++lane) lanes[0][r][lane] += lanes[1][r][lane];
      sums[(first + r) * tap_pitch] += add_lanes<T>(load(lanes[0][r]) + load(lanes[0][r] + kLanes<T>));
    }
  }
}

template <class T>
void sum_block(const cp_cpu_plan& plan, const Call& call, const WeightBlock<T>& block, Range boxes, int worker) {
  const cp_boxed_conf& conf = plan.boxed;
  const Sweep sweep(plan.problem);
  const int64_t group = block.groups.first, inputs = block.inputs.count;
  __builtin_memset(block.sums, 0, block.outputs.count * block.taps * inputs * sizeof(T));
  for (int64_t index = boxes.first; index < boxes.end(); ++index) {
    const Box box = BoxGrid{sweep.batch, sweep.out_size, conf.box}[index];
    const Planes<T> x(sweep, conf, call.x(), box, {group * sweep.inputs + block.inputs.first, inputs},
                      call.region<T>(conf.patch, worker, plan.threads));
    Patch pixels(box, sweep.out_size);
    const int64_t width = pixels.axes[2].length = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const Slabs<T> y{call.region<T>(conf.y_patch, worker, plan.threads), 1, 0};
    for (int64_t output = 0; output < block.outputs.count; ++output) {
      gather(call.y(), pixels, {group * sweep.outputs + block.outputs.first + output, 1}, y);
      for (int64_t input = 0; input < inputs; ++input) {
        add_products(sweep, box, x, x.slabs.data + input * x.slabs.pitch, y.data, width, block.panel(0, output) + input,
                     inputs);
      }
    }
  }
}

}  // namespace

// Writes [output][input][tap].
template <class T>
void pack_rows(const cp_cpu_plan& plan, const Tensor& weights, T* packed) {
  const Sweep sweep(plan.problem);
  for (int64_t channel = 0; channel < sweep.groups * sweep.outputs; ++channel) {
    copy_filters(sweep, sweep.filters(weights, channel / sweep.outputs), {channel % sweep.outputs, 1},
                 {0, sweep.inputs}, packed + channel * sweep.inputs * sweep.tap_count, 1, sweep.tap_count);
  }
}

template <class T>
void rows_image(const cp_cpu_plan& plan, const Call& call) {
  const cp_boxed_conf& conf = plan.boxed;
  const Sweep sweep(plan.problem);
  const T* weights = packed_weights<T>(plan, call, pack_rows<T>);
  const Epilogue epilogue(call, sweep.out(call));
  const Tensor& out = epilogue.out();
  const int64_t* size = sweep.out_size;
  const BoxGrid boxes{sweep.batch, size, conf.box};
  parallel_for(plan.threads, boxes.count() * sweep.groups, [&](int64_t task, int worker) {
    const Box box = boxes[task % boxes.count()];
    const int64_t group = task / boxes.count(), width = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const Planes<T> planes(sweep, conf, sweep.image(call), box, {group * sweep.inputs, sweep.inputs},
                           call.region<T>(conf.patch, worker, plan.threads));
    const bool is_staged =
        !epilogue.only_stores() || out.dtype != kDtype<T> || out.stride[kWidth] != 1 || width != box.at[2].count;
    const int64_t rows_at_once = planes.row_pitches[1] == planes.tap_pitches[1] ? 2 : 1;
    const Pitches taps = Pitches::dense(sweep.taps[0], sweep.taps[1], sweep.taps[2], 1);
    const auto along = [&](int i) { return Loop{sweep.taps[i], planes.tap_pitches[i], taps.at[i]}; };
    const FilterLoops loops{{sweep.inputs, planes.slabs.pitch, taps.sample}, along(0), along(1), along(2)};
    T* staged = call.region<T>(conf.staged, worker, plan.threads);
    for (int64_t d = 0; d < box.at[0].count; ++d) {
      for_each_block({0, box.at[1].count}, rows_at_once, [&](Range rows) {
        const T* window = planes.slabs.data + d * planes.row_pitches[0] + rows.first * planes.row_pitches[1];
        for (int64_t channel = group * sweep.outputs; channel < (group + 1) * sweep.outputs; ++channel) {
          Site first = box.corner(channel);
          first.at[kDepth] += d, first.at[kHeight] += rows.first;
          const Target<T> target{is_staged ? staged : reinterpret_cast<T*>(out.data) + first.offset_in(out)};
          Runs<T, CP_BROADCAST, kLanes<T>>::convolve(rows.count, width / kLanes<T>, window,
                                                     weights + channel * sweep.inputs * sweep.tap_count, loops, target,
                                                     0, is_staged ? width : out.stride[kHeight], kLanes<T>);
          const int64_t row = (first.at[kSample] * size[0] + first.at[kDepth]) * size[1] + first.at[kHeight];
          for (int64_t i = 0; is_staged && i < rows.count; ++i) {
            epilogue.finish(Matrix<T>{staged + i * width, box.at[2].count, 1, 1, 1},
                            {(row + i) * size[2] + box.at[2].first, box.at[2].count}, {channel, 1}, size);
          }
        }
      });
    }
  });
}

template <class T>
void rows_weights(const cp_cpu_plan& plan, const Call& call) {
  sum_weights<T>(plan, call, 1, sum_block<T>);
}

#define INSTANTIATE(T)                                            \
  template void pack_rows(const cp_cpu_plan&, const Tensor&, T*); \
  template void rows_image<T>(const cp_cpu_plan&, const Call&);   \
  template void rows_weights<T>(const cp_cpu_plan&, const Call&);
CP_FOR_FLOAT_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
