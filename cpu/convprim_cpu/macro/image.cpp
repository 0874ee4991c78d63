// Forward and backward-data of cpu:direct and cpu:depthwise. A task is a box of results and a block of their channels.
#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/macro/lookahead.h"
#include "convprim_cpu/macro/replicate.h"
#include "convprim_cpu/macro/zero_points.h"
#include "convprim_cpu/runtime/kernel.h"

namespace convprim::CP_ISA {
namespace {

// What all tasks share.
template <class T>
struct Pass {
  const cp_boxed_conf& conf;
  const Call& call;
  const Sweep sweep{call.problem};
  const Tensor image = sweep.image(call);
  const Panels<T> panels{sweep, conf, sweep.tap_count};
  const int64_t section_values = panels.at(0, 0).size / conf.sections;
  const T* const weights = packs_in_tasks() ? nullptr : packed_weights<T>(conf, call, pack_panels<T>);
  const ZeroPoints zero_points = find_zero_points();
  const Results<T> results{call, sweep, conf, conf.form != CP_DOT && !zero_points.are_in_weights()};

  Pass(const cp_boxed_conf& conf, const Call& call) : conf(conf), call(call) {}

  // Where one box has all the pixels, a panel is read by one task only. That packs it just before, section by section,
  // so the packed weights never leave the cache.
  bool packs_in_tasks() const {
    return !kIsInteger<T> && !call.packed && conf.form == CP_BROADCAST && conf.inner_panels == 1 &&
           BoxGrid{sweep.batch, sweep.out_size, conf.box}.count() == 1 &&
           conf.threads * section_values <= panels.values();
  }

  ZeroPoints find_zero_points() const {
    if constexpr (kIsInteger<T>) {
      if (conf.word_values == 4) return {call.problem.quant, image, panels, weights};
    }
    return {};
  }

  // The microkernel reads adjacent channels, or words of them. A dense image must pass, as it has no patch booked.
  bool reads_in_place() const {
    if (conf.copy != CP_IN_PLACE || !sweep.has_adjacent_inputs(image)) return false;
    bool has_whole_words = sweep.batch == 1 || image.stride[kSample] % conf.word_values == 0;
    for (int i = 0; i < 3; ++i)
      has_whole_words &= sweep.image_size[i] == 1 || image.stride[kDepth + i] % conf.word_values == 0;
    return has_whole_words;
  }
};

// A class's loops over a panel of some width. They are kept, since reading back new ones waits for a tile's stores.
struct PanelLoops {
  const Loops& in_steps;
  Loops last{};
  int64_t last_width = -1;

  const Loops& at(int64_t width) {
    if (width == last_width) return last;
    last = in_steps, last_width = width;
    for (Loop& loop : last.at) loop.panel_step *= width;
    return last;
  }
};

template <class T>
class Task {
  using Panel = typename Panels<T>::Panel;

 public:
  Task(const Pass<T>& pass, const Box& box, Range groups, Range panels, int worker)
      : pass_(pass), box_(box), groups_(groups), panels_(panels), worker_(worker) {
    class_count_ = list_classes(sweep_, box, pixels_, pass.results.pitches(box), {pass.panels.steps, input_step_, 1},
                                classes_, rows_);
    for (int64_t i = 0; i < class_count_; ++i)
      steps_ += ceil_div(classes_[i].rows, kTileRows) * classes_[i].loops.steps();
  }

  void run() const {
    for_each_block({0, groups_.count * panels_.count}, conf_.staged_panels, [&](Range staged) {
      const Range channels = channels_of(staged);
      for_each_block(staged, conf_.inner_panels, [&](Range inner) {
        for (int64_t section = 0; section < conf_.sections; ++section) multiply(inner, section, channels.first);
      });
      pass_.results.flush(box_, channels, staged_);
    });
  }

 private:
  // One panel, ready to run.
  struct Column {
    Tiles<T> tiles;
    const T *source, *weights;
    int64_t width;
    Target<T> target;
    Range channels;
  };

  template <class U>
  U* buffer(cp_region region) const {
    return pass_.call.template region<U>(region, worker_);
  }
  Panel panel(int64_t index) const {
    return pass_.panels.at(groups_.first + index / panels_.count, panels_.first + index % panels_.count);
  }
  Range channels_of(Range panels) const {
    const int64_t first = panel(panels.first).channels.first;
    return {first, panel(panels.end() - 1).channels.end() - first};
  }
  int64_t source_offset(const Panel& panel) const {
    if (is_thin(conf_.form)) return panel.channels.first - channels_.first;
    return (panel.group - groups_.first) * sweep_.inputs / conf_.word_values;
  }

  Source in_place() {
    Source source(sweep_, pass_.image);
    source.pitches.sample /= conf_.word_values;
    for (int64_t& pitch : source.pitches.at) pitch /= conf_.word_values;
    source_ = reinterpret_cast<const T*>(pass_.image.data) + sweep_.inputs_for(channels_).first / conf_.word_values;
    return source;
  }

  Source copied() {
    const Patch patch(sweep_, box_, conf_.copy, conf_.has_strips);
    const Range inputs = sweep_.inputs_for(channels_);
    const Slabs<T> plain{buffer<T>(conf_.patch), conf_.patch_pitch, 0};
    if constexpr (kIsInteger<T>) {
      const auto gather_as = [&](auto* values) {
        gather_integers(pass_.image, patch, inputs, Slabs{values, plain.width * conf_.word_values, 0});
      };
      conf_.word_values == 4   ? gather_as(buffer<uint8_t>(conf_.patch))
      : conf_.word_values == 2 ? gather_as(buffer<int16_t>(conf_.patch))
                               : gather_as(plain.data);
    } else if (conf_.word_values == 2 && pass_.image.dtype == CP_BFLOAT16) {
      gather(pass_.image, patch, inputs, Slabs<Bfloat16Bits>{buffer<Bfloat16Bits>(conf_.patch), 2 * plain.width, 0});
    } else {
      gather(pass_.image, patch, inputs, Slabs<T>{plain.data, plain.width * conf_.word_values, 0});
      if (conf_.word_values == 2) pair_up(plain.data, plain.data + 1, 2, plain.data, patch.pixels() * plain.width);
    }
    source_ = plain.data;
    if (conf_.replicas.offset < 0) return {patch, plain.width, conf_.has_strips};
    input_step_ = round_up(channels_.count, kLanes<T>);
    const Slabs<T> lanes{buffer<T>(conf_.replicas), sweep_.inputs * input_step_, 0};
    replicate(sweep_, channels_, patch.pixels(), plain, lanes, input_step_);
    source_ = lanes.data;
    return {patch, lanes.width, conf_.has_strips};
  }

  const T* weights_of(const Panel& panel, int64_t section) const {
    if constexpr (!kIsInteger<T>) {
      if (!pass_.weights) {
        // As far apart as they can be; see kThreadGapBytes.
        const int64_t pitch = pass_.panels.values() / conf_.threads / kLanes<T> * kLanes<T>;
        T* cells = pass_.call.template region<T>(conf_.weights) + worker_ * pitch;
        pack_section(sweep_, pass_.call.tensor(CP_WEIGHTS), pass_.panels, panel, section, {0, pass_.panels.steps},
                     cells);
        return cells;
      }
    }
    return pass_.weights + panel.offset + section * panel.size / conf_.sections;
  }

  // As many as the section has: the packed ones that follow it, or else plain ones of the next panel.
  Ahead weights_after(const Panel& panel, int64_t section, const T* own) const {
    const int64_t size = panel.size / conf_.sections;
    if (pass_.weights) return fetching(own + size, size * sizeof(T), steps_);
    const Tensor plain = pass_.call.tensor(CP_WEIGHTS);
    const int64_t first = panel.channels.end() * plain.stride[kSample] + section * size, bytes = size_of(plain.dtype);
    return sweep_.backward ? fetching(own, 0, 1) : fetching(plain.data + first * bytes, size * bytes, steps_);
  }

  void multiply(Range panels, int64_t section, int64_t first_staged) const {
    checkpoint_before(steps_ * panels.count * kMostSums);
    Unset<Column, kMostInnerPanels> room;
    Column* const columns = room.at;
    const int64_t row_pitch = (pixels_.has_strips[2] ? 1 : sweep_.axes[2].step) * pixels_.pitches.at[2];
    for (int64_t i = 0; i < panels.count; ++i) {
      const Panel own = panel(panels.first + i);
      columns[i] = {.tiles = {conf_, conf_.form, own.vectors, conf_.word_values, row_pitch},
                    .source = source_ + source_offset(own) + section * pass_.panels.steps,
                    .weights = weights_of(own, section),
                    .width = own.vectors * kLanes<T>,
                    .target = pass_.results.target(box_, own.channels, staged_, first_staged),
                    .channels = own.channels};
      columns[i].target.is_fetched = paces_streams();
      columns[i].target.limit_to(section, conf_.sections);
    }
    const Ahead next_weights = panels.count == 1 ? weights_after(panel(panels.first), section, columns->weights)
                                                 : fetching(columns->weights, 0, 1);
    multiply(columns, panels.count, next_weights, conf_.looks_ahead ? streams(*columns, panels.count) : NextTiles(), 1);
    if constexpr (kIsInteger<T>) {
      for (int64_t i = 0; pass_.zero_points.are_in_weights() && i < panels.count; ++i) subtract_zero_points(columns[i]);
    }
  }

  void multiply(Column* columns, int64_t count, Ahead ahead, NextTiles next, int64_t panel_steps) const {
    const Column* widest = columns;  // whose tiles have the fewest rows
    for (int64_t i = 1; i < count; ++i) widest = columns[i].width > widest->width ? columns + i : widest;
    [[maybe_unused]] ZeroPoints::Lanes biases[kMostInnerPanels];
    for (const PixelClass* own = classes_; own < classes_ + class_count_; ++own) {
      if constexpr (kIsInteger<T>) {
        for (int64_t i = 0; panel_steps && pass_.zero_points.are_in_image() && i < count; ++i)
          pass_.zero_points.find_bias(*own, columns[i].channels, biases[i]), columns[i].target.bias = biases[i];
      }
      PanelLoops loops{own->loops};
      // A shuffled panel has a line of each pixel, which only the turns below fetch in order.
      const bool may_be_shallow = panel_steps && !(conf_.form == CP_SHUFFLED && conf_.looks_ahead);
      const int64_t done = may_be_shallow ? multiply_shallow(columns, count, *own) : 0;
      const Row* rows = rows_ + own->first_row + done;
      // The steps of a one-vector panel fetch nothing.
      if (columns->target.is_fetched && widest->width > kLanes<T>) next.pace_over(own->loops.steps());
      const int64_t vector_products = count * own->loops.steps() * kMostSums;
      for (int64_t left = own->rows - done, taken; left > 0; left -= taken, rows += taken) {
        checkpoint_before(vector_products);
        taken = widest->tiles.next_rows(left);
        const bool looks_ahead = left > NextTiles::kRowsAhead;
        if (looks_ahead) next.aim_at(rows[NextTiles::kRowsAhead], ahead);
        for (const Column* column = columns; column < columns + count; ++column) {
          const int64_t width = column->width * panel_steps;
          if (looks_ahead) next.take_turn();
          column->tiles.run(column->source, rows, int(taken), column->weights + own->first_step * width,
                            loops.at(width), column->target, ahead);
        }
      }
    }
  }

  // Takes what it can of the class, and returns how many rows that was.
  int64_t multiply_shallow(const Column* columns, int64_t count, const PixelClass& own) const {
    constexpr int64_t kTurnRows = 4 * kTileRows;
    // Panels of several widths share only whole tiles of each.
    int64_t spare = kWideVectors > kTileVectors && count > 1 ? own.rows % (2 * kTileRows) : 0;
    // Deep tiles need a call each only to fetch ahead. One of very few rows would wait for its sums.
    const bool may_be_deep = count > 1 && !conf_.looks_ahead && !conf_.fetches_panels && conf_.form == CP_BROADCAST;
    const bool is_deep = may_be_deep && own.loops.steps() > kShallowSteps;
    if (is_deep && spare && spare < kTileRows / 2) spare = lesser(spare + 2 * kTileRows, own.rows);
    const int64_t all = columns->tiles.shallow_rows(own.loops, own.rows - spare, is_deep ? kDeepSteps : kShallowSteps);
    const int64_t pitch = sweep_.axes[2].phases * pass_.results.pitches(box_).at[2] * columns->target.value_bytes();
    const Loop &lines = own.loops.at[2], &steps = own.loops.at[3];
    const int64_t in_pitch = sweep_.axes[2].step * pixels_.pitches.at[2];
    PanelLoops loops{own.loops};
    RowsAhead ahead;
    if (conf_.looks_ahead && !pass_.results.are_staged()) ahead.out_bytes = kTurnRows * pitch;
    ahead.in_bytes =
        (kTurnRows * in_pitch + (lines.count - 1) * lines.row_step + (steps.count - 1) * steps.row_step) * sizeof(T);
    for_each_block({own.first_row, all}, count > 1 ? kTurnRows : 64 * kTurnRows, [&](Range rows) {
      checkpoint_before(rows.count * count * own.loops.steps() * kTileVectors);
      for (const Column* column = columns; column < columns + count; ++column) {
        const int64_t new_values =
            is_thin(conf_.form) ? column->width : (column == columns) * lesser(in_pitch, steps.count);
        ahead.in_lines = conf_.looks_ahead && reads_in_place_ ? ceil_div(new_values, kLineValues<T>) : 0;
        column->tiles.run_shallow(column->source, rows_ + rows.first, rows.count,
                                  column->weights + own.first_step * column->width, loops.at(column->width),
                                  column->target, ahead);
      }
    });
    return all;
  }

  // Where the weights stay in the cache, the microkernel's steps fetch for later tiles instead.
  bool paces_streams() const { return conf_.looks_ahead && conf_.form == CP_BROADCAST && !pass_.results.are_staged(); }

  // The output, and the rows of the image that only the last taps have reached so far.
  NextTiles streams(const Column& first, int64_t turns) const {
    NextTiles next;
    const WindowAxis* axes = sweep_.axes;
    const int64_t rows = first.tiles.next_rows(2 * kTileRows);
    const int64_t out_values = rows * axes[2].phases * pass_.results.pitches(box_).at[2];
    if (!pass_.results.are_staged())
      next.add(first.target.data, &Row::out, first.target.value_bytes(), out_values, turns);
    if (first.target.addend) next.add(first.target.addend, &Row::out, first.target.value_bytes(), out_values, turns);
    const T* last_tap = first.source;
    for (int i = 0; i < 3; ++i) last_tap += (axes[i].taps - 1) * axes[i].gap / axes[i].phases * pixels_.pitches.at[i];
    for (int64_t i = 0; reads_in_place_ && i < lesser<int64_t>(lesser(axes[1].step, axes[1].taps), 2); ++i) {
      next.add(last_tap - i * axes[1].gap * pixels_.pitches.at[1], &Row::in, sizeof(T),
               rows * axes[2].step * pixels_.pitches.at[2], turns);
    }
    return next;
  }

  // Adds each window's sum times the weights' negated zero point.
  void subtract_zero_points(Column column) const {
    ZeroPoints::Lanes halves[2];
    pass_.zero_points.find_halves(column.channels, halves);
    column.target.bias = nullptr, column.target.addend = column.target.data;
    for (const T* half : halves) column.weights = half, multiply(&column, 1, fetching(half, 0, 1), {}, 0);
  }

  const Pass<T>& pass_;
  const cp_boxed_conf& conf_ = pass_.conf;
  const Sweep& sweep_ = pass_.sweep;
  const Box box_;
  const Range groups_, panels_;
  const int worker_;
  const Range channels_ = channels_of({0, groups_.count * panels_.count});
  PixelClass* const classes_ = buffer<PixelClass>(conf_.classes);
  Row* const rows_ = buffer<Row>(conf_.rows);
  T* const staged_ = buffer<T>(conf_.staged);
  const T* source_;
  int64_t input_step_ = conf_.form == CP_DOT ? kLanes<T> : pass_.panels.shuffle_factor, class_count_ = 0, steps_ = 0;
  const bool reads_in_place_ =
      pass_.reads_in_place() &&
      (!is_thin(conf_.form) || has_whole_vectors<T>(pass_.image, sweep_.image_size, sweep_, sweep_.inputs,
                                                    {sweep_, box_, CP_CLIPPED, {}}, channels_));
  const Source pixels_ = reads_in_place_ ? in_place() : copied();  // last, as it sets the members above
};

template <class T>
void direct_image(const cp_boxed_conf& conf, const Call& call) {
  const Pass<T> pass{conf, call};
  pass.panels.for_each_task(pass.sweep, conf, [&](const Box& box, Range groups, Range panels, int worker) {
    Task<T>(pass, box, groups, panels, worker).run();
  });
}

}  // namespace

CP_FOR_REAL_TYPES(CP_KERNEL, direct_image, cp_boxed_conf, direct_image<T>, pack_panels<T>)

}  // namespace convprim::CP_ISA
