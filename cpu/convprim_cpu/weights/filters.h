// Moves weights between their array and buffers of [tap][input][output].
#pragma once

#include "convprim_cpu/tasks/sweep.h"

namespace convprim::CP_ISA {

constexpr int64_t kMostJoinedTaps = 15;

// A few taps fill a transposition's blocks badly, so those of many filters pass through a buffer together. Each
// column of `cells`, which are those of one tap, has a run of [row][tap] in `runs`.
template <bool kReadsCells, class Weight, class T, class Body>
void pair_runs(Weight* runs, int64_t run_pitch, const Matrix<T>& cells, int64_t tap_count, int64_t tap_pitch,
               const Body& body) {
  constexpr int64_t kSide = 2 * kTransposedSide;
  alignas(kLineBytes) T buffer[kMostJoinedTaps * kSide * kSide];
  for_each_block({0, cells.columns}, kSide, [&](Range columns) {
    for_each_block({0, cells.rows}, kMostJoinedTaps / tap_count * kSide, [&](Range rows) {
      const Matrix own{runs + columns.first * run_pitch + rows.first * tap_count, rows.count * tap_count, columns.count,
                       1, run_pitch};
      const Matrix joined{buffer, own.rows, own.columns, kSide, 1};
      Matrix of_tap = cells.take_rows(rows.first, rows.count).take_columns(columns.first, columns.count);
      if (!kReadsCells) body(own, joined);
      for (int64_t tap = 0; tap < tap_count; ++tap, of_tap.data += tap_pitch) {
        const Matrix in_buffer{joined.at(tap, 0), rows.count, columns.count, tap_count * kSide, 1};
        kReadsCells ? copy_matrix(of_tap, in_buffer) : copy_matrix(in_buffer, of_tap);
      }
      if (kReadsCells) body(own, joined);
    });
  });
}

// Pairs some of a group's `Sweep::filters` with a buffer of [tap][input][output]: calls body(matrix of filters, matrix
// of cells). The body copies from the cells if kReadsCells, and else to them.
template <bool kReadsCells = false, class T, class Body>
void for_each_matrix(const Sweep& sweep, const Tensor& filters, Range outputs, Range inputs, Range own_taps, T* cells,
                     int64_t tap_pitch, int64_t input_pitch, const Body& body) {
  const int64_t tap_count = sweep.tap_count, *taps = sweep.taps;
  const bool backward = sweep.backward;
  with_typed_data<T>(filters, [&](auto* data) {
    data += outputs.first * filters.stride[0] + inputs.first * filters.stride[kChannel];
    const auto pair = [&](Range columns, int64_t offset, int64_t rows, int64_t step, T* first, int64_t pitch) {
      body(Matrix{data + offset + columns.first * filters.stride[0], rows, columns.count, step, filters.stride[0]},
           Matrix{first + columns.first, rows, columns.count, pitch, 1});
    };
    // Where a filter's taps are adjacent, those are the runs to transpose. A reversed filter's run backwards.
    const bool is_reversed = filters.stride[kDepth] + filters.stride[kHeight] + filters.stride[kWidth] < 0;
    const int64_t direction = is_reversed ? -1 : 1, lowest = is_reversed ? own_taps.end() - 1 : own_taps.first;
    const Tensor one_run = channels_last(nullptr, filters.dtype, direction, taps);
    if (tap_count > 1 && same_strides(filters, one_run, {1, 1, taps[0], taps[1], taps[2]})) {
      // A filter's next input continues the run, or in backward-data its next output.
      const int along = backward ? kSample : kChannel, across = backward ? kChannel : kSample;
      const bool is_few = tap_count < (backward ? kTransposedSide : kMostJoinedTaps + 1) && own_taps.count == tap_count;
      if (is_few && filters.stride[along] == tap_count && lesser(inputs.count, outputs.count) >= kTransposedSide) {
        const Matrix first{cells + lowest * tap_pitch, inputs.count, outputs.count, input_pitch, 1};
        return pair_runs<kReadsCells>(data - lowest, filters.stride[across], backward ? first.transposed() : first,
                                      tap_count, direction * tap_pitch, body);
      }
      // Forward, each filter is a stream through memory, and the processor follows only so many.
      const int64_t at_once = backward ? outputs.count : 2 * kTransposedSide;
      for_each_block({0, outputs.count}, at_once, [&](Range columns) {
        for (int64_t i = 0; i < inputs.count; ++i) {
          pair(columns, i * filters.stride[kChannel] + direction * lowest, own_taps.count, 1,
               cells + i * input_pitch + lowest * tap_pitch, direction * tap_pitch);
        }
      });
      return;
    }
    // So are all of its values where its inputs are adjacent, which matters if those are few.
    const Tensor dense = channels_last(nullptr, filters.dtype, inputs.count, taps);
    if (tap_pitch == inputs.count * input_pitch &&
        same_strides(filters, dense, {1, inputs.count, taps[0], taps[1], taps[2]})) {
      return pair({0, outputs.count}, own_taps.first * inputs.count, own_taps.count * inputs.count, 1,
                  cells + own_taps.first * tap_pitch, input_pitch);
    }
    Site tap = Site::of_pixel(own_taps.first, taps);
    for (int64_t t = own_taps.first; t < own_taps.end(); ++t, tap.advance(1, taps)) {
      pair({0, outputs.count}, tap.offset_in(filters), inputs.count, filters.stride[kChannel], cells + t * tap_pitch,
           input_pitch);
    }
  });
}

// Copies some of one group's filters to [tap][input][output]. `outputs` and `inputs` count within the group.
template <class T>
void copy_filters(const Sweep& sweep, const Tensor& filters, Range outputs, Range inputs, Range taps, T* cells,
                  int64_t tap_pitch, int64_t input_pitch) {
  for_each_matrix(sweep, filters, outputs, inputs, taps, cells, tap_pitch, input_pitch,
                  [](auto from, auto to) { copy_matrix(from, to); });
}

}  // namespace convprim::CP_ISA
