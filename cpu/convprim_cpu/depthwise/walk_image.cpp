// The walks of forward and backward-data.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/depthwise/walk.h"

namespace convprim::CP_ISA {
namespace {

// One vector of channels. `pixels` is at offset 0 of the source or the box, and the filter is [tap][`tap_pitch`].
template <class T, class Stored>
struct FilterLanes {
  const Stored* pixels;
  const T* filter;
  int64_t tap_pitch;
  int spare;  // lanes
  Target<T> target;
  // For quads: the box's share of their rows and columns, and the target's pitch.
  Range kept[2];
  int64_t row_pitch;
};

// It fetches what lies `ahead`.
template <class Stored, Finish kFinish, class T>
CP_INLINE void put(const Target<T>& target, int64_t out, int64_t ahead, Vector<T> sum) {
  __builtin_prefetch(target.template stored<Stored>() + out + ahead);
  if (kFinish == Finish::kAddend) __builtin_prefetch(reinterpret_cast<const Stored*>(target.addend) + out + ahead);
  target.template put<Stored, kFinish>(out, 0, sum);
}

template <class T, class Stored, int kStep, Finish kFinish>
__attribute__((noinline)) void walk_parts(const RowParts& parts, const FilterLanes<T, Stored>& lanes) {
  Vector<T> filter[kSide][kSide];  // by column
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap) filter[tap % kSide][tap / kSide] =
      load(lanes.filter + tap * lanes.tap_pitch);
  const Target<T> target = lanes.target;
  for (const RowPart& row_part : parts) {
    const int64_t pitch = row_part.out_pitch, ahead = row_part.out_ahead;
    Columns<T, Stored, kStep, kFinish != Finish::kAny> columns(row_part, lanes.pixels, lanes.spare);
    columns.move_on();
    Vector<T> sum = columns.plus_products(Vector<T>{}, filter[0]), next_sum{};
    if (kStep == 1) {
      columns.move_on();
      sum = columns.plus_products(sum, filter[1]), next_sum = columns.plus_products(Vector<T>{}, filter[0]);
    }
    for (int64_t left = row_part.pixels, out = row_part.out; left > 0; --left, out += pitch) {
      if (kStep == 2) columns.move_on(), sum = columns.plus_products(sum, filter[1]);
      columns.move_on();
      sum = columns.plus_products(sum, filter[2]);
      put<Stored, kFinish>(target, out, ahead, sum);
      if (kStep == 1) sum = columns.plus_products(next_sum, filter[1]);
      (kStep == 1 ? next_sum : sum) = columns.plus_products(Vector<T>{}, filter[0]);
    }
  }
}

// Larger filters leave no registers for a whole column, so each pixel goes at once into all the sums that it meets.
template <class T, class Stored, int kTaps, Finish kFinish>
__attribute__((noinline)) void walk_wide(const RowParts& parts, const FilterLanes<T, Stored>& lanes) {
  Vector<T> filter[kTaps * kTaps];
  CP_UNROLL for (int tap = 0; tap < kTaps * kTaps; ++tap) filter[tap] = load(lanes.filter + tap * lanes.tap_pitch);
  const Target<T> target = lanes.target;
  const int spare = lanes.spare;
  for (const RowPart& part : parts) {
    Vector<T> sums[kTaps] = {};  // the youngest first
    unsigned line_mask = 0;
    CP_UNROLL for (int i = 0; i < kTaps; ++i) line_mask |= part.has_line(i) << i;
    const uintptr_t line_pitch = part.line_pitch * sizeof(Stored), pitch = part.in_pitch * sizeof(Stored);
    const uintptr_t ahead = (kTaps - 1) * line_pitch + part.in_ahead * sizeof(Stored);
    uintptr_t top = uintptr_t(lanes.pixels) + part.in * sizeof(Stored);
    uint64_t column = -part.columns.first;  // wraps, as in `Columns`
    for (int64_t result = 1 - kTaps, out = part.out; result < part.pixels; ++result, top += pitch) {
      if (column++ < uint64_t(part.columns.count)) {
        __builtin_prefetch(values_at<T>(top + ahead));
        uintptr_t at = top;
        CP_UNROLL for (int i = 0; i < kTaps; ++i, at += line_pitch) {
          if (hide(at); __builtin_expect(!(line_mask >> i & 1), 0)) continue;
          const Vector<T> values = load_lanes<T, kFinish != Finish::kAny>(values_at<Stored>(at), spare);
          CP_UNROLL for (int j = 0; j < kTaps; ++j) add_product(sums[j], values, filter[i * kTaps + j]);
        }
      }
      if (result >= 0) {
        put<Stored, kFinish>(target, out, part.out_ahead, sums[kTaps - 1]);
        out += part.out_pitch;
      }
      CP_UNROLL for (int j = kTaps - 1; j >= 0; --j) sums[j] = j ? sums[j - 1] : Vector<T>{};
    }
  }
}

// Backward-data with strides of two. Each result of the walk is a quad of 2 x 2 pixels, from 2 x 2 of the source.
template <class T, class Stored, Finish kFinish>
__attribute__((noinline)) void walk_quads(const RowParts& parts, const FilterLanes<T, Stored>& lanes) {
  Vector<T> filter[kSide * kSide];
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap) filter[tap] = load(lanes.filter + tap * lanes.tap_pitch);
  const Target<T> target = lanes.target;
  const Range rows = lanes.kept[0], kept = lanes.kept[1];
  for (const RowPart& part : parts) {
    const int64_t pitch = part.out_pitch / 2, ahead = part.out_ahead, row_pitch = lanes.row_pitch;
    const bool has_row[] = {2 * part.row >= rows.first, 2 * part.row + 1 < rows.end()};
    Columns<T, Stored, 1, kFinish != Finish::kAny> columns(part, lanes.pixels, lanes.spare);
    columns.move_on();
    for (int64_t column = 2 * part.first, end = column + 2 * part.pixels, out = part.out; column < end;
         column += 2, out += 2 * pitch) {
      const bool has_column[] = {column >= kept.first, column + 1 < kept.end()};
      const Vector<T> upper_left = columns.values[1], lower_left = columns.values[2];
      columns.move_on();
      const Vector<T> upper = columns.values[1], lower = columns.values[2];
      Vector<T> sums[2][2] = {};
      add_product(sums[0][0], upper_left, filter[0]), add_product(sums[0][0], upper, filter[2]);
      add_product(sums[0][0], lower_left, filter[6]), add_product(sums[0][0], lower, filter[8]);
      add_product(sums[0][1], upper, filter[1]), add_product(sums[0][1], lower, filter[7]);
      add_product(sums[1][0], lower_left, filter[3]), add_product(sums[1][0], lower, filter[5]);
      add_product(sums[1][1], lower, filter[4]);
      CP_UNROLL for (int i = 0; i < 2; ++i) {
        CP_UNROLL for (int j = 0; j < 2; ++j) {
          if (has_row[i] && has_column[j])
            put<Stored, kFinish>(target, out + i * row_pitch + j * pitch, ahead, sums[i][j]);
        }
      }
    }
  }
}

template <class T, class Stored, Finish kFinish>
auto walk_for(const Sweep& sweep) {
  if constexpr (kTileVectors >= kRoomyTileVectors) {
    if (sweep.taps[2] == 7) return walk_wide<T, Stored, 7, kFinish>;
  }
  if (sweep.taps[2] == 5) return walk_wide<T, Stored, 5, kFinish>;
  if (sweep.axes[2].phases == 2) return walk_quads<T, Stored, kFinish>;
  return sweep.axes[2].step == 1 ? &walk_parts<T, Stored, 1, kFinish> : &walk_parts<T, Stored, 2, kFinish>;
}

}  // namespace

template <class T, class Stored>
void walk_image(const Sweep& sweep, const cp_boxed_conf& conf, const Source& source, const Box& box, const Pitches& out,
                const ImageChannels<T, Stored>& channels) {
  const Target<T>& all = channels.target;
  const auto whole = all.addend                      ? walk_for<T, Stored, Finish::kAddend>(sweep)
                     : all.bias || all.bounds.clamps ? walk_for<T, Stored, Finish::kBiasAndClamp>(sweep)
                                                     : walk_for<T, Stored, Finish::kOnlyStores>(sweep);
  const auto last = walk_for<T, Stored, Finish::kAny>(sweep);
  const auto kernel = [=](const RowParts& parts, const FilterLanes<T, Stored>& lanes) {
    (lanes.spare ? last : whole)(parts, lanes);
  };
  const Walks walks(sweep, box, out);
  walk_box<T, Stored>(conf, walks, source, channels.count, kernel, [&](Range own) {
    const Range panel = Range{0, channels.count}.block(own.first / kPanelWidth<T>, kPanelWidth<T>);
    Target<T> target = all;
    target.move_by(own.first);
    if (target.bias) target.bias += own.first;
    if (own.count == kLanes<T>) target.spare = 0;
    return FilterLanes<T, Stored>{.pixels = channels.pixels + own.first,
                                  .filter = channels.filter + panel.first * sweep.tap_count + own.first - panel.first,
                                  .tap_pitch = ceil_div(panel.count, kLanes<T>) * kLanes<T>,
                                  .spare = spare_lanes<T>(own.count),
                                  .target = target,
                                  .kept = {walks.kept[0], walks.kept[1]},
                                  .row_pitch = out.at[1]};
  });
}

CP_FOR_WALKS(walk_image)

}  // namespace convprim::CP_ISA
