// The runs across of forward and backward-data.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/depthwise/across.h"

namespace convprim::CP_ISA {
namespace {

// Tap t of result r reads column (r * kStep + t) / kPhases, if that is a whole number.
template <class T, int kLineTaps, int kStep, int kPhases, int kPixels, int kVectors, bool kIsWhole>
struct ImageRuns {
  static constexpr int kWidth = kVectors * kLanes<T>;
  static constexpr bool kInPieces = kLineTaps == kPieceTaps;
  template <int kTaps>
  static constexpr int kColumns = ((kPixels - 1) * kStep + kTaps - 1) / kPhases + 1;
  using Sums = Vector<T>[kPixels][kVectors];

  template <int kTaps = kLineTaps>
  static CP_INLINE void add_taps(Sums& sums, int64_t taps, uintptr_t at, uintptr_t pitch, unsigned columns,
                                 const T* filter, int spare) {
    if constexpr (kInPieces && kTaps > 1) {
      if (taps < kTaps) return add_taps<kTaps - 1>(sums, taps, at, pitch, columns, filter, spare);
    }
    constexpr int kRegisters = kMostSums + kTileVectors + 1;  // as many as the microkernel fills
    constexpr int kHeld = lesser(kTaps, kRegisters / kVectors - kPixels);
    Vector<T> factors[kHeld * kVectors];
    CP_UNROLL for (int i = 0; i < kHeld * kVectors; ++i) factors[i] = load(filter + i * kLanes<T>);
#pragma GCC unroll 32  // more than CP_UNROLL allows
    for (int column = 0; column < kColumns<kTaps>; ++column, at += pitch) {
      // Unless hidden, each test would be hoisted into a register of its own.
      if (hide(at), hide(columns); __builtin_expect(!(columns >> column & 1), 0)) continue;
      CP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vector<T> values = in_register(load_vector<T, kVectors, kIsWhole>(values_at<T>(at), v, spare));
        CP_UNROLL for (int t = 0; t < kTaps; ++t) {
          const int start = column * kPhases - t, i = t * kVectors + v;
          if (start >= 0 && start % kStep == 0 && start / kStep < kPixels)
            add_product(sums[start / kStep][v], values, t < kHeld ? factors[i] : load(filter + i * kLanes<T>));
        }
      }
    }
  }

  template <bool kOnlyStores>
  static CP_INLINE void put(Sums& sums, const Target<T>& target, int64_t out, int64_t pitch, int64_t channel,
                            unsigned results) {
    T* at = target.data + out + channel;
    CP_UNROLL for (int r = 0; r < kPixels; ++r, out += pitch, at += pitch) {
      kOnlyStores ? hide(at) : hide(out);
      if (hide(results); __builtin_expect(!(results >> r & 1), 0)) continue;
      if (!kOnlyStores) target.put(out, channel, sums[r]);
      CP_UNROLL for (int v = 0; v < kVectors * kOnlyStores; ++v) store(at + v * kLanes<T>, sums[r][v]);
    }
  }

  static void run(const RunRow& given, const ImageChannels<T>& channels, Range panels) {
    // The processor learns a stride for each instruction, so a small filter's lines have loads of their own.
    constexpr int kUnrolled = kIsWhole && kLineTaps <= kMostShortTaps ? kSide : 1;
    const RunRow row = given;
    Target<T> target = channels.target;
    if (kIsWhole) target.spare = 0;
    const int spare = spare_lanes<T>(channels.count);  // which a staged target doesn't mind
    const bool is_usual = target.only_adds_bias_and_clamps();
    const int64_t first_channel = panels.first * panel_vectors(kLineTaps, kPixels) * kLanes<T>;
    const int64_t end_channel = first_channel + panels.count * kWidth;
    const uintptr_t pitch = row.in_pitch * sizeof(T), pixels = uintptr_t(channels.pixels) + row.in * sizeof(T);
    for (int64_t first = row.covered.first; first < row.covered.end(); first += kPixels) {
      const int64_t column = first * kStep >> (kPhases - 1), out = row.out + first * row.out_pitch;
      const unsigned columns = mask_of(row.columns, column, kColumns<kLineTaps>);
      const Range taps = kInPieces ? taps_inside(row, column, kPixels) : Range{0, kLineTaps};
      const unsigned results = mask_of(row.results, first, kPixels);
      const T* filter = channels.filter + first_channel * row.filter_taps;
      uintptr_t corner = pixels + column * pitch + first_channel * sizeof(T);  // which may lie in the padding
      RunsAhead<kStep, kPhases, kPixels, kWidth * sizeof(T)> ahead(
          row, corner, uintptr_t(target.data + out + first_channel), sizeof(T));
      for (int64_t channel = first_channel; channel < end_channel;
           channel += kWidth, filter += kWidth * row.filter_taps, corner += kWidth * sizeof(T)) {
        if (kIsWhole && row.looks_ahead) {
          // Where a vector is a cache line, the addend comes no sooner for this, and may come later.
          if (kVectorBytes < kLineBytes && target.addend)
            ahead.fetch_results(uintptr_t(target.addend) - uintptr_t(target.data));
          ahead.take_turn();
        }
        Sums sums = {};
        for (const Line* line = row.lines; line < row.lines_end;) {
          CP_UNROLL for (int i = 0; i < kUnrolled; ++i, ++line) {
            if (i && line == row.lines_end) break;
            for (int64_t tap = taps.first; tap < taps.end(); tap += kLineTaps) {
              add_taps(sums, taps.end() - tap, corner + line->in * sizeof(T) + tap * pitch, pitch,
                       kInPieces ? mask_of(row.columns, column + tap, kColumns<kLineTaps>) : columns,
                       filter + (line->tap + tap) * kWidth, spare);
            }
          }
        }
        if (is_usual) target.add_bias_and_clamp(channel, sums);
        is_usual ? put<true>(sums, target, out, row.out_pitch, channel, results)
                 : put<false>(sums, target, out, row.out_pitch, channel, results);
      }
    }
  }
};

}  // namespace

template <class T>
AcrossKernels<T, ImageChannels<T>> across_image(const WindowAxis& axis, int run_pixels) {
  return AcrossKernels<T, ImageChannels<T>>::template of<ImageRuns>(axis, run_pixels);
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, across_image)

}  // namespace convprim::CP_ISA
