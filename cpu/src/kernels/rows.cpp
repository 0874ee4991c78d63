// cpu:rows, whose vectors run along the rows of single channels. A task copies the planes that it needs, with their
// padding, and each tap is then an unaligned load.
#include "cpu/src/kernels/boxed.h"
#include "cpu/src/kernels/copy_matrix.h"
#include "cpu/src/kernels/epilogue.h"
#include "cpu/src/kernels/panels.h"
#include "cpu/src/kernels/patch.h"
#include "cpu/src/kernels/row_products.h"
#include "cpu/src/kernels/runs.h"
#include "cpu/src/kernels/weight_sums.h"
#include "cpu/src/thread_pool.h"

namespace convprim::CP_ISA {
namespace {

// The planes under a box of one sample, whose rows are made a whole number of short runs.
template <class T>
struct Planes {
  Slabs<T> slabs;
  WindowPitches pitches;

  Planes(const Sweep& sweep, const cp_boxed_conf& conf, const Tensor& image, Box box, Range channels, T* buffer) {
    box.at[2].count = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const Patch patch(sweep, box, CP_PADDED, conf.has_strips);
    gather(image, patch, channels, slabs = Slabs<T>::of(buffer, patch.pixels(), 1));
    pitches = WindowPitches::of(sweep, box, patch.pitches(1), conf.has_strips);
  }
};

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
    const auto y = Slabs<T>::of(call.region<T>(conf.y_patch, worker, plan.threads), pixels.pixels(), 1);
    for_each_block({0, block.outputs.count}, conf.staged_panels, [&](Range outputs) {
      gather(call.y(), pixels, {group * sweep.outputs + block.outputs.first + outputs.first, outputs.count}, y);
      for (int64_t i = 0; i < outputs.count * inputs; ++i) {
        const int64_t output = i / inputs, input = i % inputs;
        const T *x_plane = x.slabs.data + input * x.slabs.pitch, *y_plane = y.data + output * y.pitch;
        RowProducts<T>{box, sweep.taps, x.pitches, x_plane, y_plane, width}.add_to(
            block.panel(0, outputs.first + output) + input, inputs);
      }
    });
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
  const bool only_stores = epilogue.only_stores() && out.dtype == kDtype<T>;
  const int64_t* size = sweep.out_size;
  const BoxGrid boxes{sweep.batch, size, conf.box};
  parallel_for(plan.threads, boxes.count() * sweep.groups, [&](int64_t task, int worker) {
    const Box box = boxes[task % boxes.count()];
    const int64_t group = task / boxes.count(), width = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const Planes<T> planes(sweep, conf, sweep.image(call), box, {group * sweep.inputs, sweep.inputs},
                           call.region<T>(conf.patch, worker, plan.threads));
    const bool is_staged = !only_stores || out.stride[kWidth] != 1 || width != box.at[2].count;
    const int64_t rows_at_once =
        planes.pitches.pixels.at[1] == planes.pitches.taps[1] ? lesser<int64_t>(kMostRunRows, sweep.taps[1] + 1) : 1;
    const Pitches taps = Pitches::dense(sweep.taps[0], sweep.taps[1], sweep.taps[2], 1);
    const auto along = [&](int i) { return Loop{sweep.taps[i], planes.pitches.taps[i], taps.at[i]}; };
    const FilterLoops loops{{sweep.inputs, planes.slabs.pitch, taps.sample}, along(0), along(1), along(2)};
    T* staged = call.region<T>(conf.staged, worker, plan.threads);
    const int64_t pitch = conf.staged_pitch;
    const auto convolve = [&](int64_t d, Range rows, Range columns, Range channels) {
      const T* window = planes.slabs.data + d * planes.pitches.pixels.at[0] + rows.first * planes.pitches.pixels.at[1] +
                        columns.first;
      Site first = box.corner(channels.first);
      first.at[kDepth] += d, first.at[kHeight] += rows.first, first.at[kWidth] += columns.first;
      for (int64_t i = 0; i < channels.count; ++i) {
        T* target = is_staged ? staged + i * pitch
                              : reinterpret_cast<T*>(out.data) + first.offset_in(out) + i * out.stride[kChannel];
        Runs<T, CP_BROADCAST, kLanes<T>>::convolve(rows.count, ceil_div(columns.count, kLanes<T>), window,
                                                   weights + (channels.first + i) * sweep.inputs * sweep.tap_count,
                                                   loops, {target}, 0,
                                                   is_staged ? channels.count * pitch : out.stride[kHeight], kLanes<T>);
      }
      const int64_t row = (first.at[kSample] * size[0] + first.at[kDepth]) * size[1] + first.at[kHeight];
      for (int64_t i = 0; is_staged && i < rows.count; ++i) {
        const Matrix<T> sums{staged + i * channels.count * pitch, columns.count, channels.count, 1, pitch};
        if (only_stores) {
          T* target = reinterpret_cast<T*>(out.data) + first.offset_in(out) + i * out.stride[kHeight];
          copy_matrix(sums, matrix_at(target, sums.rows, sums.columns, out.stride[kWidth], out.stride[kChannel]));
        } else {
          epilogue.finish(sums, {(row + i) * size[2] + first.at[kWidth], columns.count}, channels, size);
        }
      }
    };
    for (int64_t d = 0; d < box.at[0].count; ++d) {
      for_each_block({0, box.at[1].count}, rows_at_once, [&](Range rows) {
        for_each_block({0, box.at[2].count}, is_staged ? pitch : width, [&](Range columns) {
          for_each_block({group * sweep.outputs, sweep.outputs}, conf.staged_panels,
                         [&](Range channels) { convolve(d, rows, columns, channels); });
        });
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
