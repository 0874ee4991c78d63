// Sorts a box's pixels into classes that meet the same taps, so that no sum is padded with zeros.
#pragma once

#include "convprim_cpu/micro/tiles.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

struct PixelClass {
  Loops loops;  // a step of the panel counts as 1
  int64_t first_step, first_row, rows;

  // Calls body(tap) for those that it meets. The innermost loop takes whole taps, of `tap_steps` each.
  template <class Body>
  void for_each_tap(int64_t tap_steps, const Body& body) const {
    const Loop* at = loops.at;
    for (int64_t outer = 0; outer < at[0].count * at[1].count; ++outer) {
      const int64_t plane =
          first_step + outer / at[1].count * at[0].panel_step + outer % at[1].count * at[1].panel_step;
      for (int64_t line = 0; line < at[2].count; ++line) {
        for (int64_t step = 0; step < at[3].count; step += tap_steps)
          body((plane + line * at[2].panel_step + step * at[3].panel_step) / tap_steps);
      }
    }
  }
};

constexpr int kClassBytes = 120;
static_assert(sizeof(PixelClass) == kClassBytes);

// Evenly spaced results along one axis that meet the same taps. Places count entries of the source and of the box.
struct Segment {
  int64_t count, first_in = 0, in_step = 1, first_out = 0, out_step = 1;
  int64_t taps, first_tap = 0, tap_step = 1, in_gap;
};

template <class Body>
CP_INLINE void for_each_segment(const WindowAxis& axis, Range results, const Source& source, int index,
                                const Body& body) {
  if (source.has_strips[index])
    return body(Segment{.count = results.count, .taps = axis.taps, .in_gap = results.count});
  const Range available = source.available[index];
  const int64_t period = axis.phases / common_divisor(axis.phases, axis.gap), gap = period * axis.gap / axis.phases;
  for (int64_t phase = 0; phase < lesser(axis.phases, results.count); ++phase) {
    const int64_t shift = (results.first + phase) * axis.step - axis.pad, last_try = lesser(period, axis.taps);
    int64_t tap = 0;
    while (tap < last_try && (shift + tap * axis.gap) % axis.phases) ++tap;
    const int64_t all = tap < last_try ? ceil_div(axis.taps - tap, period) : 0,
                  place = (shift + tap * axis.gap) / axis.phases;
    const int64_t count = ceil_div(results.count - phase, axis.phases);
    const auto taps_of = [&](int64_t i) {
      const Range own = reaching({0, all}, gap, place + i * axis.step - available.first, available.count);
      return own.count ? own : Range{0, 0};
    };
    for (int64_t i = 0, end; i < count; i = end) {
      const Range taps = taps_of(i);
      end = i + 1;
      if (taps.count == all)
        end = all ? lesser(count, (available.end() - 1 - place - (all - 1) * gap) / axis.step + 1) : count;
      while (end < count && taps_of(end).first == taps.first && taps_of(end).count == taps.count) ++end;
      Segment own;
      own.count = end - i, own.taps = taps.count, own.in_gap = gap;
      own.first_in = place + i * axis.step + taps.first * gap - source.first[index], own.in_step = axis.step;
      own.first_out = phase + i * axis.phases, own.out_step = axis.phases;
      own.first_tap = tap + taps.first * period, own.tap_step = period;
      body(own);
    }
  }
}

inline Row* list_rows(const Box& box, const Source& source, const Pitches& out, const Segment (&segments)[3],
                      Row* rows) {
  Row first{(box.samples.first - source.first_sample) * source.pitches.sample, 0}, step[3];
  for (int i = 0; i < 3; ++i) {
    first.in += segments[i].first_in * source.pitches.at[i], first.out += segments[i].first_out * out.at[i];
    step[i] = {segments[i].in_step * source.pitches.at[i], segments[i].out_step * out.at[i]};
  }
  const int64_t width = segments[2].count;
  for (int64_t n = 0; n < box.samples.count; ++n) {
    for (int64_t d = 0; d < segments[0].count; ++d) {
      for (int64_t h = 0; h < segments[1].count; ++h) {
        Row row{first.in + n * source.pitches.sample + d * step[0].in + h * step[1].in,
                first.out + n * out.sample + d * step[0].out + h * step[1].out};
        for (int64_t w = 0; w < width; ++w, row.in += step[2].in, row.out += step[2].out) *rows++ = row;
      }
    }
  }
  return rows;
}

// `channels` is the loop within a tap. Returns how many classes there are.
inline int64_t list_classes(const Sweep& sweep, const Box& box, const Source& source, const Pitches& out,
                            const Loop& channels, PixelClass* classes, Row* rows) {
  const Pitches steps = Pitches::dense(sweep.taps[0], sweep.taps[1], sweep.taps[2], channels.count);
  int64_t count = 0;
  Row* next = rows;
  for_each_segment(sweep.axes[0], box.at[0], source, 0, [&](const Segment& depth) {
    for_each_segment(sweep.axes[1], box.at[1], source, 1, [&](const Segment& down) {
      for_each_segment(sweep.axes[2], box.at[2], source, 2, [&](const Segment& across) {
        const Segment segments[] = {depth, down, across};
        PixelClass& own = classes[count++] = {.loops = {}, .first_step = 0, .first_row = next - rows, .rows = 0};
        for (int i = 0; i < 3; ++i) {
          own.loops.at[i] = {segments[i].taps, segments[i].in_gap * source.pitches.at[i],
                             segments[i].tap_step * steps.at[i]};
          own.first_step += segments[i].first_tap * steps.at[i];
        }
        own.loops.at[3] = channels;
        own.loops = own.loops.simplified();
        next = list_rows(box, source, out, segments, next);
        own.rows = next - rows - own.first_row;
      });
    });
  });
  return count;
}

}  // namespace convprim::CP_ISA
