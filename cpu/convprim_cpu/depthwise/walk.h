// Small square depthwise filters, whose taps stay in the registers as far as they fit. A vector of channels walks along
// a row, and so loads each pixel once for a whole line of taps.
#pragma once

#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

constexpr int kSide = 3;              // of the filter, but in `walk_wide`
constexpr int64_t kMostPixels = 32;   // of a row's part, whose cache lines must stay in L1 for the next vector
constexpr int kMostParts = 8;         // of short rows, that make one walk
constexpr int kMostWalks = 64;        // vectors that take turns on a row
constexpr int kRoomyTileVectors = 4;  // of an instruction set with 32 registers, which walks under 7 x 7 filters

// Some channels of a box. `pixels` is at offset 0 of the source, and the filter is [panel][tap]. `Stored` is the type
// of the source and the target, which for walks may be Bfloat16Bits.
template <class T, class Stored = T>
struct ImageChannels {
  const Stored* pixels;
  const T* filter;
  int64_t count;
  Target<T> target;
};

// The same for backward-weights, where x and y have a slab for each panel.
template <class T, class Stored = T>
struct WeightChannels {
  Slabs<Stored> x, y;
  int64_t count;
  T* sums;
};

// Part of a row of results. Its columns count from the first that it reads.
struct RowPart {
  int64_t row, first;  // in the box
  int64_t pixels, out, out_pitch, out_ahead;
  int64_t in, line_pitch, in_pitch, in_ahead;
  Range lines, columns;  // that the source has

  bool has_line(int i) const { return uint64_t(i - lines.first) < uint64_t(lines.count); }
};

struct RowParts {
  RowPart at[kMostParts];
  int64_t count;

  const RowPart* begin() const { return at; }
  const RowPart* end() const { return at + count; }
};

// How far ahead to fetch: the next walk's rows, unless the pixels are so far apart that two rows would fight over L1's
// sets. Near pixels of a small image arrive sooner unasked.
template <class T>
int64_t distance_ahead(const Pitches& pitches, int64_t rows) {
  constexpr int64_t kFarBytes = 1024, kTwoLines = 128 / sizeof(T);
  return pitches.at[2] * int64_t(sizeof(T)) < kFarBytes ? rows * pitches.at[1] : kTwoLines;
}

// The box as its walks count it. Under strides of two that is in quads, of which the first may begin outside it.
struct Walks {
  WindowAxis axes[3];
  Box box;
  Pitches out;
  Range kept[2] = {};
  int64_t first_out = 0;

  Walks(const Sweep& sweep, const Box& results, const Pitches& pitches)
      : axes{sweep.axes[0], sweep.axes[1], sweep.axes[2]}, box(results), out(pitches) {
    for (int i = 1; i < 3 && sweep.axes[2].phases == 2; ++i) {
      const int64_t first = results.at[i].first - axes[i].pad;
      kept[i - 1] = {first & 1, results.at[i].count};
      box.at[i] = {floor_div(first, 2), ceil_div(kept[i - 1].end(), 2)};
      first_out -= kept[i - 1].first * out.at[i], out.at[i] *= 2;
      axes[i].pad = i == 1;  // of a walk's three lines, a quad reads the last two
    }
  }
};

template <class T, class Body>
CP_INLINE void for_each_walk(const cp_boxed_conf& conf, const Walks& walks, const Source& source, const Body& body) {
  const Box& box = walks.box;
  const WindowAxis &down = walks.axes[1], &across = walks.axes[2];
  const Pitches &in = source.pitches, &out = walks.out;
  const int64_t parts = box.at[2].blocks(kMostPixels);
  const int64_t at_once = lesser<int64_t>(conf.walk_rows, kMostParts), rows_ahead = conf.looks_ahead ? at_once : 0;
  RowParts walk;
  walk.count = 0;
  for (int64_t n = 0; n < box.samples.count; ++n) {
    for (int64_t h = 0; h < box.at[1].count; ++h) {
      for (int64_t part = 0; part < parts; ++part) {
        const Range own = Range{0, box.at[2].count}.part(part, parts);
        const int64_t left = (box.at[2].first + own.first) * across.step - across.pad;
        RowPart& row_part = walk.at[walk.count++];
        row_part.row = h, row_part.first = own.first;
        row_part.pixels = own.count,
        row_part.out = walks.first_out + n * out.sample + h * out.at[1] + own.first * out.at[2];
        row_part.out_pitch = out.at[2], row_part.out_ahead = distance_ahead<T>(out, rows_ahead);
        row_part.in_pitch = in.at[2], row_part.in_ahead = distance_ahead<T>(in, rows_ahead);
        row_part.columns = {source.available[2].first - left, source.available[2].count};
        const int64_t top = (box.at[1].first + h) * down.step - down.pad;
        row_part.lines = {source.available[1].first - top, source.available[1].count}, row_part.line_pitch = in.at[1];
        row_part.in = (box.samples.first + n - source.first_sample) * in.sample + (top - source.first[1]) * in.at[1] +
                      (left - source.first[2]) * in.at[2];
        if (walk.count == at_once) body(walk), walk.count = 0;
      }
    }
  }
  if (walk.count) body(walk);
}

template <class T>
CP_INLINE const T* values_at(uintptr_t at) {
  return reinterpret_cast<const T*>(at);
}

template <class T, bool kIsWhole, class Stored>
CP_INLINE Vector<T> load_lanes(const Stored* from, int spare) {
  return kIsWhole || !spare ? load_wide<T>(from) : load_part(from, spare);
}

// Goes through the columns under a part of a row. What the source lacks reads as zeros.
template <class T, class Stored, int kStep, bool kIsWhole>
class Columns {
 public:
  Vector<T> values[kSide];

  CP_INLINE Columns(const RowPart& row_part, const Stored* pixels, int spare)
      : spare_(spare),
        column_(-row_part.columns.first),
        count_(row_part.columns.count),
        ahead_(row_part.in_ahead * sizeof(Stored)) {
    static constexpr Stored kZeros[kLanes<T>] = {};
    CP_UNROLL for (int i = 0; i < kSide; ++i) {
      const bool has_line = row_part.has_line(i);
      at_[i] =
          uintptr_t(has_line ? pixels : kZeros) + has_line * (row_part.in + i * row_part.line_pitch) * sizeof(Stored);
      pitch_[i] = has_line * row_part.in_pitch * sizeof(Stored);
    }
  }

  CP_INLINE void move_on() {
    CP_UNROLL for (int i = 1; i <= kStep; ++i) __builtin_prefetch(values_at<T>(at_[kSide - 1] + i * ahead_));
    if (__builtin_expect(column_++ < count_, 1)) {
      CP_UNROLL for (int i = 0; i < kSide; ++i) values[i] = load_lanes<T, kIsWhole>(values_at<Stored>(at_[i]), spare_);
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
  const int spare_;
  // Unsigned, so that a column before the first wraps past the last.
  uint64_t column_, count_;
  uintptr_t ahead_, at_[kSide], pitch_[kSide];
};

// Runs the kernel on every part of the box's rows, for each vector of the channels. lanes_at(its channels) describes
// one.
template <class T, class Stored, class Kernel, class LanesAt>
void walk_box(const cp_boxed_conf& conf, const Walks& walks, const Source& source, int64_t channels,
              const Kernel& kernel, const LanesAt& lanes_at) {
  for_each_block({0, channels}, kMostWalks * kLanes<T>, [&](Range own) {
    Unset<decltype(lanes_at(own)), kMostWalks> lanes;
    int64_t count = 0;
    for_each_block(own, kLanes<T>, [&](Range vector) { lanes.at[count++] = lanes_at(vector); });
    for_each_walk<Stored>(conf, walks, source, [&](const RowParts& parts) {
      for (int64_t i = 0; i < count; ++i) kernel(parts, lanes.at[i]);
    });
  });
}

template <class T, class Stored>
void walk_image(const Sweep& sweep, const cp_boxed_conf& conf, const Source& source, const Box& box, const Pitches& out,
                const ImageChannels<T, Stored>& channels);
template <class T, class Stored>
void walk_weights(const Sweep& sweep, const cp_boxed_conf& conf, const Source& source, const Box& box,
                  const Pitches& y_pitches, const WeightChannels<T, Stored>& channels);

#define CP_FOR_WALKS(name)                                      \
  template decltype(name<float, float>) name<float, float>;     \
  template decltype(name<double, double>) name<double, double>; \
  template decltype(name<float, Bfloat16Bits>) name<float, Bfloat16Bits>;

}  // namespace convprim::CP_ISA
