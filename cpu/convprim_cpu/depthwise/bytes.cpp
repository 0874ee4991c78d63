// 8-bit depthwise layers. A task copies its patch as bytes. A few rows at a time, it weaves those under several lines
// of the filter into words, so that one product of the microkernel takes them all.
#include "convprim_cpu/depthwise/bytes.h"

#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/micro/tiles.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {
namespace {

constexpr int64_t kPanel = kPanelWidth<Integer>;

// A panel is [bundle][tap of a line], and ends with the sum of each channel's weights.
Panels<Integer> panels_of(const Sweep& sweep, const cp_boxed_conf& conf, const Lines& lines) {
  return {sweep, conf, lines.bundles() * lines.taps + 1};
}

void pack_lines(const cp_boxed_conf& conf, const cp_problem& problem, const Tensor& weights, Integer* packed) {
  const Sweep sweep(problem);
  const Lines lines(sweep, conf, problem.quant);
  const int bits = 32 / lines.word_values;
  panels_of(sweep, conf, lines).for_each_slice(conf.threads, 1, 1, [&](const auto& panel, Range) {
    const int64_t width = panel.vectors * kLanes<Integer>, count = panel.channels.count;
    Integer *const words = packed + panel.offset, *const sums = words + panel.size - width;
    __builtin_memset(words, 0, panel.size * sizeof(Integer));
    Integer zero_points[kPanel], values[kPanel];
    for (int64_t i = 0; i < count; ++i) zero_points[i] = weights_zero_point(problem.quant, panel.channels.first + i);
    const Tensor filter = sweep.filters(weights, panel.channels.first);
    lines.for_each(sweep, [&](int64_t line, Site tap) {
      Integer* word = words + line / lines.word_values * lines.taps * width;
      const int shift = int(line % lines.word_values) * bits;
      const int64_t end = lesser(tap.at[kWidth] + lines.taps, sweep.taps[2]);
      for (; tap.at[kWidth] < end; ++tap.at[kWidth], word += width) {
        with_typed_data<Integer>(filter, [&](const auto* data) {
          copy_run(data + tap.offset_in(filter), weights.stride[0], values, 1, count);
        });
        for (int64_t i = 0; i < count; ++i) {
          const Integer weight = values[i] - zero_points[i];
          word[i] |= (weight & ~0u >> (32 - bits)) << shift, sums[i] += weight;
        }
      }
    });
  });
}

// Writes a panel's words at each of `count` places.
template <int kValues>
void weave_row(const uint8_t* pixels, int64_t pitch, int64_t count, const int64_t* line_offsets, Integer* words) {
  int64_t lines[kValues];
  CP_UNROLL for (int i = 0; i < kValues; ++i) lines[i] = line_offsets[i];
  for (int64_t i = 0; i < count; ++i) weave_bytes(pixels + i * pitch, lines, words + i * kPanel);
}

class Task {
 public:
  Task(const cp_boxed_conf& conf, const Call& call, const Sweep& sweep, const Lines& lines, const Box& box,
       Range channels, const Pitches& out, int worker)
      : conf_(conf),
        sweep_(sweep),
        lines_(lines),
        box_(box),
        out_(out),
        bytes_(call.region<uint8_t>(conf.patch, worker)),
        words_(call.region<Integer>(conf.transformed, worker)),
        rows_(call.region<Row>(conf.rows, worker)) {
    copy_patch(sweep.image(call), channels);
    for (int64_t line = 0; line < lines.bundles() * lines.word_values; ++line) line_offsets_[line] = 0;
    lines.for_each(sweep, [&](int64_t line, const Site& tap) {
      for (int i = 0; i < 3; ++i) line_offsets_[line] += tap.at[kDepth + i] * axes_[i].gap * in_.at[i];
    });
    for (int64_t h = 0; h < height_; ++h) {
      for (int64_t w = 0; w < width_; ++w)
        rows_[h * width_ + w] = {h * row_words_ + w * axes_[2].step * word_pitch_, h * out.at[1] + w * out.at[2]};
    }
  }

  // `channel` is the panel's first within the patch.
  void multiply(int64_t channel, const Integer* panel, int vectors, Target<Integer> target) const {
    const int64_t width = vectors * kLanes<Integer>;
    const Loop bundles{lines_.bundles(), height_ * row_words_, lines_.taps * width};
    const Loops loops{{{}, {}, bundles, {lines_.taps, axes_[2].gap * word_pitch_, width}}};
    Integer bias[kPanel];  // makes up for the zero point, which the padding holds too
    for (int64_t i = 0; i < width; ++i) bias[i] = -zero_point_ * panel[loops.steps() * width + i];
    target.bias = zero_point_ ? bias : nullptr;
    const Tiles<Integer> tiles(conf_, CP_LANEWISE, vectors, lines_.word_values);
    Ahead ahead = fetching(panel, 0, 1);
    for_each_piece([&](int64_t in, int64_t out, int64_t rows, int64_t columns) {
      const int64_t count = rows * columns, shallow = tiles.shallow_rows(loops, count);
      checkpoint_before(count * loops.steps() * kPanel);
      Target<Integer> own = target;
      own.move_by(out);
      weave(bytes_ + channel + in, rows, columns_under(columns), bundles.count);
      tiles.run_shallow(words_, rows_, shallow, panel, loops, own, {});
      tiles.run_all(words_, rows_ + shallow, count - shallow, panel, loops, own, ahead);
    });
  }

 private:
  // The last line and the last panel read on into what follows, or into what is spare behind the buffer.
  void copy_patch(const Tensor& image, Range channels) {
    const Patch patch(sweep_, box_, CP_PADDED, conf_.has_strips);
    gather_integers(image, patch, channels, Slabs<uint8_t>{bytes_, conf_.patch_pitch, 0});
    in_ = patch.pitches(conf_.patch_pitch), zero_point_ = image.zero_point - lowest_byte(image.dtype);
  }

  int64_t columns_under(int64_t results) const {
    return (results - 1) * axes_[2].step + (lines_.taps - 1) * axes_[2].gap + 1;
  }

  // Calls body(offset in the patch, offset in the target, rows, columns). A piece is whole rows, or part of one.
  template <class Body>
  CP_INLINE void for_each_piece(const Body& body) const {
    for (int64_t n = 0; n < box_.samples.count; ++n) {
      for (int64_t d = 0; d < box_.at[0].count; ++d) {
        for_each_block({0, box_.at[1].count}, height_, [&](Range rows) {
          for_each_block({0, box_.at[2].count}, width_, [&](Range columns) {
            const int64_t first[] = {d, rows.first, columns.first};
            int64_t in = n * in_.sample, out = n * out_.sample;
            for (int i = 0; i < 3; ++i) in += first[i] * axes_[i].step * in_.at[i], out += first[i] * out_.at[i];
            body(in, out, rows.count, columns.count);
          });
        });
      }
    }
  }

  // Pixels that are narrower than a panel run on from one another.
  void weave(const uint8_t* pixels, int64_t rows, int64_t columns, int64_t bundles) const {
    const int values = lines_.word_values;
    const auto weave_one = values == 4 ? weave_row<4> : weave_row<2>;
    for (int64_t h = 0; h < rows; ++h, pixels += axes_[1].step * in_.at[1]) {
      for (int64_t bundle = 0; bundle < bundles; ++bundle) {
        weave_one(pixels, greater(in_.at[2], kPanel), ceil_div(columns * word_pitch_, kPanel),
                  line_offsets_ + bundle * values, words_ + (bundle * height_ + h) * row_words_);
      }
    }
  }

  const cp_boxed_conf& conf_;
  const Sweep& sweep_;
  const Lines& lines_;
  const Box box_;
  const Pitches out_;
  uint8_t* const bytes_;
  Integer* const words_;  // [bundle][row][column][channel]
  Row* const rows_;
  const WindowAxis* const axes_ = sweep_.axes;
  const int64_t height_ = lesser(conf_.piece[0], box_.at[1].count), width_ = lesser(conf_.piece[1], box_.at[2].count);
  const int64_t word_pitch_ = lesser(conf_.patch_pitch, kPanel);
  const int64_t row_words_ = round_up(columns_under(width_) * word_pitch_, kPanel);
  Pitches in_;
  Integer zero_point_;  // of the patch's unsigned bytes
  int64_t line_offsets_[kMostLines];
};

void bytes_image(const cp_boxed_conf& conf, const Call& call) {
  const Sweep sweep(call.problem);
  const Lines lines(sweep, conf, call.problem.quant);
  const Panels<Integer> panels = panels_of(sweep, conf, lines);
  const Integer* weights = packed_weights<Integer>(conf, call, pack_lines);
  const Results<Integer> results(call, sweep, conf);
  panels.for_each_task(sweep, conf, [&](const Box& box, Range, Range own, int worker) {
    const Range channels = panels.channels(0, own);
    Integer* const staged = call.region<Integer>(conf.staged, worker);
    const Task task(conf, call, sweep, lines, box, channels, results.pitches(box), worker);
    for (int64_t index = own.first; index < own.end(); ++index) {
      const auto panel = panels.at(0, index);
      const int64_t channel = panel.channels.first - channels.first;
      task.multiply(channel, weights + panel.offset, panel.vectors,
                    results.target(box, panel.channels, staged, channels.first));
    }
    results.flush(box, channels, staged);
  });
}

}  // namespace

CP_KERNEL(Integer, bytes_image, cp_boxed_conf, bytes_image, pack_lines)

}  // namespace convprim::CP_ISA
