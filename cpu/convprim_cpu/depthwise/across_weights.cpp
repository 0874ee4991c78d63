// The runs across of backward-weights. A run holds its values of y, and adds to the sums of one line after another.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/depthwise/across.h"

namespace convprim::CP_ISA {
namespace {

template <class T, int kLineTaps, int kStep, int kVectors, bool kIsWhole>
struct WeightRuns {
  static constexpr int kWidth = panel_vectors(kLineTaps, kHalfRun) * kLanes<T>;
  static constexpr bool kInPieces = kLineTaps == kPieceTaps;

  // A tap's sum stays in a register from its first column to its last.
  template <int kTaps = kLineTaps, int kPixels>
  static CP_INLINE void add_taps(const Vector<T> (&y)[kPixels][kVectors], int64_t taps, uintptr_t at, uintptr_t pitch,
                                 unsigned columns, T* totals, int spare) {
    if constexpr (kInPieces && kTaps > 1) {
      if (taps < kTaps) return add_taps<kTaps - 1>(y, taps, at, pitch, columns, totals, spare);
    }
    constexpr int kLast = (kPixels - 1) * kStep;
    Vector<T> sums[kTaps][kVectors];
#pragma GCC unroll 32  // more than CP_UNROLL allows
    for (int column = 0; column < kLast + kTaps; ++column, at += pitch) {
      if (const int t = column; t < kTaps) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[t][v] = load(totals + t * kWidth + v * kLanes<T>);
      }
      if (hide(at), hide(columns); __builtin_expect(columns >> column & 1, 1)) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vector<T> x = in_register(load_vector<T, kVectors, kIsWhole>(values_at<T>(at), v, spare));
          CP_UNROLL for (int r = 0; r < kPixels; ++r) {
            if (const int t = column - r * kStep; t >= 0 && t < kTaps) add_product(sums[t][v], x, y[r][v]);
          }
        }
      }
      if (const int t = column - kLast; t >= 0) {
        CP_UNROLL for (int v = 0; v < kVectors; ++v) store(totals + t * kWidth + v * kLanes<T>, sums[t][v]);
      }
    }
  }

  // A last run is shorter, since a zero in place of y would turn an Inf in x into NaN.
  template <int kPixels>
  static void sum(const RunRow& given, const WeightChannels<T>& channels, Range panels) {
    constexpr int kUnrolled = kIsWhole && kLineTaps <= kSide ? kSide : 1;  // as in across_image.cpp
    constexpr int kColumns = (kPixels - 1) * kStep + kLineTaps;
    RunRow row = given;
    const Slabs<T> x = channels.x, y = channels.y;
    const int spare = spare_lanes<T>(channels.count);
    const uintptr_t pitch = row.in_pitch * sizeof(T);
    for (; row.covered.count >= kPixels; row.covered.first += kPixels, row.covered.count -= kPixels) {
      const int64_t column = row.covered.first * kStep;
      const unsigned columns = mask_of(row.columns, column, kColumns);
      const Range taps = kInPieces ? taps_inside(row, column, kPixels) : Range{0, kLineTaps};
      uintptr_t corner = uintptr_t(x.data) + (row.in + panels.first * x.pitch) * sizeof(T) + column * pitch;
      const T* first_y = y.data + (row.out + row.covered.first * row.out_pitch + panels.first * y.pitch);
      T* totals = channels.sums + panels.first * kWidth * row.filter_taps;
      RunsAhead<kStep, 1, kPixels, kWidth * sizeof(T)> ahead(row, corner, uintptr_t(first_y), sizeof(T));
      for (int64_t left = panels.count; left > 0;
           --left, corner += x.pitch * sizeof(T), first_y += y.pitch, totals += kWidth * row.filter_taps) {
        if (kIsWhole && row.looks_ahead) ahead.take_turn();
        Vector<T> held[kPixels][kVectors];
        const T* next = first_y;
        CP_UNROLL for (int r = 0; r < kPixels; ++r, next += row.out_pitch) {
          hide(next);
          CP_UNROLL for (int v = 0; v < kVectors; ++v) held[r][v] = load_vector<T, kVectors, kIsWhole>(next, v, spare);
        }
        for (const Line* line = row.lines; line < row.lines_end;) {
          CP_UNROLL for (int i = 0; i < kUnrolled; ++i, ++line) {
            if (i && line == row.lines_end) break;
            for (int64_t tap = taps.first; tap < taps.end(); tap += kLineTaps) {
              add_taps(held, taps.end() - tap, corner + line->in * sizeof(T) + tap * pitch, pitch,
                       kInPieces ? mask_of(row.columns, column + tap, kColumns) : columns,
                       totals + (line->tap + tap) * kWidth, spare);
            }
          }
        }
      }
    }
    if constexpr (kPixels > 1) {
      if (row.covered.count) sum<kPixels - 1>(row, channels, panels);
    }
  }
};

// It has no phases. A run takes two registers for each pixel.
template <class T, int kTaps, int kStep, int, int kPixels, int kVectors, bool kIsWhole>
struct BuiltRuns {
  static constexpr int kLongest = (kTaps > kSide && kMostSums > 2 * kUsualRun) ? kUsualRun : kHalfRun;
  static constexpr auto run = WeightRuns<T, kTaps, kStep, kVectors, kIsWhole>::template sum<lesser(kPixels, kLongest)>;
};

}  // namespace

template <class T>
AcrossKernels<T, WeightChannels<T>> across_weights(const WindowAxis& axis, int run_pixels) {
  return AcrossKernels<T, WeightChannels<T>>::template of<BuiltRuns>(axis, run_pixels);
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, across_weights)

}  // namespace convprim::CP_ISA
