// The kernel for filters that share no inputs: runs of vectors along one row of the results, or along a few.
#pragma once

#include "convprim_cpu/micro/tiles.h"

namespace convprim::CP_ISA {

constexpr int kShortRun = 2;          // a run's vectors are a multiple of this
constexpr int64_t kLanewiseRows = 2;  // of a run whose lanes are channels

// AVX multiplies two 16-bit values sooner than one word. An integer weight's upper half is then zero.
template <class T>
constexpr int kRunWordValues = kIsInteger<T> && kVectorBytes >= 32 ? 2 : 1;

// A step of a loop moves the pixels and the weights.
struct FilterLoops {
  static constexpr int64_t kNoStrips = INT32_MAX;

  Loop inputs, depth, lines, taps;
  int64_t row_step = 0;  // from the pixels of one row of results to those of the next
  // For rows that don't share their loads. A stride deals their pixels out among strips, so a tap that has moved on by
  // all `strips` goes back by `rewind`, to the next entry of the first.
  int64_t strips = kNoStrips, rewind = 0;
  // For pairs: the taps of the odd results, and how far their first pixel and weight are from those of the even ones.
  Loop odd_taps{};
  int64_t odd_pixel = 0, odd_weight = 0;

  bool can_share_loads() const { return row_step == lines.row_step && strips == kNoStrips; }
};

enum class RunKind {
  kSharing,  // its rows share their loads, so it takes one at a time unless they can
  kApart,
  kPairs,  // as kSharing, for two phases of a stride, whose vectors take turns until they are interleaved
};

// With CP_BROADCAST the lanes are adjacent pixels and share a weight. With CP_LANEWISE they are channels, and a run's
// vectors are kSpacing values apart.
// `Out` is told of each run by expect<rows, vectors>(row, vector), and gets its sums by put(sums, row, vector).
template <class T, cp_form kForm, int kSpacing, class Out, RunKind kKind = RunKind::kSharing>
struct Runs {
  // `vectors` is rounded up to a short run.
  static void convolve(int64_t rows, int64_t vectors, const T* pixels, const T* weights, const FilterLoops& loops,
                       const Out& out) {
    const int64_t sharing = loops.can_share_loads() ? loops.lines.count + 1 : 1;
    const int64_t at_once = kKind == RunKind::kApart ? kMostRows : lesser<int64_t>(kMostRows, sharing);
    const int64_t steps =
        loops.inputs.count * loops.depth.count * loops.lines.count * (loops.taps.count + loops.odd_taps.count);
    for_each_block({0, rows}, at_once, [&](Range some) {
      run_rows(some, ceil_div(vectors, kShortRun), pixels + some.first * loops.row_step, weights, loops, out, steps);
    });
  }

 private:
  static constexpr int kMostRows = kForm == CP_BROADCAST ? kRunRows : kLanewiseRows;
  static constexpr int kPhases = kKind == RunKind::kPairs ? 2 : 1;

  template <int kRows = kMostRows>
  static CP_INLINE void run_rows(Range rows, int64_t short_runs, const T* pixels, const T* weights,
                                 const FilterLoops& loops, const Out& out, int64_t steps) {
    if constexpr (kRows > 1) {
      if (rows.count < kRows) return run_rows<kRows - 1>(rows, short_runs, pixels, weights, loops, out, steps);
    }
    constexpr int kLongest = lesser(kLongRun, kMostSums / kRows);
    for (int64_t vector = 0, taken; short_runs > 0; short_runs -= taken, vector += taken * kShortRun) {
      taken = next_share(short_runs, kLongest / kShortRun);
      checkpoint_before(steps * kLongRun * kLanes<T>);
      function_for<kRows, kLongest>(taken * kShortRun)(pixels + vector / kPhases * kSpacing, weights, loops, out,
                                                       rows.first, vector);
    }
  }

  template <int kRows, int kVectors>
  static auto function_for(int64_t vectors) {
    if constexpr (kVectors > kShortRun) {
      if (vectors < kVectors) return function_for<kRows, kVectors - kShortRun>(vectors);
    }
    return run<kRows, kVectors>;
  }

  // Adds one line of the image to the rows from kFirst to kLast. Each takes the filter's line before the last one's.
  template <int kFirst, int kLast, int kRows, int kVectors>
  static CP_INLINE void add_line(Vector<T> (&sums)[kRows][kVectors], const T* pixels, Walk<T> tap, int64_t line_pitch,
                                 const FilterLoops& loops) {
    add_taps<kFirst, kLast, 0>(sums, pixels, tap, line_pitch);
    if constexpr (kPhases == 2)
      add_taps<kFirst, kLast, 1>(sums, pixels, {loops.odd_taps, tap.at + loops.odd_pixel, tap.panel + loops.odd_weight},
                                 line_pitch);
  }

  template <int kFirst, int kLast, int kPhase, int kRows, int kVectors>
  static CP_INLINE void add_taps(Vector<T> (&sums)[kRows][kVectors], const T* pixels, Walk<T> tap, int64_t line_pitch) {
    for (; tap.goes_on(); tap.step()) {
      decltype(row_of<kForm, 1>(pixels)) factors[kRows];
      CP_UNROLL for (int r = kFirst; r <= kLast; ++r) {
        factors[r] = row_of<kForm, 1>(tap.panel - (r - kFirst) * line_pitch);
      }
      const T* first = pixels + tap.at;
      hide(first);
      CP_UNROLL for (int v = kPhase; v < kVectors; v += kPhases) {
        const Vector<T> values = load(first + v / kPhases * kSpacing);
        CP_UNROLL for (int r = kFirst; r <= kLast; ++r) add_product<kRunWordValues<T>>(sums[r][v], factors[r], values);
      }
    }
  }

  template <int kRows, int kVectors>
  static CP_INLINE void add_lines_apart(Vector<T> (&sums)[kRows][kVectors], const T* pixels, Walk<T> line,
                                        const FilterLoops& loops) {
    const Loop taps = loops.taps;
    const int64_t row_step = loops.row_step, strips = loops.strips, rewind = loops.rewind;
    for (; line.goes_on(); line.step()) {
      for (Walk<T> tap = line.inside(taps); tap.goes_on(); tap.step()) {
        if (tap.at >= line.at + strips) tap.at -= rewind;
        const auto factor = row_of<kForm, 1>(tap.panel);
        const T* first = pixels + tap.at;
        CP_UNROLL for (int r = 0; r < kRows; ++r, first += row_step) {
          hide(first);
          CP_UNROLL for (int v = 0; v < kVectors; ++v)
              add_product<kRunWordValues<T>>(sums[r][v], factor, load(first + v * kSpacing));
        }
      }
    }
  }

  template <int kRows, int kVectors>
  static void run(const T* pixels, const T* weights, const FilterLoops& loops, const Out& out, int64_t row,
                  int64_t vector) {
    Vector<T> sums[kRows][kVectors];
    CP_UNROLL for (int r = 0; r < kRows; ++r) { CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Vector<T>{}; }
    out.template expect<kRows, kVectors>(row, vector);
    const Loop taps = loops.taps;
    const int64_t line_pitch = loops.lines.panel_step;
    for (Walk<T> input{loops.inputs, 0, weights}; input.goes_on(); input.step()) {
      for (Walk<T> depth = input.inside(loops.depth); depth.goes_on(); depth.step()) {
        Walk<T> line = depth.inside(loops.lines);
        if constexpr (kKind == RunKind::kApart) {
          add_lines_apart(sums, pixels, line, loops);
          continue;
        }
        add_line<0, 0>(sums, pixels, line.inside(taps), line_pitch, loops);
        if constexpr (kRows > 2) line.step(), add_line<0, 1>(sums, pixels, line.inside(taps), line_pitch, loops);
        if constexpr (kRows > 3) line.step(), add_line<0, 2>(sums, pixels, line.inside(taps), line_pitch, loops);
        for (line.step(); line.goes_on(); line.step())
          add_line<0, kRows - 1>(sums, pixels, line.inside(taps), line_pitch, loops);
        const T* last = line.panel - line_pitch;
        if constexpr (kRows > 1) add_line<1, kRows - 1>(sums, pixels, {taps, line.at, last}, line_pitch, loops);
        if constexpr (kRows > 2)
          line.step(), add_line<2, kRows - 1>(sums, pixels, {taps, line.at, last}, line_pitch, loops);
        if constexpr (kRows > 3)
          line.step(), add_line<3, kRows - 1>(sums, pixels, {taps, line.at, last}, line_pitch, loops);
      }
    }
    if constexpr (kPhases == 2) {
      CP_UNROLL for (int r = 0; r < kRows; ++r) {
        CP_UNROLL for (int v = 0; v < kVectors; v += 2) {
          const Vector<T> evens = sums[r][v], odds = sums[r][v + 1];
          sums[r][v] = zip<0>(evens, odds), sums[r][v + 1] = zip<kLanes<T> / 2>(evens, odds);
        }
      }
    }
    out.put(sums, row, vector);
  }
};

}  // namespace convprim::CP_ISA
