// cpu:depthwise's forward and backward-data for larger filters. A task copies its patch to slabs that each fit in L1.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/macro/replicate.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/micro/runs.h"
#include "convprim_cpu/runtime/kernel.h"

namespace convprim::CP_ISA {
namespace {

// One vector of channels, for some rows of a box.
template <class T>
struct LanesOut {
  const Target<T>& target;
  int64_t first, row_pitch, pitch, columns;

  // Fetches the rows below.
  template <int kRows, int kVectors>
  CP_INLINE void expect(int64_t row, int64_t column) const {
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      const T* below = target.data + first + (row + kRows + r) * row_pitch + column * pitch;
      CP_UNROLL for (int v = 0; v < kVectors; ++v, below += pitch) hide(below), __builtin_prefetch(below, 0, 2);
    }
  }

  template <int kRows, int kVectors>
  CP_INLINE void put(Vector<T> (&sums)[kRows][kVectors], int64_t row, int64_t column) const {
    const Target<T> to = target;
    const int64_t wanted = columns - column, step = pitch, corner = first + row * row_pitch + column * step;
    const bool is_usual = to.only_adds_bias_and_clamps() && wanted >= kVectors;
    if (is_usual) to.template add_bias_and_clamp<0>(0, sums);
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      int64_t at = corner + r * row_pitch;
      if (is_usual) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v, at += step) hide(at), store(to.data + at, sums[r][v]);
      } else {
        CP_UNROLL for (int v = 0; v < kVectors; ++v, at += step) {
          if (hide(at); v < wanted) to.put(at, 0, sums[r][v]);
        }
      }
    }
  }
};

template <class T>
struct Start {
  const T *pixels, *weights;
};

// Along one axis, the taps that some of these results need. A filter as large as the image lies mostly on zeros.
CP_INLINE Range taps_needed(const Sweep& sweep, int i, Range results) {
  const WindowAxis& axis = sweep.axes[i];
  if (sweep.padding_mode != CP_ZEROS) return {0, axis.taps};
  const Range own = reaching({0, axis.taps}, axis.gap, (results.end() - 1) * axis.step - axis.pad - axis.kept.first,
                             axis.kept.count + (results.count - 1) * axis.step);
  return own.count ? own : Range{0, 1};  // a run takes one at least
}

template <class T>
void sliding_image(const cp_boxed_conf& conf, const Call& call) {
  constexpr int64_t kWidth = lesser<int64_t>(kLineValues<T>, kPanelWidth<T>);
  const Sweep sweep(call.problem);
  const Panels<T> panels(sweep, conf, sweep.tap_count);
  const T* weights = packed_weights<T>(conf, call, pack_panels<T>);
  const Results<T> results(call, sweep, conf);
  const bool replicates = conf.replicas.offset >= 0;

  panels.for_each_task(sweep, conf, [&](const Box& box, Range, Range own_panels, int worker) {
    const auto buffer = [&](cp_region region) { return call.region<T>(region, worker); };
    const Range outputs = panels.channels(0, own_panels), inputs = sweep.inputs_for(outputs);
    // A row's last run reads on into the next row, or into what is spare behind the buffer, and drops those results.
    const Patch patch(sweep, box, CP_PADDED, conf.has_strips);
    const Slabs<T> gathered = Slabs<T>::of(buffer(conf.patch), patch.pixels(), conf.patch_pitch);
    const Slabs<T> lanes = Slabs<T>::of(buffer(conf.replicas), patch.pixels(), kWidth);
    gather(sweep.image(call), patch, inputs, gathered);
    const Pitches in = patch.pitches(kWidth), out = results.pitches(box);
    T* staged = buffer(conf.staged);

    for_each_block(outputs, kWidth, [&](Range slab) {
      if (replicates) {
        const Slabs<T> plain{gathered.data + gathered.offset(sweep.inputs_for(slab).first - inputs.first),
                             gathered.width, 0};
        replicate(sweep, slab, patch.pixels(), plain, lanes, lanes.pitch);
      }
      const T* pixels = replicates ? lanes.data : gathered.data + gathered.offset(slab.first - outputs.first);
      const auto panel = panels.at(0, slab.first / panels.width);
      const int64_t input_pitch = panel.vectors * kLanes<T>;
      const Pitches taps = Pitches::dense(sweep.taps[0], sweep.taps[1], sweep.taps[2], sweep.inputs * input_pitch);
      const auto along = [&](int i) { return Loop{sweep.taps[i], sweep.axes[i].gap * in.at[i], taps.at[i]}; };
      const Loop over_inputs{.count = sweep.inputs, .row_step = lanes.pitch, .panel_step = input_pitch};
      FilterLoops loops{.inputs = over_inputs,
                        .depth = along(0),
                        .lines = along(1),
                        .taps = along(2),
                        .row_step = sweep.axes[1].step * in.at[1]};
      Target<T> targets[kWidth / kLanes<T>];
      for (int64_t lane = 0; lane < slab.count; lane += kLanes<T>) {
        const Range own = slab.block(lane / kLanes<T>, kLanes<T>);
        targets[lane / kLanes<T>] = results.target(box, own, staged, outputs.first);
      }
      // Shortens a loop, and moves the start of the pixels and the weights to its first tap.
      const auto trimmed = [&](Start<T> start, Loop& loop, int i, Range results) {
        const Range own = taps_needed(sweep, i, results);
        loop.count = own.count;
        return Start<T>{start.pixels + own.first * loop.row_step, start.weights + own.first * loop.panel_step};
      };
      const T* filters = weights + panel.offset + slab.first - panel.channels.first;
      const Start<T> of_box = trimmed({pixels, filters}, loops.taps, 2, box.at[2]);
      for (int64_t n = 0; n < box.samples.count; ++n) {
        for (int64_t d = 0; d < box.at[0].count; ++d) {
          const Start<T> of_plane = trimmed(of_box, loops.depth, 0, {box.at[0].first + d, 1});
          for (int64_t h = 0; h < box.at[1].count; h += kLanewiseRows) {
            const Range rows = box.at[1].block(h / kLanewiseRows, kLanewiseRows);
            const Start<T> start = trimmed(of_plane, loops.lines, 1, rows);
            const T* row = start.pixels + n * in.sample + d * sweep.axes[0].step * in.at[0] + h * loops.row_step;
            for (int64_t lane = 0; lane < slab.count; lane += kLanes<T>) {
              const LanesOut<T> own{targets[lane / kLanes<T>], n * out.sample + d * out.at[0] + h * out.at[1],
                                    out.at[1], out.at[2], box.at[2].count};
              Runs<T, CP_LANEWISE, kWidth, LanesOut<T>>::convolve(rows.count, own.columns, row + lane,
                                                                  start.weights + lane, loops, own);
            }
          }
        }
      }
    });
    results.flush(box, outputs, staged);
  });
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, sliding_image, cp_boxed_conf, sliding_image<T>, pack_panels<T>)

}  // namespace convprim::CP_ISA
