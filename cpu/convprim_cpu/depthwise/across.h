// Depthwise filters across the channels: a few results of one row take all their panels in turn, so memory is read in
// order. Where pixels are far apart, a walk would meet only a few of L1's sets.
#pragma once

#include "convprim_cpu/depthwise/walk.h"

namespace convprim::CP_ISA {

constexpr int kMostLines = 64;     // of a filter: its taps along the other two axes
constexpr int kMostTaps = 13;      // an odd line of up to so many has a kernel of its own
constexpr int kMostShortTaps = 7;  // and also at a stride of 2
constexpr int kPieceTaps = 8;      // any other line of over three taps goes in pieces of up to so many
static_assert(kPieceTaps % 2 == 0, "it names the kernel of pieces, so no line's own kernel may have it");
// A run's results.
constexpr int kStridedRun = 2;  // three taps at a step of 2
constexpr int kHalfRun = 4;     // any at a step of 2, or up to three at a step of 1
constexpr int kUsualRun = 8;    // three or more at a step of 1; in backward-weights, only with 32 registers

// Few taps leave a short run the registers for two vectors of each pixel, where those share a cache line.
constexpr int panel_vectors(int taps, int pixels) {
  return taps <= kSide && pixels <= kHalfRun && kVectorBytes < kLineBytes ? 2 : 1;
}

// A line of the filter that meets the source: its offset there, and its first tap.
struct Line {
  int64_t in, tap;
};

// Adjacent runs. No axis has over two phases, and the runs' axis has no stride if it has a dilation.
struct RunRow {
  const Line *lines, *lines_end;
  int64_t in, in_pitch, out, out_pitch;  // the offsets are of column 0 and result 0
  int64_t line_taps, filter_taps;
  bool looks_ahead;
  Range covered, results, columns;  // the results that the runs span, those that are wanted, and what the source has
};

// The bits of `range` among the `count` from `first` on. Those beyond `count` may be set too.
CP_INLINE unsigned mask_of(Range range, int64_t first, int count) {
  if (__builtin_expect(range.first <= first && first + count <= range.end(), 1)) return ~0u;
  const auto below = [](int64_t bit) { return (1u << lesser<int64_t>(greater<int64_t>(bit, 0), 31)) - 1; };
  return below(range.end() - first) & ~below(range.first - first);
}

// The taps of a line in pieces that meet the source, under the results that start at `column`.
CP_INLINE Range taps_inside(const RunRow& row, int64_t column, int results) {
  const int64_t first = greater<int64_t>(0, row.columns.first - column - results + 1);
  return {first, lesser(row.line_taps, row.columns.end() - column) - first};
}

// Vector `v` of a panel, whose last may lack `spare` lanes.
template <class T, int kVectors, bool kIsWhole>
CP_INLINE Vector<T> load_vector(const T* panel, int v, int spare) {
  return load_lanes<T, kIsWhole>(panel + v * kLanes<T>, v == kVectors - 1 ? spare : 0);
}

// A run reads too many short streams for the processor to follow. So each of its panels asks for a share of what a
// later run will be the first to touch: its pixels in the last kStep lines, and its results.
template <int kStep, int kPhases, int kPixels, int kPanelBytes>
class RunsAhead {
 public:
  CP_INLINE RunsAhead(const RunRow& row, uintptr_t in, uintptr_t out, int64_t value_bytes)
      : in_(in +
            (kRuns * kColumns * row.in_pitch + (row.lines < row.lines_end ? row.lines_end[-1].in : 0)) * value_bytes),
        out_(out + kRuns * kPixels * row.out_pitch * value_bytes),
        back_(row.lines + 1 < row.lines_end ? (row.lines_end[-1].in - row.lines_end[-2].in) * value_bytes : 0) {}

  CP_INLINE void take_turn() {
    CP_UNROLL for (int at = 0; at < kColumns * kPanelBytes; at += kLineBytes) {
      CP_UNROLL for (int i = 0; i < kStep; ++i) __builtin_prefetch(values_at<char>(in_ + at - i * back_), 0, 2);
    }
    fetch_results(0);
    in_ += kColumns * kPanelBytes, out_ += kPixels * kPanelBytes;
  }
  // An addend is fetched as results at some distance from the real ones.
  CP_INLINE void fetch_results(uintptr_t distance) const {
    CP_UNROLL for (int at = 0; at < kPixels * kPanelBytes; at += kLineBytes)
        __builtin_prefetch(values_at<char>(out_ + distance + at), 0, 2);
  }

 private:
  static constexpr int kRuns = 2, kColumns = kPixels * kStep / kPhases;
  uintptr_t in_, out_, back_;
};

// Calls body(tap, its offset in the source) for the taps of one result that meet the source along an axis.
template <class Body>
CP_INLINE void for_each_tap_inside(const Sweep& sweep, const Source& source, int i, int64_t result, const Body& body) {
  const WindowAxis& axis = sweep.axes[i];
  for (int64_t tap = 0, place = result * axis.step - axis.pad; tap < axis.taps; ++tap, place += axis.gap) {
    const int64_t pixel = place >> (axis.phases - 1);
    if (pixel * axis.phases == place && pixel >= source.available[i].first && pixel < source.available[i].end())
      body(tap, (pixel - source.first[i]) * source.pitches.at[i]);
  }
}

// What takes a row of runs.
template <class T, class Channels>
struct AcrossKernels {
  int vectors;  // of a panel
  // By a panel's vectors less one, and whether it has spare lanes.
  void (*by_panel[2][2])(const RunRow&, const Channels&, Range panels);

  // Runs<T, taps, step, phases, pixels, vectors, whether those are whole>::run is a kernel.
  template <template <class, int, int, int, int, int, bool> class Runs, int kTaps = kMostTaps>
  static AcrossKernels of(const WindowAxis& axis, int pixels) {
    if constexpr (kTaps > kSide) {
      if (axis.taps > kTaps || axis.taps % 2 == 0) return built<Runs, kPieceTaps, 1, 1, kUsualRun>();
      if (axis.taps < kTaps) return of<Runs, kTaps - 2>(axis, pixels);
    } else {
      if (axis.taps == 1) return built<Runs, 1, 1, 1, kHalfRun>();
      if (pixels == kStridedRun) return built<Runs, kSide, 2, 1, kStridedRun>();
      if (pixels == kHalfRun && axis.step == 1)
        return axis.phases == 2 ? built<Runs, kSide, 1, 2, kHalfRun>() : built<Runs, kSide, 1, 1, kHalfRun>();
    }
    if constexpr (kTaps <= kMostShortTaps) {
      if (axis.step == 2) return built<Runs, kTaps, 2, 1, kHalfRun>();
      if (axis.phases == 2) return built<Runs, kTaps, 1, 2, kUsualRun>();
    }
    return built<Runs, kTaps, 1, 1, kUsualRun>();
  }

  void run(const Sweep& sweep, const cp_boxed_conf& conf, const Source& source, const Box& box, const Pitches& out,
           const Channels& channels) const {
    const int along = conf.run_axis, aside = 3 - along;
    const WindowAxis& axis = sweep.axes[along];
    const int64_t width = vectors * kLanes<T>, panels = channels.count / width, rest = channels.count % width;
    Line lines[kMostLines];
    RunRow row{};
    row.lines = lines, row.line_taps = axis.taps, row.filter_taps = sweep.tap_count;
    row.looks_ahead = conf.looks_ahead;
    row.in_pitch = axis.gap * source.pitches.at[along], row.out_pitch = axis.gap * out.at[along];
    // `i` counts along the axis aside.
    const auto list_lines = [&](int64_t d, int64_t i) {
      Line* end = lines;
      for_each_tap_inside(sweep, source, 0, box.at[0].first + d, [&](int64_t plane, int64_t in_depth) {
        for_each_tap_inside(sweep, source, aside, box.at[aside].first + i, [&](int64_t line, int64_t in_aside) {
          *end++ = {in_depth + in_aside, (plane * sweep.taps[aside] + line) * axis.taps};
        });
      });
      row.lines_end = end;
    };
    const auto run_row = [&](int64_t in, int64_t first_out) {
      checkpoint_before(row.covered.count * sweep.tap_count * channels.count);
      row.in = in, row.out = first_out;
      if (panels) by_panel[vectors - 1][false](row, channels, {0, panels});
      if (rest) by_panel[rest > kLanes<T>][rest % kLanes<T> > 0](row, channels, {panels, 1});
    };
    // Under a dilation, results that are so far apart share their columns, and make a row of their own.
    const Range results = box.at[along], available = source.available[along];
    for (int64_t skip = 0; skip < lesser(axis.gap, results.count); ++skip) {
      const int64_t place = (results.first + skip) * axis.step - axis.pad, column = place >> (axis.phases - 1);
      // Under phases, a run starts at a result whose first tap meets a pixel.
      const int64_t early = place & (axis.phases - 1);
      row.results = {early, ceil_div(results.count - skip, axis.gap)};
      row.columns = reaching({0, INT64_MAX}, axis.gap, column - available.first, available.count);
      for (int64_t n = 0; n < box.samples.count; ++n) {
        const int64_t in = (box.samples.first + n - source.first_sample) * source.pitches.sample +
                           (column - source.first[along]) * source.pitches.at[along];
        for (int64_t d = 0; d < box.at[0].count; ++d) {
          const int64_t first_out = n * out.sample + d * out.at[0] + (skip - early) * out.at[along];
          // Runs down the image stand side by side, so that they too read memory in order.
          for_each_block({0, row.results.end()}, along == 2 ? row.results.end() : conf.run_pixels, [&](Range some) {
            row.covered = some;
            for (int64_t i = 0; i < box.at[aside].count; ++i)
              list_lines(d, i), run_row(in, first_out + i * out.at[aside]);
          });
        }
      }
    }
  }

 private:
  template <template <class, int, int, int, int, int, bool> class Runs, int kTaps, int kStep, int kPhases, int kPixels>
  static AcrossKernels built() {
    constexpr int kVectors = panel_vectors(kTaps, kPixels);
    return {kVectors,
            {{Runs<T, kTaps, kStep, kPhases, kPixels, 1, true>::run,
              Runs<T, kTaps, kStep, kPhases, kPixels, 1, false>::run},
             {Runs<T, kTaps, kStep, kPhases, kPixels, kVectors, true>::run,
              Runs<T, kTaps, kStep, kPhases, kPixels, kVectors, false>::run}}};
  }
};

template <class T>
AcrossKernels<T, ImageChannels<T>> across_image(const WindowAxis& axis, int run_pixels);
template <class T>
AcrossKernels<T, WeightChannels<T>> across_weights(const WindowAxis& axis, int run_pixels);

}  // namespace convprim::CP_ISA
