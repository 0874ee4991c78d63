// Forward and backward-data of cpu:rows, whose vectors run along the rows of single channels.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/macro/segments.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/rows/planes.h"
#include "convprim_cpu/runtime/kernel.h"

namespace convprim::CP_ISA {
namespace {

template <class T, bool kSharesLoads = true>
using RowRuns = Runs<T, CP_BROADCAST, kLanes<T>, kSharesLoads>;

// Writes [output][input][tap].
template <class T>
void pack_rows(const cp_boxed_conf&, const cp_problem& problem, const Tensor& weights, T* packed) {
  const Sweep sweep(problem);
  const int64_t size = sweep.inputs * sweep.tap_count;
  for (int64_t channel = 0; channel < sweep.groups * sweep.outputs; ++channel, packed += size) {
    copy_filters(sweep, sweep.filters(weights, channel / sweep.outputs), {channel % sweep.outputs, 1},
                 {0, sweep.inputs}, packed, 1, sweep.tap_count);
    if constexpr (kIsInteger<T>) {
      const T zero_point = weights_zero_point(problem.quant, channel), kept = RowRuns<T>::kWordValues > 1 ? 0xffff : ~0;
      for (int64_t i = 0; i < size; ++i) packed[i] = (packed[i] - zero_point) & kept;
    }
  }
}

// The two phases of a box's rows under a stride of 2. Finding them takes longer than convolving a short row.
struct PhasePair {
  Segment at[2] = {};

  PhasePair(const WindowAxis& axis, Range results, const Patch& patch) {
    if (axis.phases != 2) return;
    for_each_segment(axis, results, Source(patch, 1, {}), 2, [&](const Segment& own) { at[own.first_out] = own; });
  }
};

template <class T>
bool shares_loads(const Planes<T>& planes, const Segment& down) {
  return planes.pitches.period == 1 && down.in_step == down.in_gap;
}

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
    shares_loads_ = shares_loads(planes, down);
  }

  void convolve(const T* filter, const PhasePair& pair, T* target, int64_t row_pitch) {
    filter += first_tap_;
    if (sweep_.axes[2].phases == 2) return convolve_pair(pair, filter, target, row_pitch);
    if (sweep_.axes[2].phases > 2) return convolve_phases(filter, target, row_pitch);
    const WindowPitches& pitches = planes_.pitches;
    const Loop taps{sweep_.taps[2], pitches.period > 1 ? pitches.strip : pitches.taps[2], 1};
    run(columns_.count, columns_.first, filter, taps, target, row_pitch);
  }

 private:
  void run(int64_t count, int64_t first, const T* filter, Loop taps, T* target, int64_t row_pitch) {
    loops_.taps = taps;
    const auto convolve = shares_loads_ ? RowRuns<T>::convolve : RowRuns<T, false>::convolve;
    convolve(rows_, ceil_div(count, kLanes<T>), window_ + first, filter, loops_, {target}, 0, row_pitch, kLanes<T>);
  }

  // Each phase of the stride is a row of its own, until they are interleaved.
  using PhaseRows = T[kMostRunRows][kStagedPixels];

  void run_phase(const Segment& own, int64_t count, int64_t first, const T* filter, PhaseRows& rows) {
    run(count, own.first_in + first, filter + own.first_tap, {own.taps, own.in_gap, own.tap_step}, rows[0],
        kStagedPixels);
  }

  void convolve_pair(const PhasePair& pair, const T* filter, T* target, int64_t row_pitch) {
    PhaseRows apart[2];
    const int64_t pairs = columns_.count / 2;
    for (int i = 0; i < 2; ++i)
      run_phase(pair.at[i], (columns_.count + 1 - i) / 2, columns_.first / 2, filter, apart[i]);
    for (int64_t i = 0; i < rows_; ++i, target += row_pitch) {
      interleave(apart[0][i], apart[1][i], target, pairs);
      if (columns_.count % 2) target[2 * pairs] = apart[0][i][pairs];
    }
  }

  void convolve_phases(const T* filter, T* target, int64_t row_pitch) {
    PhaseRows rows;
    const WindowAxis& axis = sweep_.axes[2];
    const Range results{box_.at[2].first + columns_.first, columns_.count};
    for_each_segment(axis, results, Source(planes_.patch, 1, {}), 2, [&](const Segment& own) {
      run_phase(own, own.count, 0, filter, rows);
      for (int64_t i = 0; i < rows_; ++i)
        copy_run(rows[i], 1, target + i * row_pitch + own.first_out, axis.phases, own.count);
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
  bool shares_loads_;
};

template <class T>
void rows_image(const cp_boxed_conf& conf, const Call& call) {
  const Sweep sweep(call.problem);
  const T* weights = packed_weights<T>(conf, call, pack_rows<T>);
  const Epilogue epilogue(call, sweep.out(call));
  const Tensor& out = epilogue.out();
  const bool stores_rows = epilogue.only_stores() && out.dtype == kDtype<T> && out.stride[kWidth] == 1;
  const bool has_phases = sweep.axes[2].phases > 1;
  const int64_t* size = sweep.out_size;
  const BoxGrid boxes{sweep.batch, size, conf.box};
  parallel_for(conf.threads, boxes.count() * sweep.groups, [&](int64_t task, int worker) {
    const Box box = boxes[task % boxes.count()];
    const int64_t group = task / boxes.count(), pitch = conf.staged_pitch;
    const Planes<T> planes(sweep, conf, sweep.image(call), box, {group * sweep.inputs, sweep.inputs},
                           call.region<T>(conf.patch, worker, conf.threads));
    const PhasePair pair(sweep.axes[2], box.at[2], planes.patch);
    const bool runs_to_row_ends = stores_rows && !has_phases && box.at[2].count > pitch;
    T* staged = call.region<T>(conf.staged, worker, conf.threads);
    const auto convolve = [&](RowBlock<T>& block, Site first, int64_t rows, int64_t row_step, Range columns,
                              Range channels) {
      checkpoint_before(rows * columns.count * sweep.outputs * sweep.inputs * sweep.tap_count);
      const bool is_staged = !stores_rows || (!has_phases && columns.count % kLanes<T>);
      first.at[kChannel] = channels.first, first.at[kWidth] += columns.first;
      for (int64_t i = 0; i < channels.count; ++i) {
        T* target = is_staged ? staged + i * pitch
                              : reinterpret_cast<T*>(out.data) + first.offset_in(out) + i * out.stride[kChannel];
        block.convolve(weights + (channels.first + i) * sweep.inputs * sweep.tap_count, pair, target,
                       is_staged ? channels.count * pitch : row_step * out.stride[kHeight]);
      }
      for (int64_t i = 0; is_staged && i < rows; ++i, first.at[kHeight] += row_step) {
        epilogue.finish_row(Matrix<T>{staged + i * channels.count * pitch, columns.count, channels.count, 1, pitch},
                            first);
      }
    };
    const auto convolve_plane = [&](const Segment& depth, int64_t plane, const Segment& down) {
      const int64_t at_once = shares_loads(planes, down) ? lesser<int64_t>(kRunRows, down.taps + 1) : kRunRows;
      for_each_block({0, down.count}, at_once, [&](Range rows) {
        Site first = box.corner(0);
        first.at[kDepth] += depth.first_out + plane * depth.out_step;
        first.at[kHeight] += down.first_out + rows.first * down.out_step;
        const auto convolve_columns = [&](Range columns) {
          RowBlock<T> block(sweep, planes, box, depth, plane, down, rows, columns);
          for_each_block({group * sweep.outputs, sweep.outputs}, conf.staged_panels,
                         [&](Range channels) { convolve(block, first, rows.count, down.out_step, columns, channels); });
        };
        // Whole vectors that go straight to the output need no buffer, and follow its rows to their ends.
        const int64_t width = box.at[2].count, whole = runs_to_row_ends ? width / kLanes<T> * kLanes<T> : 0;
        if (whole) convolve_columns({0, whole});
        for_each_block({whole, width - whole}, pitch, convolve_columns);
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
