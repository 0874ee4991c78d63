// How bytes.cpp cuts a filter into words.
#pragma once

#include "convprim_cpu/tasks/sweep.h"
#include "convprim_cpu/weights/zero_points.h"

namespace convprim::CP_ISA {

constexpr int kMostLines = 1024;

// A line is some adjacent taps along w, and a word has one tap from each of several lines. Weights of zero fill up a
// row's last line, and the last words.
struct Lines {
  int64_t taps, in_row, count;
  int word_values;

  Lines(const Sweep& sweep, const cp_boxed_conf& conf, const cp_quant& quant)
      : taps(conf.line_taps),
        in_row(ceil_div(sweep.taps[2], taps)),
        count(sweep.taps[0] * sweep.taps[1] * in_row),
        // Less their zero point, weights may not fit a byte.
        word_values(conf.word_values == 4 && has_weights_zero_points(quant, sweep.groups) ? 2 : conf.word_values) {}

  // Of lines, which share their words.
  int64_t bundles() const { return ceil_div(count, word_values); }

  // Calls body(line, its first tap).
  template <class Body>
  void for_each(const Sweep& sweep, const Body& body) const {
    const int64_t size[] = {sweep.taps[0], sweep.taps[1], in_row * taps};
    Site first{};
    for (int64_t line = 0; line < count; ++line, first.advance(taps, size)) body(line, first);
  }
};

}  // namespace convprim::CP_ISA
