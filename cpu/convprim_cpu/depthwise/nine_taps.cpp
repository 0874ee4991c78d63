#include "convprim_cpu/depthwise/nine_taps.h"

namespace convprim::CP_ISA {
namespace {

constexpr int kSide = 3;
constexpr int64_t kMostPixels = 32;  // of one walk, whose cache lines must stay in L1 for the next vector

// Part of a row of results. Its columns count from the first that it reads.
struct Stretch {
  int64_t pixels, out, out_pitch, out_ahead;
  int64_t lines[kSide], in_pitch, in_ahead;
  bool has_line[kSide];
  Range columns;  // that the source has
};

// How far ahead to fetch: the next row, unless the pixels are so far apart that two rows would fight over L1's sets.
template <class T>
int64_t distance_ahead(const Pitches& pitches) {
  constexpr int64_t kFarBytes = 1024, kTwoLines = 128 / sizeof(T);
  return pitches.at[2] * int64_t(sizeof(T)) < kFarBytes ? pitches.at[1] : kTwoLines;
}

template <class T, class Body>
CP_INLINE void for_each_stretch(const Sweep& sweep, const Box& box, const Source& source, const Pitches& out,
                                const Body& body) {
  const WindowAxis &down = sweep.axes[1], &across = sweep.axes[2];
  const Pitches& in = source.pitches;
  const int64_t parts = box.at[2].blocks(kMostPixels);
  for (int64_t n = 0; n < box.samples.count; ++n) {
    for (int64_t h = 0; h < box.at[1].count; ++h) {
      for (int64_t part = 0; part < parts; ++part) {
        const Range own = Range{0, box.at[2].count}.part(part, parts);
        const int64_t left = (box.at[2].first + own.first) * across.step - across.pad;
        Stretch stretch;
        stretch.pixels = own.count, stretch.out = n * out.sample + h * out.at[1] + own.first * out.at[2];
        stretch.out_pitch = out.at[2], stretch.out_ahead = distance_ahead<T>(out);
        stretch.in_pitch = in.at[2], stretch.in_ahead = distance_ahead<T>(in);
        stretch.columns = {source.available[2].first - left, source.available[2].count};
        for (int i = 0; i < kSide; ++i) {
          const int64_t line = (box.at[1].first + h) * down.step - down.pad + i;
          stretch.has_line[i] = line >= source.available[1].first && line < source.available[1].end();
          stretch.lines[i] = (box.samples.first + n - source.first_sample) * in.sample +
                             (line - source.first[1]) * in.at[1] + (left - source.first[2]) * in.at[2];
        }
        body(stretch);
      }
    }
  }
}

// Goes through the columns under a stretch. What the source lacks reads as zeros.
template <class T, int kStep>
class Columns {
 public:
  Vector<T> values[kSide];

  CP_INLINE Columns(const Stretch& stretch, const T* pixels)
      : column_(-stretch.columns.first), count_(stretch.columns.count), ahead_(stretch.in_ahead * sizeof(T)) {
    static constexpr T kZeros[kLanes<T>] = {};
    CP_UNROLL for (int i = 0; i < kSide; ++i) {
      const bool has_line = stretch.has_line[i];
      at_[i] = uintptr_t(has_line ? pixels : kZeros) + has_line * stretch.lines[i] * sizeof(T);
      pitch_[i] = has_line * stretch.in_pitch * sizeof(T);
    }
  }

  CP_INLINE void move_on() {
    CP_UNROLL for (int i = 1; i <= kStep; ++i) __builtin_prefetch(address(at_[kSide - 1] + i * ahead_));
    if (__builtin_expect(column_++ < count_, 1)) {
      CP_UNROLL for (int i = 0; i < kSide; ++i) values[i] = load(address(at_[i]));
    } else {
      CP_UNROLL for (int i = 0; i < kSide; ++i) values[i] = Vector<T>{};
    }
    CP_UNROLL for (int i = 0; i < kSide; ++i) at_[i] += pitch_[i];
  }

  CP_INLINE Vector<T> plus_products(Vector<T> sum, const Vector<T> (&factors)[kSide]) const {
    CP_UNROLL for (int i = 0; i < kSide; ++i) add_product(sum, values[i], factors[i]);
    return sum;
  }
  CP_INLINE void add_to(Vector<T> (&sums)[kSide], Vector<T> factor) const {
    CP_UNROLL for (int i = 0; i < kSide; ++i) add_product(sums[i], values[i], factor);
  }

 private:
  static const T* address(uintptr_t at) { return reinterpret_cast<const T*>(at); }

  // Unsigned, so that a column before the first wraps past the last.
  uint64_t column_, count_;
  uintptr_t ahead_, at_[kSide], pitch_[kSide];
};

template <class T, int kStep, bool kOnlyStores>
void convolve_stretch(const Stretch& stretch, const FilterLanes<T>& lanes) {
  Vector<T> filter[kSide][kSide];  // by column
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap) filter[tap % kSide][tap / kSide] =
      load(lanes.filter + tap * lanes.tap_pitch);
  const Target<T> target = lanes.target;
  const int64_t pitch = stretch.out_pitch, ahead = stretch.out_ahead;
  Columns<T, kStep> columns(stretch, lanes.pixels);
  columns.move_on();
  Vector<T> sum = columns.plus_products(Vector<T>{}, filter[0]), next_sum{};
  if (kStep == 1) {
    columns.move_on();
    sum = columns.plus_products(sum, filter[1]), next_sum = columns.plus_products(Vector<T>{}, filter[0]);
  }
  for (int64_t left = stretch.pixels, out = stretch.out; left > 0; --left, out += pitch) {
    if (kStep == 2) columns.move_on(), sum = columns.plus_products(sum, filter[1]);
    columns.move_on();
    sum = columns.plus_products(sum, filter[2]);
    __builtin_prefetch(target.data + out + ahead);
    kOnlyStores ? store(target.data + out, sum) : target.put(out, 0, sum);
    if (kStep == 1) sum = columns.plus_products(next_sum, filter[1]);
    (kStep == 1 ? next_sum : sum) = columns.plus_products(Vector<T>{}, filter[0]);
  }
}

template <class T, int kStep>
void sum_stretch(const Stretch& stretch, const GradientLanes<T>& lanes) {
  Vector<T> sums[kSide][kSide];  // by column
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap) sums[tap % kSide][tap / kSide] = Vector<T>{};
  const int64_t pitch = stretch.out_pitch, ahead = stretch.out_ahead;
  const T* next_y = lanes.y + stretch.out;
  Vector<T> y = load(next_y);
  Columns<T, kStep> columns(stretch, lanes.pixels);
  columns.move_on(), columns.add_to(sums[0], y);
  columns.move_on(), columns.add_to(sums[1], y);
  for (int64_t left = stretch.pixels - 1; left > 0; --left) {
    const Vector<T> last_y = y;
    y = load(next_y += pitch);
    __builtin_prefetch(next_y + ahead);
    if (kStep == 1) columns.add_to(sums[0], y);
    columns.move_on(), columns.add_to(sums[2], last_y);
    if (kStep == 2) columns.add_to(sums[0], y), columns.move_on();
    columns.add_to(sums[1], y);
  }
  columns.move_on(), columns.add_to(sums[2], y);
  T* total = lanes.sums;
  const int64_t tap_pitch = lanes.tap_pitch;
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap, total += tap_pitch)
      store(total, load(total) + sums[tap % kSide][tap / kSide]);
}

}  // namespace

template <class T>
void convolve_nine_taps(const Sweep& sweep, const Box& box, const Source& source, const Pitches& out,
                        const FilterLanes<T>* lanes, int64_t count) {
  constexpr decltype(&convolve_stretch<T, 1, true>) kKernels[2][2] = {
      {convolve_stretch<T, 1, false>, convolve_stretch<T, 1, true>},
      {convolve_stretch<T, 2, false>, convolve_stretch<T, 2, true>}};
  const auto kernel = kKernels[sweep.axes[2].step - 1][lanes->target.only_stores()];
  for_each_stretch<T>(sweep, box, source, out, [&](const Stretch& stretch) {
    for (int64_t i = 0; i < count; ++i) kernel(stretch, lanes[i]);
  });
}

template <class T>
void sum_nine_taps(const Sweep& sweep, const Box& box, const Source& source, const Pitches& y,
                   const GradientLanes<T>* lanes, int64_t count) {
  const auto kernel = sweep.axes[2].step == 1 ? sum_stretch<T, 1> : sum_stretch<T, 2>;
  for_each_stretch<T>(sweep, box, source, y, [&](const Stretch& stretch) {
    for (int64_t i = 0; i < count; ++i) kernel(stretch, lanes[i]);
  });
}

#define INSTANTIATE(T)                                                                                             \
  template void convolve_nine_taps(const Sweep&, const Box&, const Source&, const Pitches&, const FilterLanes<T>*, \
                                   int64_t);                                                                       \
  template void sum_nine_taps(const Sweep&, const Box&, const Source&, const Pitches&, const GradientLanes<T>*,    \
                              int64_t);
CP_FOR_FLOAT_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
