// Forward and backward-data of cpu:direct and cpu:depthwise. A task is a box of results and a block of their channels.
#include "cpu/src/kernels/boxed.h"
#include "cpu/src/kernels/convert.h"
#include "cpu/src/kernels/panels.h"
#include "cpu/src/kernels/results.h"
#include "cpu/src/kernels/spans.h"
#include "cpu/src/thread_pool.h"

namespace convprim::CP_ISA {
namespace {

// What all tasks share.
template <class T>
struct Pass {
  const cp_cpu_plan& plan;
  const Call& call;
  const cp_boxed_conf& conf = plan.boxed;
  const Sweep sweep{plan.problem};
  const Tensor image = sweep.image(call);
  const Panels<T> panels{sweep, conf, sweep.tap_count};
  const T* const weights = packed_weights<T>(plan, call, pack_panels<T>);
  const Results<T> results{call, sweep, panels.fills_vectors(), conf.staged_pitch};

  // The microkernel reads adjacent channels, or words of them.
  bool reads_in_place() const {
    if (conf.copy != CP_IN_PLACE || (image.stride[kChannel] != 1 && sweep.groups * sweep.inputs > 1)) return false;
    bool has_whole_words = reinterpret_cast<uintptr_t>(image.data) % sizeof(T) == 0;
    for (int axis = 0; axis < 5; ++axis)
      has_whole_words &= axis == kChannel || image.stride[axis] % conf.word_values == 0;
    return has_whole_words;
  }
};

template <class T>
class Task {
  using Panel = typename Panels<T>::Panel;

 public:
  Task(const Pass<T>& pass, const Box& box, Range groups, Range panels, int worker)
      : pass_(pass),
        conf_(pass.conf),
        sweep_(pass.sweep),
        box_(box),
        groups_(groups),
        panels_(panels),
        worker_(worker),
        channels_(channels_of({0, groups.count * panels.count})) {
    const Source source = pass.reads_in_place() ? in_place() : copied();
    class_count_ = list_classes(sweep_, box, source, pass.results.pitches(box), {pass.panels.steps, input_step_, 1},
                                classes_, rows_);
    if (conf_.streams) plan_streams(source);
    for (int64_t i = 0; i < class_count_; ++i) steps_ += classes_[i].rows / kTileRows * classes_[i].loops.steps();
  }

  void run() const {
    for_each_block({0, groups_.count * panels_.count}, conf_.staged_panels, [&](Range staged) {
      const Range channels = channels_of(staged);
      for_each_block(staged, conf_.inner_panels, [&](Range inner) { multiply(inner, channels.first); });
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
  };
  static constexpr int kMostInnerPanels = 64;

  template <class U>
  U* buffer(cp_region region) const {
    return pass_.call.template region<U>(region, worker_, pass_.plan.threads);
  }
  Panel panel(int64_t index) const {
    return pass_.panels.at(groups_.first + index / panels_.count, panels_.first + index % panels_.count);
  }
  Range channels_of(Range panels) const {
    const int64_t first = panel(panels.first).channels.first;
    return {first, panel(panels.end() - 1).channels.end() - first};
  }
  int64_t source_offset(const Panel& panel) const {
    if (conf_.form == CP_LANEWISE) return panel.channels.first - channels_.first;
    return (panel.group - groups_.first) * sweep_.inputs / conf_.word_values;
  }

  Source in_place() {
    Source source(sweep_, pass_.image);
    source.pitches.sample /= conf_.word_values;
    for (int64_t& pitch : source.pitches.at) pitch /= conf_.word_values;
    source_ = reinterpret_cast<const T*>(pass_.image.data) + inputs_for(sweep_, channels_).first / conf_.word_values;
    return source;
  }

  Source copied() {
    const Patch patch(sweep_, box_, conf_.copy, conf_.has_strips);
    const Range inputs = inputs_for(sweep_, channels_);
    const Slabs<T> plain{buffer<T>(conf_.patch), conf_.patch_pitch, 0};
    if constexpr (kIsInteger<T>) {
      const auto gather_words = conf_.word_values == 4   ? &Task::gather_integers<uint8_t>
                                : conf_.word_values == 2 ? &Task::gather_integers<int16_t>
                                                         : &Task::gather_integers<T>;
      (this->*gather_words)(patch, inputs);
    } else {
      gather(pass_.image, patch, inputs, plain);
    }
    source_ = plain.data;
    if (conf_.spread.offset < 0) return {patch, plain.width, conf_.has_strips};
    input_step_ = round_up(channels_.count, kLanes<T>);
    const Slabs<T> lanes{buffer<T>(conf_.spread), sweep_.inputs * input_step_, 0};
    spread(sweep_, channels_, patch.pixels(), plain, lanes, input_step_);
    source_ = lanes.data;
    return {patch, lanes.width, conf_.has_strips};
  }

  // Bytes are made unsigned, and wider values lose their zero point.
  template <class Value>
  void gather_integers(const Patch& patch, Range inputs) const {
    const Slabs<Value> values{buffer<Value>(conf_.patch), conf_.patch_pitch * conf_.word_values, 0};
    gather(pass_.image, patch, inputs, values, Value(pass_.image.zero_point));
    const Value offset = Value(sizeof(Value) > 1 ? pass_.image.zero_point : byte_offset());
    Value* const data = values.data;
    for (int64_t i = 0, count = offset ? patch.pixels() * values.width : 0; i < count; ++i) data[i] -= offset;
  }
  int byte_offset() const { return pass_.image.dtype == CP_INT8 ? -128 : 0; }

  void multiply(Range panels, int64_t first_staged) const {
    Column columns[kMostInnerPanels];
    for (int64_t i = 0; i < panels.count; ++i) {
      const Panel own = panel(panels.first + i);
      columns[i] = {{conf_.form, own.vectors, conf_.word_values},
                    source_ + source_offset(own),
                    pass_.weights + own.offset,
                    own.vectors * kLanes<T>,
                    pass_.results.target(box_, own.channels.first, staged_ + own.channels.first - first_staged)};
    }
    const Panel last = panel(panels.end() - 1);
    Ahead ahead = fetching(pass_.weights + last.offset + last.size, (panels.count == 1) * last.size * sizeof(T), steps_);
    if constexpr (kIsInteger<T>) {
      if (conf_.word_values == 4) return multiply_bytes(last, columns[0], ahead);
    }
    multiply(columns, panels.count, ahead);
  }

  void multiply(const Column* columns, int64_t count, Ahead& ahead, int64_t panel_steps = 1) const {
    for (const PixelClass* own = classes_; own < classes_ + class_count_; ++own) {
      Loops loops;
      int64_t width = -1;
      const Row* rows = rows_ + own->first_row;
      for (int64_t left = own->rows, taken; left > 0; left -= taken, rows += taken) {
        taken = columns->tiles.next_rows(left);
        Stream streams[kMostStreams];
        const int stream_count = conf_.streams && left >= 3 * kTileRows ? streams_for(rows + 2 * kTileRows, *columns, count, streams) : 0;
        for (const Column* column = columns; column < columns + count; ++column) {
          if (column->width * panel_steps != width) {
            width = column->width * panel_steps, loops = own->loops;
            for (Loop& loop : loops.at) loop.panel_step *= width;
          }
          for (int i = 0; i < stream_count; ++i) streams[i].fetch();
          column->tiles.run(column->source, rows, int(taken), column->weights + own->first_step * width, loops, column->target, ahead);
        }
      }
    }
  }

  // A tile's panels take turns, which reads memory in too odd an order for the processor to follow. So each of them asks
  // for a share of what a later tile will be the first to touch.
  struct Stream {
    const char* next;
    int64_t lines;

    void fetch() {
      for (int64_t i = 0; i < lines; ++i, next += 64) __builtin_prefetch(next, 0, 2);
    }
  };
  static constexpr int kMostStreams = 3;

  int streams_for(const Row* later, const Column& first, int64_t shares, Stream (&streams)[kMostStreams]) const {
    int count = 0;
    if (out_lines_) streams[count++] = {reinterpret_cast<const char*>(first.target.data + later->out), out_lines_};
    for (int64_t i = 0; i < fresh_rows_; ++i) streams[count++] = {reinterpret_cast<const char*>(first.source + later->in + fresh_offsets_[i]), in_lines_};
    (void)shares;
    return count;
  }

  void plan_streams(const Source& source) {
    const int64_t shares = groups_.count * panels_.count;
    const auto lines = [&](int64_t pitch) { return lesser<int64_t>(ceil_div(kTileRows * pitch * sizeof(T), 64 * shares), 64); };
    const WindowAxis *axes = sweep_.axes;
    if (!pass_.results.are_staged() && (conf_.streams & 2)) out_lines_ = lines(pass_.results.pitches(box_).at[2] * axes[2].phases);
    if (!pass_.reads_in_place() || !(conf_.streams & 1)) return;
    in_lines_ = lines(source.pitches.at[2] * axes[2].step);
    fresh_rows_ = lesser<int64_t>(lesser(axes[1].step, axes[1].taps), kMostStreams - 1);
    for (int64_t i = 0; i < fresh_rows_; ++i) {
      fresh_offsets_[i] = 0;
      for (int axis = 0; axis < 3; ++axis) fresh_offsets_[i] += (axes[axis].taps - 1 - (axis == 1) * i) * axes[axis].gap / axes[axis].phases * source.pitches.at[axis];
    }
  }

  // Bytes keep their zero points, and every tap is summed. The image's zero point is made up for by the filters' sums.
  // That of the weights, which only a call's own quantisation can bring here, takes two more products.
  void multiply_bytes(const Panel& panel, Column column, Ahead& ahead) const {
    const Integer zero_point = pass_.image.zero_point - byte_offset(),
                  products = 4 * pass_.panels.steps * sweep_.tap_count;
    const Integer* sums = pass_.weights + pass_.panels.values() + panel.channels.first;
    Integer corrections[kPanelWidth<T>] = {}, halves[2][kPanelWidth<T>] = {}, any = 0;
    for (int64_t i = 0; i < panel.channels.count; ++i) {
      const Integer own = weights_zero_point(pass_.plan.problem.quant, panel.channels.first + i),
                    half = int32_t(own) / 2;
      corrections[i] = zero_point * (own * products - sums[i]);
      halves[0][i] = uint8_t(-half) * 0x01010101u, halves[1][i] = uint8_t(half - own) * 0x01010101u;
      any |= own;
    }
    column.target.bias = corrections;
    multiply(&column, 1, ahead);
    column.target.bias = nullptr, column.target.addend = column.target.data;
    for (int i = 0; any && i < 2; ++i) column.weights = halves[i], multiply(&column, 1, ahead, 0);
  }

  const Pass<T>& pass_;
  const cp_boxed_conf& conf_;
  const Sweep& sweep_;
  const Box box_;
  const Range groups_, panels_;
  const int worker_;
  const Range channels_;
  PixelClass* const classes_ = buffer<PixelClass>(conf_.classes);
  Row* const rows_ = buffer<Row>(conf_.rows);
  T* const staged_ = buffer<T>(conf_.staged);
  const T* source_;
  int64_t out_lines_ = 0, in_lines_ = 0, fresh_rows_ = 0, fresh_offsets_[2];
  int64_t input_step_ = conf_.form == CP_DOT ? kLanes<T> : 1, class_count_, steps_ = 0;
};

}  // namespace

template <class T>
void direct_image(const cp_cpu_plan& plan, const Call& call) {
  const Pass<T> pass{plan, call};
  const cp_boxed_conf& conf = plan.boxed;
  const BoxGrid boxes{pass.sweep.batch, pass.sweep.out_size, conf.box};
  const Range groups{0, pass.panels.groups}, panels{0, pass.panels.per_group()};
  const int64_t panel_block = ceil_div(conf.output_block, pass.panels.width);
  const int64_t panel_blocks = panels.blocks(panel_block), blocks = groups.blocks(conf.group_block) * panel_blocks;
  parallel_for(plan.threads, boxes.count() * blocks, [&](int64_t task, int worker) {
    const int64_t block = task % blocks;
    Task<T>(pass, boxes[task / blocks], groups.block(block / panel_blocks, conf.group_block),
            panels.block(block % panel_blocks, panel_block), worker)
        .run();
  });
}

#define INSTANTIATE(T) template void direct_image<T>(const cp_cpu_plan&, const Call&);
CP_FOR_REAL_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
