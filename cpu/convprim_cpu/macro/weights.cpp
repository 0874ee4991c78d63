// Backward-weights of cpu:direct and cpu:depthwise. A row of the microkernel is a channel of x at one tap, its panel is
// y, and its steps are the pixels of a box.
#include "convprim_cpu/macro/lookahead.h"
#include "convprim_cpu/macro/replicate.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/weights/sums.h"

namespace convprim::CP_ISA {
namespace {

constexpr cp_form for_weights(cp_form form) {
  return form == CP_SHUFFLED ? CP_SHUFFLED_WEIGHTS : form == CP_REPEATED ? CP_REPEATED_WEIGHTS : form;
}

// How many inputs one row of the microkernel takes.
template <class T>
int shuffle_factor_of(cp_form form, const WeightBlock<T>& block) {
  return int(form == CP_SHUFFLED ? block.inputs.count : form == CP_REPEATED ? kPanelWidth<T> / block.width : 1);
}

template <class T>
class BoxProducts {
 public:
  BoxProducts(const WeightTask& task, const WeightBlock<T>& block, const Box& box)
      : conf_(task.conf),
        call_(task.call),
        sweep_(task.sweep),
        block_(block),
        box_(box),
        rows_(task.buffer<Row>(conf_.rows)) {
    const auto through_groups = [&](Range own, int64_t size) {
      return Range{block.groups.first * size + own.first, (block.groups.count - 1) * size + own.count};
    };
    outputs_ = through_groups(block.outputs, sweep_.outputs);
    inputs_ = is_thin(conf_.form) ? sweep_.inputs_for(outputs_) : through_groups(block.inputs, sweep_.inputs);
    if (conf_.copy == CP_IN_PLACE && sweep_.has_adjacent_inputs(call_.x())) {
      point_at_x(call_.x());
    } else {
      copy_x(call_.x(), task.buffer<T>(conf_.patch), task.buffer<T>(conf_.replicas));
    }
    const Tensor y = call_.y();
    const Patch pixels(box, sweep_.out_size);
    if (conf_.y_in_place && has_adjacent_channels<T>(y) &&
        has_whole_vectors<T>(y, sweep_.out_size, sweep_, sweep_.outputs, pixels, outputs_)) {
      y_ = as_one_slab(y, box.corner(outputs_.first)), y_pitches_ = Pitches::of(y);
    } else {
      y_ = Slabs<T>::of(task.buffer<T>(conf_.y_patch), box.pixels(), block.width),
      y_pitches_ = Pitches::dense(box, y_.width);
      gather_words(y, pixels, outputs_, y_);
    }
  }

  void expect(const Box& next) {
    next_.add(call_.x(), Patch(sweep_, next, CP_CLIPPED, {}), inputs_);
    next_.add(call_.y(), Patch(next, sweep_.out_size), outputs_);
  }

  void add(bool is_first) {
    const int64_t tile_inputs = lesser(kMostSums, kTileRows * shuffle_factor_);
    next_.pace_over(block_.groups.count * block_.panels() * ceil_div(block_.taps * block_.inputs.count, tile_inputs) *
                    box_.pixels());
    for (int64_t group = 0; group < block_.groups.count; ++group) {
      list_rows(group);
      for (int64_t panel = 0; panel < block_.panels(); ++panel) {
        checkpoint_before(block_.taps * block_.inputs.count * box_.pixels());
        const Range outputs = Range{group * sweep_.outputs, block_.outputs.count}.block(panel, block_.width);
        const Tiles<T> tiles(conf_, for_weights(conf_.form), shuffle_factor_ * int(ceil_div(outputs.count, kLanes<T>)),
                             shuffle_factor_ * conf_.word_values, x_.pitch);
        const Column column{tiles, x_.data + is_thin(conf_.form) * panel * x_.pitch, y_.data + y_.offset(outputs.first),
                            target_of(group, panel, is_first)};
        conf_.skips_padding ? add_by_tap(column, box_.at) : add_inside_and_around(column);
      }
    }
  }

 private:
  struct Column {
    const Tiles<T>& tiles;
    const T *x, *y;
    Target<T> target;
  };

  Target<T> target_of(int64_t group, int64_t panel, bool is_first) const {
    if (!block_.is_in_place) return Target<T>::summing(block_.panel(group, panel), !is_first);
    const Range outputs = block_.outputs.block(panel, block_.width);
    const Site first{{(block_.groups.first + group) * sweep_.outputs + outputs.first, block_.inputs.first}};
    T* const data = reinterpret_cast<T*>(weights_.data) + first.offset_in(weights_);
    return {.data = data, .addend = call_.problem.accumulate ? data : nullptr, .spare = spare_lanes<T>(outputs.count)};
  }

  static Slabs<T> as_one_slab(const Tensor& image, const Site& first) {
    return {reinterpret_cast<T*>(image.data) + first.offset_in(image), INT32_MAX, 0};
  }

  // Where the box's first window starts. That may be in padding which is not in memory, and which the taps then skip.
  int64_t corner_at(int axis) const { return box_.at[axis].first * sweep_.axes[axis].step - sweep_.axes[axis].pad; }

  void point_at_x(const Tensor& x) {
    Site corner{{box_.samples.first, inputs_.first}};
    for (int i = 0; i < 3; ++i) corner.at[kDepth + i] = corner_at(i);
    x_ = as_one_slab(x, corner);
    x_pitches_ = WindowPitches::of(sweep_, box_, Pitches::of(x), {});
  }

  void copy_x(const Tensor& x, T* buffer, T* lanes) {
    const Patch patch(sweep_, box_, conf_.copy, conf_.has_strips);
    x_ = Slabs<T>::of(buffer, patch.pixels(), conf_.patch_pitch);
    gather_words(x, patch, inputs_, x_);
    if (lanes) {
      const Slabs<T> plain = x_;
      x_ = Slabs<T>::of(lanes, patch.pixels(), block_.width);
      input_pitch_ = block_.panels() * x_.pitch;
      replicate(sweep_, outputs_, patch.pixels(), plain, x_, input_pitch_);
    }
    const Pitches entries = patch.pitches(x_.width);
    for (int i = 0; i < 3; ++i) x_.data += (corner_at(i) - patch.axes[i].first) * entries.at[i];
    x_pitches_ = WindowPitches::of(sweep_, box_, entries, conf_.has_strips);
  }

  void gather_words(const Tensor& image, const Patch& patch, Range channels, const Slabs<T>& slabs) const {
    if (conf_.word_values == 1) return gather(image, patch, channels, slabs);
    if (image.dtype != CP_BFLOAT16) return gather_pairs(image, patch, channels, slabs, slabs);
    // They wait in the second half of each slab.
    const Slabs<Bfloat16Bits> bits{reinterpret_cast<Bfloat16Bits*>(slabs.data) + slabs.pitch, slabs.width,
                                   2 * slabs.pitch};
    gather_pairs(image, patch, channels, bits, slabs);
  }

  // A word of bfloat16 holds two samples of one pixel, so it meets no edge of the image. A last one is paired with
  // zero.
  template <class Value>
  static void gather_pairs(const Tensor& image, const Patch& patch, Range channels, const Slabs<Value>& values,
                           const Slabs<T>& words) {
    gather(image, patch, channels, values);
    const int64_t samples = patch.samples.count, pitch = patch.pitches(words.width).sample;
    for (int64_t slab = 0; slab * words.width < channels.count; ++slab) {
      const Value* from = values.data + slab * values.pitch;
      T* to = words.data + slab * words.pitch;
      for (int64_t n = 1; n < samples; n += 2, from += 2 * pitch, to += pitch)
        pair_up(from, from + pitch, 1, to, pitch);
      static constexpr Value kZeros[256] = {};
      for_each_block({0, samples % 2 * pitch}, 256,
                     [&](Range own) { pair_up(from + own.first, kZeros, 1, to + own.first, own.count); });
    }
  }

  Loops loops_over(const Range (&pixels)[3]) const {
    Loops loops{{{ceil_div(box_.samples.count, conf_.word_values), x_pitches_.pixels.sample, y_pitches_.sample}}};
    for (int i = 0; i < 3; ++i) loops.at[1 + i] = {pixels[i].count, x_pitches_.pixels.at[i], y_pitches_.at[i]};
    return loops.simplified();
  }

  // One for each input, and unless the taps skip the padding, for each tap. All panels take the same.
  void list_rows(int64_t group) const {
    for (int64_t i = 0; i < tap_rows_; ++i) {
      const int64_t in =
          is_thin(conf_.form) ? i * input_pitch_ : x_.offset(group * sweep_.inputs + i * shuffle_factor_);
      rows_[i] = {in, i * row_pitch_};
    }
    Site tap{};
    for (int64_t t = 1; !conf_.skips_padding && t < block_.taps; ++t) {
      tap.advance(1, sweep_.taps);
      const int64_t in = x_pitches_.offset_of(tap), out = tap_pitches_.offset_of(tap);
      for (int64_t i = 0; i < tap_rows_; ++i) rows_[t * tap_rows_ + i] = {rows_[i].in + in, rows_[i].out + out};
    }
  }

  // Those of the `pixels` on one axis at which this tap meets the image.
  Range meeting(Range pixels, int axis, int64_t tap) const {
    const WindowAxis& own = sweep_.axes[axis];
    return reaching(pixels, own.step, tap * own.gap - own.pad - own.kept.first, own.kept.count);
  }

  // Where these pixels of the box start in x and in y.
  Row start_of(const Range (&pixels)[3]) const {
    Row start{};
    for (int i = 0; i < 3; ++i) {
      const int64_t skipped = pixels[i].first - box_.at[i].first;
      start.in += skipped * x_pitches_.pixels.at[i], start.out += skipped * y_pitches_.at[i];
    }
    return start;
  }

  // A tile mixes taps only where it can read them all. The pixels around those go tap by tap.
  void add_inside_and_around(Column column) {
    if (conf_.copy == CP_PADDED) return add_all_taps(column, box_.at);
    Range pixels[3];
    for (int i = 0; i < 3; ++i) pixels[i] = meeting(meeting(box_.at[i], i, 0), i, sweep_.taps[i] - 1);
    add_all_taps(column, pixels);
    column.target.addend = column.target.data;
    for (int i = 2; i >= 0; --i) {
      const Range all = box_.at[i], inside = pixels[i];
      const Range edges[] = {{all.first, inside.first - all.first}, {inside.end(), all.end() - inside.end()}};
      for (const Range edge : edges) {
        pixels[i] = edge;
        if (pixels[0].count && pixels[1].count && pixels[2].count) add_by_tap(column, pixels);
      }
      pixels[i] = all;
    }
  }

  void add_all_taps(const Column& column, const Range (&pixels)[3]) {
    const Loops loops = loops_over(pixels);
    const Row start = start_of(pixels);
    const T *x = column.x + start.in, *y = column.y + start.out;
    for (int64_t first = 0, count = block_.taps * tap_rows_, taken; first < count; first += taken) {
      const int64_t shallow = column.tiles.shallow_rows(loops, lesser<int64_t>(count - first, kMostTakenRows));
      taken = shallow ? shallow : column.tiles.next_rows(count - first);
      if (first % 1024 >= 1024 - taken) checkpoint();
      if (shallow) column.tiles.run_shallow(x, rows_ + first, taken, y, loops, column.target, {});
      if (!shallow) column.tiles.run_long(x, rows_ + first, int(taken), y, loops, column.target, next_.ahead);
      next_.move_on();
    }
  }

  // Each tap skips the pixels at which it lies in the padding.
  void add_by_tap(const Column& column, const Range (&all)[3]) {
    // Made ahead, since reading back a new target would wait for the last tile's stores.
    struct Tap {
      Loops loops;
      const T *x, *y;
      Target<T> target;
    };
    constexpr int64_t kTapsAtOnce = 9;
    Site site{};
    for_each_block({0, block_.taps}, kTapsAtOnce, [&](Range numbers) {
      if (numbers.first) checkpoint();
      Unset<Tap, kTapsAtOnce> taps;
      for (int64_t t = 0; t < numbers.count; ++t, site.advance(1, sweep_.taps)) {
        Range pixels[3];
        for (int i = 0; i < 3; ++i) pixels[i] = meeting(all[i], i, site.at[kDepth + i]);
        const Row start = start_of(pixels);
        Tap& own = taps.at[t];
        const T* x = column.x + start.in + x_pitches_.offset_of(site);
        own = {loops_over(pixels), x, column.y + start.out, column.target};
        own.target.data += tap_pitches_.offset_of(site),
            own.target.addend = own.target.addend ? own.target.data : nullptr;
      }
      for (int64_t first = 0, taken; first < tap_rows_; first += taken) {
        taken = column.tiles.next_rows(tap_rows_ - first);
        for (const Tap* own = taps.at; own < taps.at + numbers.count; ++own) {
          column.tiles.run_long(own->x, rows_ + first, int(taken), own->y, own->loops, own->target, next_.ahead);
          next_.move_on();
        }
      }
    });
  }

  const cp_boxed_conf& conf_;
  const Call& call_;
  const Sweep& sweep_;
  const WeightBlock<T>& block_;
  const Box box_;
  Row* const rows_;
  const int shuffle_factor_ = shuffle_factor_of(conf_.form, block_);
  const Tensor weights_ = call_.tensor(CP_WEIGHTS);
  const int64_t tap_rows_ = block_.inputs.count / shuffle_factor_;
  // Of the target.
  const int64_t row_pitch_ = block_.is_in_place ? weights_.stride[kChannel] : shuffle_factor_ * block_.width;
  const Pitches tap_pitches_ =
      block_.is_in_place ? Pitches::of(weights_)
                         : Pitches::dense(sweep_.taps[0], sweep_.taps[1], sweep_.taps[2], tap_rows_* row_pitch_);
  Range inputs_, outputs_;  // through the groups
  NextPatches next_;
  Slabs<T> x_, y_;
  WindowPitches x_pitches_;
  Pitches y_pitches_;
  int64_t input_pitch_ = 0;
};

template <class T>
void sum_block(const WeightTask& task, const WeightBlock<T>& block, Range boxes) {
  for (int64_t i = boxes.first; i < boxes.end(); ++i) {
    checkpoint();
    BoxProducts<T> products(task, block, task.boxes[i]);
    if (i + 1 < boxes.end()) products.expect(task.boxes[i + 1]);
    products.add(i == boxes.first);
  }
  if (const int shuffle_factor = shuffle_factor_of(task.conf.form, block); shuffle_factor > 1)
    rearrange(Order::kUsual, block.sums, block.values(), block.width, shuffle_factor);
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, direct_weights, cp_boxed_conf, (WeightSums<T>{sum_block<T>, true}), no_packing)

}  // namespace convprim::CP_ISA
