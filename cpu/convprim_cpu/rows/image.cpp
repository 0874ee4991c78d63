// Forward and backward-data of cpu:rows, whose vectors run along the rows of single channels.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/rows/planes.h"
#include "convprim_cpu/runtime/kernel.h"

namespace convprim::CP_ISA {

// Writes [output][input][tap].
template <class T>
void pack_rows(const cp_boxed_conf&, const cp_problem& problem, const Tensor& weights, T* packed) {
  const Sweep sweep(problem);
  for (int64_t channel = 0; channel < sweep.groups * sweep.outputs; ++channel) {
    copy_filters(sweep, sweep.filters(weights, channel / sweep.outputs), {channel % sweep.outputs, 1},
                 {0, sweep.inputs}, packed + channel * sweep.inputs * sweep.tap_count, 1, sweep.tap_count);
  }
}

template <class T>
void rows_image(const cp_boxed_conf& conf, const Call& call) {
  const Sweep sweep(call.problem);
  const T* weights = packed_weights<T>(conf, call, pack_rows<T>);
  const Epilogue epilogue(call, sweep.out(call));
  const Tensor& out = epilogue.out();
  const bool only_stores = epilogue.only_stores() && out.dtype == kDtype<T>;
  const int64_t* size = sweep.out_size;
  const BoxGrid boxes{sweep.batch, size, conf.box};
  parallel_for(conf.threads, boxes.count() * sweep.groups, [&](int64_t task, int worker) {
    const Box box = boxes[task % boxes.count()];
    const int64_t group = task / boxes.count(), width = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const Planes<T> planes(sweep, conf, sweep.image(call), box, {group * sweep.inputs, sweep.inputs},
                           call.region<T>(conf.patch, worker, conf.threads));
    const bool is_staged = !only_stores || out.stride[kWidth] != 1 || width != box.at[2].count;
    const int64_t rows_at_once =
        planes.pitches.pixels.at[1] == planes.pitches.taps[1] ? lesser<int64_t>(kRunRows, sweep.taps[1] + 1) : 1;
    const Pitches taps = Pitches::dense(sweep.taps[0], sweep.taps[1], sweep.taps[2], 1);
    const auto along = [&](int i) { return Loop{sweep.taps[i], planes.pitches.taps[i], taps.at[i]}; };
    const Loop inputs{.count = sweep.inputs, .row_step = planes.slabs.pitch, .panel_step = taps.sample};
    const FilterLoops loops{.inputs = inputs, .depth = along(0), .lines = along(1), .taps = along(2)};
    T* staged = call.region<T>(conf.staged, worker, conf.threads);
    const int64_t pitch = conf.staged_pitch;
    const auto convolve = [&](int64_t d, Range rows, Range columns, Range channels) {
      const T* window = planes.slabs.data + d * planes.pitches.pixels.at[0] + rows.first * planes.pitches.pixels.at[1] +
                        columns.first;
      checkpoint_before(rows.count * columns.count * sweep.outputs * sweep.inputs * sweep.tap_count);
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
      for (int64_t i = 0; is_staged && i < rows.count; ++i) {
        const Matrix<T> sums{staged + i * channels.count * pitch, columns.count, channels.count, 1, pitch};
        if (only_stores) {
          T* target = reinterpret_cast<T*>(out.data) + first.offset_in(out) + i * out.stride[kHeight];
          copy_matrix(sums, Matrix{target, sums.rows, sums.columns, out.stride[kWidth], out.stride[kChannel]});
        } else {
          epilogue.finish(sums, {first.pixel(size) + i * size[2], columns.count}, channels, size);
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

CP_FOR_FLOAT_TYPES(CP_KERNEL, rows_image, cp_boxed_conf, rows_image<T>, pack_rows<T>)

}  // namespace convprim::CP_ISA
