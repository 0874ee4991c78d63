// Forward and backward-data of cpu:rows, whose vectors run along the rows of single channels.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/macro/segments.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/rows/planes.h"
#include "convprim_cpu/rows/results.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/weights/zero_points.h"

namespace convprim::CP_ISA {
namespace {

// Writes [output][input][tap].
template <class T>
void pack_rows(const cp_boxed_conf& conf, const cp_problem& problem, const Tensor& weights, T* packed) {
  const Sweep sweep(problem);
  const int64_t size = sweep.inputs * sweep.tap_count;
  const Range all{0, sweep.groups * sweep.outputs};
  const int64_t block = ceil_div(kPackedTogether, size);
  parallel_for(conf.threads, all.blocks(block), [&](int64_t task, int) {
    const Range own = all.block(task, block);
    for (int64_t channel = own.first; channel < own.end(); ++channel) {
      T* const filter = packed + channel * size;
      copy_filters(sweep, sweep.filters(weights, channel / sweep.outputs), {channel % sweep.outputs, 1},
                   {0, sweep.inputs}, {0, sweep.tap_count}, filter, 1, sweep.tap_count);
      if constexpr (kIsInteger<T>) {
        const T zero_point = weights_zero_point(problem.quant, channel), kept = kRunWordValues<T> > 1 ? 0xffff : ~0;
        for (int64_t i = 0; i < size; ++i) filter[i] = (filter[i] - zero_point) & kept;
      }
    }
  });
}

// The two phases of a box's rows under a stride of 2. Finding them takes longer than convolving a short row.
struct PhasePair {
  Segment at[2] = {};

  PhasePair(const WindowAxis& axis, Range results, const Patch& patch) {
    if (axis.phases != 2) return;
    for_each_segment(axis, results, Source(patch, 1, {}), 2, [&](const Segment& own) { at[own.first_out] = own; });
  }
};

// Convolves some rows of a box with one filter at a time.
template <class T>
class RowBlock {
 public:
  // `plane` and `rows` count within their segments.
  RowBlock(const Sweep& sweep, const Planes<T>& planes, const Box& box, const Segment& depth, int64_t plane,
           const Segment& down, Range rows, Range columns)
      : sweep_(sweep), planes_(planes), box_(box), rows_(rows.count), columns_(columns) {
    const Pitches taps = Pitches::dense(sweep.taps[0], sweep.taps[1], sweep.taps[2], 1), in = planes.patch.pitches(1);
    const auto along = [&](int i, const Segment& own, int64_t index) {
      window_ += (own.first_in + index * own.in_step) * in.at[i], first_tap_ += own.first_tap * taps.at[i];
      return Loop{own.taps, own.in_gap * in.at[i], own.tap_step * taps.at[i]};
    };
    loops_.inputs = {.count = down.taps ? sweep.inputs : 0, .row_step = planes.slabs.pitch, .panel_step = taps.sample};
    loops_.depth = along(0, depth, plane), loops_.lines = along(1, down, rows.first);
    loops_.row_step = down.in_step * in.at[1];
    if (const WindowPitches& own = planes.pitches; own.period > 1)
      loops_.strips = own.period * own.strip, loops_.rewind = loops_.strips - own.taps[2];
  }

  void convolve(const T* filter, const PhasePair& pair, const RowsOut<T>& out) {
    filter += first_tap_;
    if (sweep_.axes[2].phases == 2) return convolve_pairs(pair.at[0], pair.at[1], filter, out);
    if (sweep_.axes[2].phases > 2) return convolve_phases(filter, out);
    const WindowPitches& pitches = planes_.pitches;
    loops_.taps = {sweep_.taps[2], pitches.period > 1 ? pitches.strip : pitches.taps[2], 1};
    run_one_phase(columns_.first, filter, out);
  }

 private:
  static Loop taps_of(const Segment& phase) { return {phase.taps, phase.in_gap, phase.tap_step}; }

  template <RunKind kKind>
  void run(int64_t first, const T* filter, const RowsOut<T>& out) const {
    Runs<T, CP_BROADCAST, kLanes<T>, RowsOut<T>, kKind>::convolve(rows_, ceil_div(out.columns, kLanes<T>),
                                                                  window_ + first, filter, loops_, out);
  }

  void run_one_phase(int64_t first, const T* filter, const RowsOut<T>& out) const {
    loops_.can_share_loads() ? run<RunKind::kSharing>(first, filter, out) : run<RunKind::kApart>(first, filter, out);
  }

  void convolve_pairs(const Segment& even, const Segment& odd, const T* filter, const RowsOut<T>& out) {
    loops_.taps = taps_of(even), loops_.odd_taps = taps_of(odd);
    loops_.odd_pixel = odd.first_in - even.first_in, loops_.odd_weight = odd.first_tap - even.first_tap;
    run<RunKind::kPairs>(even.first_in + columns_.first / 2, filter + even.first_tap, out);
  }

  // Each phase of the stride is a row of its own, until they are interleaved.
  void convolve_phases(const T* filter, const RowsOut<T>& out) {
    T rows[kRunRows * kStagedPixels];
    const WindowAxis& axis = sweep_.axes[2];
    const Range results{box_.at[2].first + columns_.first, columns_.count};
    for_each_segment(axis, results, Source(planes_.patch, 1, {}), 2, [&](const Segment& own) {
      const int64_t pitch = round_up(own.count, kLanes<T>);
      loops_.taps = taps_of(own);
      run_one_phase(own.first_in, filter + own.first_tap, {rows, pitch, pitch, out.bias, out.bounds});
      for (int64_t i = 0; i < rows_; ++i)
        copy_run(rows + i * pitch, 1, out.data + i * out.row_pitch + own.first_out, axis.phases, own.count);
    });
  }

  const Sweep& sweep_;
  const Planes<T>& planes_;
  const Box& box_;
  const int64_t rows_;
  const Range columns_;
  const T* window_ = planes_.slabs.data;
  int64_t first_tap_ = 0;
  FilterLoops loops_;
};

// For a depthwise layer's box of whole rows.
template <class T>
Streams streams_from(const Call& call, const Sweep& sweep, Site corner) {
  const WindowAxis& down = sweep.axes[1];
  const int64_t row_vectors = round_up(ceil_div(sweep.out_size[2], kLanes<T>), kShortRun);
  const Stream out = Stream::of(sweep.out(call), corner, ceil_div(sweep.out_size[2], row_vectors));
  corner.at[kHeight] = corner.at[kHeight] * down.step / down.phases;
  return {Stream::of(sweep.image(call), corner, ceil_div(down.step * sweep.image_size[2], down.phases * row_vectors)),
          out};
}

template <class T>
void rows_image(const cp_boxed_conf& conf, const Call& call) {
  const Sweep sweep(call.problem);
  const T* weights = packed_weights<T>(conf, call, pack_rows<T>);
  const RowResults<T> results(call, sweep, conf);
  const int64_t* size = sweep.out_size;
  // Rows that go straight to the output need no buffer, and are followed to their ends.
  const bool takes_whole_rows = !results.are_staged() && sweep.axes[2].phases <= 2;
  // A block fills a buffer. Without one, it keeps the pixels in L1 for the next output, if there is any.
  const bool takes_all_rows = takes_whole_rows && sweep.outputs == 1;
  const int64_t pitch = conf.staged_pitch, block_rows = takes_all_rows ? size[1] : kRunRows * (kStagedPixels / pitch);
  const BoxGrid boxes{sweep.batch, size, conf.box};
  // Where groups share cache lines, a thread takes all of one box's in turn.
  const bool mixes_groups = sweep.out(call).stride[kWidth] > 1;
  parallel_for(conf.threads, boxes.count() * sweep.groups, [&](int64_t task, int worker) {
    const Box box = boxes[mixes_groups ? task / sweep.groups : task % boxes.count()];
    const int64_t group = mixes_groups ? task % sweep.groups : task / boxes.count();
    const Planes<T> planes(sweep, conf, sweep.image(call), box, {group * sweep.inputs, sweep.inputs},
                           call.region<T>(conf.patch, worker));
    const PhasePair pair(sweep.axes[2], box.at[2], planes.patch);
    Streams next;
    if (conf.looks_ahead)
      next = streams_from<T>(call, sweep, boxes[(task + 1) % boxes.count()].corner((task + 1) / boxes.count()));
    T* staged = call.region<T>(conf.staged, worker);
    const auto convolve = [&](RowBlock<T>& block, Site first, int64_t rows, int64_t row_step, Range columns,
                              Range channels) {
      checkpoint_before(rows * columns.count * sweep.outputs * sweep.inputs * sweep.tap_count);
      first.at[kChannel] = channels.first, first.at[kWidth] += columns.first;
      const RowSpan span{first, channels.count, rows, row_step, columns.count};
      for (int64_t i = 0; i < channels.count; ++i) {
        RowsOut<T> out = results.out_for(span, i, staged);
        out.next = conf.looks_ahead ? &next : nullptr;
        block.convolve(weights + (channels.first + i) * sweep.inputs * sweep.tap_count, pair, out);
      }
      if (results.are_staged()) results.flush(span, staged);
    };
    const auto convolve_plane = [&](const Segment& depth, int64_t plane, const Segment& down) {
      for_each_block({0, down.count}, block_rows, [&](Range rows) {
        Site first = box.corner(0);
        first.at[kDepth] += depth.first_out + plane * depth.out_step;
        first.at[kHeight] += down.first_out + rows.first * down.out_step;
        for_each_block({0, box.at[2].count}, takes_whole_rows ? box.at[2].count : pitch, [&](Range columns) {
          RowBlock<T> block(sweep, planes, box, depth, plane, down, rows, columns);
          for_each_block({group * sweep.outputs, sweep.outputs}, conf.staged_panels,
                         [&](Range channels) { convolve(block, first, rows.count, down.out_step, columns, channels); });
        });
      });
    };
    const Source source(planes.patch, 1, conf.has_strips);
    for_each_segment(sweep.axes[0], box.at[0], source, 0, [&](const Segment& depth) {
      for_each_segment(sweep.axes[1], box.at[1], source, 1, [&](const Segment& down) {
        for (int64_t plane = 0; plane < depth.count; ++plane) convolve_plane(depth, plane, down);
      });
    });
  });
}

}  // namespace

CP_FOR_REAL_TYPES(CP_KERNEL, rows_image, cp_boxed_conf, rows_image<T>, pack_rows<T>)

}  // namespace convprim::CP_ISA
