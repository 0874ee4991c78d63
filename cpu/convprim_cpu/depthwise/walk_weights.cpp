// The walks of backward-weights, under 3 x 3 filters.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/depthwise/walk.h"

namespace convprim::CP_ISA {
namespace {

template <class T, class Stored>
struct GradientLanes {
  const Stored *pixels, *y;
  T* sums;
  int64_t tap_pitch;
  int spare;  // lanes
};

template <class T, class Stored, int kStep, bool kIsWhole>
__attribute__((noinline)) void sum_lanes(const RowParts& parts, const GradientLanes<T, Stored>& lanes) {
  Vector<T> sums[kSide][kSide];  // by column
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap) sums[tap % kSide][tap / kSide] = Vector<T>{};
  for (const RowPart& row_part : parts) {
    const int64_t pitch = row_part.out_pitch, ahead = row_part.out_ahead;
    const Stored* next_y = lanes.y + row_part.out;
    const int spare = lanes.spare;
    Vector<T> y = load_lanes<T, kIsWhole>(next_y, spare);
    Columns<T, Stored, kStep, kIsWhole> columns(row_part, lanes.pixels, spare);
    columns.move_on(), columns.add_to(sums[0], y);
    columns.move_on(), columns.add_to(sums[1], y);
    for (int64_t left = row_part.pixels - 1; left > 0; --left) {
      const Vector<T> last_y = y;
      y = load_lanes<T, kIsWhole>(next_y += pitch, spare);
      __builtin_prefetch(next_y + ahead);
      if (kStep == 1) columns.add_to(sums[0], y);
      columns.move_on(), columns.add_to(sums[2], last_y);
      if (kStep == 2) columns.add_to(sums[0], y), columns.move_on();
      columns.add_to(sums[1], y);
    }
    columns.move_on(), columns.add_to(sums[2], y);
  }
  T* total = lanes.sums;
  const int64_t tap_pitch = lanes.tap_pitch;
  CP_UNROLL for (int tap = 0; tap < kSide * kSide; ++tap, total += tap_pitch)
      store(total, load(total) + sums[tap % kSide][tap / kSide]);
}

template <class T, class Stored, int kStep>
void sum_parts(const RowParts& parts, const GradientLanes<T, Stored>& lanes) {
  lanes.spare ? sum_lanes<T, Stored, kStep, false>(parts, lanes) : sum_lanes<T, Stored, kStep, true>(parts, lanes);
}

}  // namespace

template <class T, class Stored>
void walk_weights(const Sweep& sweep, const cp_boxed_conf& conf, const Source& source, const Box& box,
                  const Pitches& y_pitches, const WeightChannels<T, Stored>& channels) {
  const int64_t width = channels.y.width;
  const auto kernel = sweep.axes[2].step == 1 ? sum_parts<T, Stored, 1> : sum_parts<T, Stored, 2>;
  walk_box<T, Stored>(conf, {sweep, box, y_pitches}, source, channels.count, kernel, [&](Range own) {
    const int64_t in_panel = own.first % width;
    return GradientLanes<T, Stored>{.pixels = channels.x.data + channels.x.offset(own.first),
                                    .y = channels.y.data + channels.y.offset(own.first),
                                    .sums = channels.sums + (own.first - in_panel) * sweep.tap_count + in_panel,
                                    .tap_pitch = width,
                                    .spare = spare_lanes<T>(own.count)};
  });
}

CP_FOR_WALKS(walk_weights)

}  // namespace convprim::CP_ISA
