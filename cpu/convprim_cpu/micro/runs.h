// The kernel for filters that share no inputs: runs of vectors along one row of the results, or along a few.
#pragma once

#include "convprim_cpu/micro/tiles.h"

namespace convprim::CP_ISA {

constexpr int kShortRun = 2, kMostRunRows = 4;  // a run's vectors are a multiple of the first
static_assert(kRunRows <= kMostRunRows);
constexpr int longest_run(int64_t rows) { return lesser(kLongRun, kMostSums / int(rows)); }

// A step of a loop moves the pixels and the weights.
struct FilterLoops {
  Loop inputs, depth, lines, taps;
  // For rows that don't share their loads: how far apart they are. A stride deals their pixels out among strips, so a
  // tap that has moved on by all `strips` goes back by `rewind`, to the next entry of the first.
  int64_t row_step = 0, strips = INT32_MAX, rewind = 0;
};

// With CP_BROADCAST the lanes are adjacent pixels and share a weight. With CP_LANEWISE they are channels, and a run's
// vectors are kSpacing values apart. Rows that share their loads must be as far apart as the filter's lines.
template <class T, cp_form kForm, int kSpacing, bool kSharesLoads = true>
struct Runs {
  // AVX multiplies two 16-bit values sooner than one word. An integer weight's upper half is then zero.
  static constexpr int kWordValues = kIsInteger<T> && kVectorBytes >= 32 ? 2 : 1;

  // With shared loads, the filter has at least `rows` - 1 lines. `vectors` is rounded up to a short run for reading,
  // but not for writing. The target's pitches are of a row and of a vector. With CP_BROADCAST it only stores.
  static void convolve(int64_t rows, int64_t vectors, const T* pixels, const T* weights, const FilterLoops& loops,
                       const Target<T>& target, int64_t out, int64_t row_pitch, int64_t pitch) {
    static constexpr int kLongest[kMostRunRows] = {longest_run(1), longest_run(2), longest_run(3), longest_run(4)};
    const int64_t longest = kLongest[rows - 1];
    const int64_t steps = loops.inputs.count * loops.depth.count * loops.lines.count * loops.taps.count;
    for (int64_t taken; vectors > 0; vectors -= taken, pixels += taken * kSpacing, out += taken * pitch) {
      // The last two runs are evened out, since a short one can't keep the multipliers busy.
      const int64_t even = round_up(vectors, kShortRun);
      taken = even == longest + kShortRun ? longest - kShortRun : lesser(even, longest);
      checkpoint_before(steps * kLongRun * kLanes<T>);
      function_for(rows, taken)(vectors, pixels, weights, loops, target, out, row_pitch, pitch);
    }
  }

 private:
  template <int kRows = kForm == CP_BROADCAST ? kRunRows : 2, int kVectors = longest_run(kRows)>
  static auto function_for(int64_t rows, int64_t vectors) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return function_for<kRows - 1>(rows, vectors);
    }
    if constexpr (kVectors > kShortRun) {
      if (vectors < kVectors) return function_for<kRows, kVectors - kShortRun>(rows, vectors);
    }
    return run<kRows, kVectors>;
  }

  // Adds one line of the image to the rows from kFirst to kLast. Each takes the filter's line before the last one's.
  template <int kFirst, int kLast, int kRows, int kVectors>
  static CP_INLINE void add_line(Vector<T> (&sums)[kRows][kVectors], const T* pixels, Walk<T> tap, int64_t line_pitch) {
    for (; tap.goes_on(); tap.step()) {
      decltype(row_of<kForm, 1>(pixels)) factors[kRows];
      CP_UNROLL for (int r = kFirst; r <= kLast; ++r) {
        factors[r] = row_of<kForm, 1>(tap.panel - (r - kFirst) * line_pitch);
      }
      const T* first = pixels + tap.at;
      hide(first);
      CP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vector<T> values = load(first + v * kSpacing);
        CP_UNROLL for (int r = kFirst; r <= kLast; ++r) add_product<kWordValues>(sums[r][v], factors[r], values);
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
              add_product<kWordValues>(sums[r][v], factor, load(first + v * kSpacing));
        }
      }
    }
  }

  template <int kRows, int kVectors>
  static void run(int64_t wanted, const T* pixels, const T* weights, const FilterLoops& loops, const Target<T>& target,
                  int64_t out, int64_t row_pitch, int64_t pitch) {
    Vector<T> sums[kRows][kVectors];
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      const T* below = target.data + out + (kRows + r) * row_pitch;
      CP_UNROLL for (int v = 0; v < kVectors; ++v, below += pitch) {
        sums[r][v] = Vector<T>{};
        if (kForm == CP_LANEWISE) hide(below), __builtin_prefetch(below, 0, 2);
      }
    }
    const Loop taps = loops.taps;
    const int64_t line_pitch = loops.lines.panel_step;
    for (Walk<T> input{loops.inputs, 0, weights}; input.goes_on(); input.step()) {
      for (Walk<T> depth = input.inside(loops.depth); depth.goes_on(); depth.step()) {
        Walk<T> line = depth.inside(loops.lines);
        if constexpr (!kSharesLoads) {
          add_lines_apart(sums, pixels, line, loops);
          continue;
        }
        add_line<0, 0>(sums, pixels, line.inside(taps), line_pitch);
        if constexpr (kRows > 2) line.step(), add_line<0, 1>(sums, pixels, line.inside(taps), line_pitch);
        if constexpr (kRows > 3) line.step(), add_line<0, 2>(sums, pixels, line.inside(taps), line_pitch);
        for (line.step(); line.goes_on(); line.step())
          add_line<0, kRows - 1>(sums, pixels, line.inside(taps), line_pitch);
        const T* last = line.panel - line_pitch;
        if constexpr (kRows > 1) add_line<1, kRows - 1>(sums, pixels, {taps, line.at, last}, line_pitch);
        if constexpr (kRows > 2) line.step(), add_line<2, kRows - 1>(sums, pixels, {taps, line.at, last}, line_pitch);
        if constexpr (kRows > 3) line.step(), add_line<3, kRows - 1>(sums, pixels, {taps, line.at, last}, line_pitch);
      }
    }
    const Target<T> to = kForm == CP_BROADCAST ? Target<T>{target.data} : target;
    const bool only_stores = to.only_stores() && wanted >= kVectors;
    CP_UNROLL for (int r = 0; r < kRows; ++r) {
      int64_t at = out + r * row_pitch;
      if (only_stores) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v, at += pitch) hide(at), store(to.data + at, sums[r][v]);
      } else {
        CP_UNROLL for (int v = 0; v < kVectors; ++v, at += pitch) {
          if (hide(at); v < wanted) to.put(at, 0, sums[r][v]);
        }
      }
    }
  }
};

}  // namespace convprim::CP_ISA
