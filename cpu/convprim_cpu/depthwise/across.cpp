// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/depthwise/across.h"

#include "convprim_cpu/depthwise/walk.h"

namespace convprim::CP_ISA {
namespace {

// A line of the filter that meets the source, by its offsets in each.
struct Line {
  int64_t in, filter;
};

// Adjacent results. The masks have a bit for each result that is wanted, and each column that exists.
struct Run {
  const Line *lines, *lines_end;
  int64_t in, in_pitch, out, out_pitch, filter_pitch;
  unsigned results, columns;
};

// Tap t of result r reads column (r * kStep + t) / kPhases, if that is a whole number.
template <int kTaps, int kStep, int kPhases, bool kIsWhole, class T, int kPixels>
CP_INLINE void add_line(Vector<T> (&sums)[kPixels], const Run& run, uintptr_t at, const T* filter, int spare) {
  constexpr int kColumns = ((kPixels - 1) * kStep + kTaps - 1) / kPhases + 1;
  constexpr int kRegisters = kMostSums + kTileVectors + 1;  // as many as the microkernel fills
  constexpr int kHeld = lesser(kTaps, kRegisters - kPixels);
  Vector<T> factors[kHeld];
  CP_UNROLL for (int t = 0; t < kHeld; ++t) factors[t] = load(filter + t * kLanes<T>);
  unsigned columns = run.columns;
  hide(columns);       // or each test would be hoisted into a register of its own
#pragma GCC unroll 32  // more than CP_UNROLL allows
  for (int column = 0; column < kColumns; ++column, at += run.in_pitch * sizeof(T)) {
    if (hide(at); __builtin_expect(!(columns >> column & 1), 0)) continue;
    const Vector<T> values = in_register(load_lanes<T, kIsWhole>(values_at<T>(at), spare));
    CP_UNROLL for (int t = 0; t < kTaps; ++t) {
      const int start = column * kPhases - t;
      if (start >= 0 && start % kStep == 0 && start / kStep < kPixels)
        add_product(sums[start / kStep], values, t < kHeld ? factors[t] : load(filter + t * kLanes<T>));
    }
  }
}

template <class T, int kTaps, int kStep, int kPhases, int kPixels, bool kIsWhole>
void convolve_run(const Run& given, const AcrossChannels<T>& channels, Range vectors) {
  // The processor learns a stride for each instruction, so a small filter's lines have loads of their own.
  constexpr int kUnrolled = kIsWhole && kTaps <= kMostShortTaps ? kSide : 1;
  const Run run = given;
  Target<T> target = channels.target;
  if (kIsWhole) target.spare = 0;
  const int spare = int(-channels.count & (kLanes<T> - 1));  // which a staged target doesn't mind
  const bool only_stores = target.only_stores();
  const T* filter = channels.filter + vectors.first * run.filter_pitch;
  const uintptr_t pixels = uintptr_t(channels.pixels) + run.in * sizeof(T);
  for (int64_t channel = vectors.first * kLanes<T>; channel < vectors.end() * kLanes<T>;
       channel += kLanes<T>, filter += run.filter_pitch) {
    Vector<T> sums[kPixels] = {};
    for (const Line* line = run.lines; line < run.lines_end;) {
      CP_UNROLL for (int i = 0; i < kUnrolled; ++i, ++line) {
        if (i && line == run.lines_end) break;
        const uintptr_t first = pixels + (line->in + channel) * sizeof(T);  // which may lie in the padding
        add_line<kTaps, kStep, kPhases, kIsWhole>(sums, run, first, filter + line->filter, spare);
      }
    }
    int64_t out = run.out;
    unsigned results = run.results;
    hide(results);
    CP_UNROLL for (int r = 0; r < kPixels; ++r, out += run.out_pitch) {
      if (hide(out); __builtin_expect(!(results >> r & 1), 0)) continue;
      only_stores ? store(target.data + out + channel, sums[r]) : target.put(out, channel, sums[r]);
    }
  }
}

template <class T, bool kIsWhole, int kTaps = kMostTaps>
auto run_for(const WindowAxis& axis, int pixels) {
  if constexpr (kTaps > kSide) {
    if (axis.taps < kTaps) return run_for<T, kIsWhole, kTaps - 2>(axis, pixels);
  }
  if constexpr (kTaps <= kMostShortTaps) {
    if (pixels == kStridedRun) return convolve_run<T, kSide, 2, 1, kStridedRun, kIsWhole>;
    if (axis.step == 2) return convolve_run<T, kTaps, 2, 1, kHalfRun, kIsWhole>;
    if (pixels == kHalfRun) return convolve_run<T, kSide, 1, 1, kHalfRun, kIsWhole>;
    if (axis.phases == 2) return convolve_run<T, kTaps, 1, 2, kUsualRun, kIsWhole>;
  }
  return convolve_run<T, kTaps, 1, 1, kUsualRun, kIsWhole>;
}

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

// The bits of `range` among those from `first` on.
unsigned mask_of(Range range, int64_t first) {
  const auto below = [](int64_t bit) { return (1u << lesser<int64_t>(greater<int64_t>(bit, 0), 31)) - 1; };
  return below(range.end() - first) & ~below(range.first - first);
}

}  // namespace

template <class T>
void convolve_across(const Sweep& sweep, int run_pixels, const Source& source, const Box& box, const Pitches& out,
                     const AcrossChannels<T>& channels) {
  const int along = sweep.taps[2] > 1 ? 2 : 1, aside = 3 - along;
  const WindowAxis& axis = sweep.axes[along];
  const auto whole = run_for<T, true>(axis, run_pixels), partial = run_for<T, false>(axis, run_pixels);
  const int64_t vectors = channels.count / kLanes<T>;
  const Range results = box.at[along];
  // Under phases, a run starts at a result whose first tap meets a pixel.
  const int64_t start = results.first - ((results.first - axis.pad) & (axis.phases - 1));
  Line lines[kMostLines];
  Run run{};
  run.lines = lines, run.in_pitch = source.pitches.at[along], run.out_pitch = out.at[along];
  run.filter_pitch = sweep.tap_count * kLanes<T>;
  // `i` counts along the axis aside.
  const auto convolve_runs = [&](int64_t n, int64_t d, int64_t i, Range some) {
    checkpoint_before(some.count * sweep.tap_count * channels.count);
    Line* end = lines;
    for_each_tap_inside(sweep, source, 0, box.at[0].first + d, [&](int64_t plane, int64_t in_depth) {
      for_each_tap_inside(sweep, source, aside, box.at[aside].first + i, [&](int64_t line, int64_t in_aside) {
        *end++ = {in_depth + in_aside, (plane * sweep.taps[aside] + line) * axis.taps * kLanes<T>};
      });
    });
    run.lines_end = end;
    const int64_t in_row = (box.samples.first + n - source.first_sample) * source.pitches.sample;
    const int64_t out_row = n * out.sample + d * out.at[0] + i * out.at[aside];
    for (int64_t first = some.first; first < some.end(); first += run_pixels) {
      const int64_t column = (first * axis.step - axis.pad) >> (axis.phases - 1);
      run.in = in_row + (column - source.first[along]) * run.in_pitch;
      run.out = out_row + (first - results.first) * run.out_pitch;
      run.results = mask_of(results, first), run.columns = mask_of(source.available[along], column);
      whole(run, channels, {0, vectors});
      if (channels.count % kLanes<T>) partial(run, channels, {vectors, 1});
    }
  };
  const Range all{start, results.end() - start};
  for (int64_t n = 0; n < box.samples.count; ++n) {
    for (int64_t d = 0; d < box.at[0].count; ++d) {
      // Runs down the image stand side by side, so that they too read memory in order.
      for_each_block(all, along == 2 ? all.count : run_pixels, [&](Range some) {
        for (int64_t i = 0; i < box.at[aside].count; ++i) convolve_runs(n, d, i, some);
      });
    }
  }
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, convolve_across)

}  // namespace convprim::CP_ISA
