// Backward-weights of cpu:rows.
// Built with -O2, which leaves the loops as they are written.
#include "convprim_cpu/rows/planes.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/weights/sums.h"

namespace convprim::CP_ISA {
namespace {

// One plane of x and one of y, whose last runs read on into the next rows. Each lane has sums of its own, so that those
// beyond y's edge, where x may hold an Inf, can be left out.
template <class T>
struct RowProducts {
  const Box& box;
  const int64_t* taps;
  const WindowPitches& x_pitches;
  const T *x, *y;
  int64_t y_width;
};

// The microkernel's rows are taps, and each product takes a load.
template <class T>
void add_tap_by_tap(const RowProducts<T>& p, T* sums, int64_t tap_pitch) {
  constexpr int64_t kRun = kShortRun * kLanes<T>;
  const Tiles<T> tiles(kPlainConf, CP_LANEWISE, kShortRun);
  const Range* at = p.box.at;
  const int64_t whole = at[2].count / kRun, rest = at[2].count % kRun;
  Loops loops{{{},
               {at[0].count, p.x_pitches.pixels.at[0], at[1].count * p.y_width},
               {at[1].count, p.x_pitches.pixels.at[1], p.y_width},
               {whole, kRun, kRun}}};
  const Loops all_but_last = loops.simplified();
  loops.at[3].count = 1;
  const Loops last = loops.simplified();
  Ahead ahead{};
  Site tap{};
  for (int64_t first = 0, count = volume(p.taps), taken; first < count; first += taken) {
    Row rows[kTileRows];
    T lanes[2][kTileRows][kRun];
    taken = tiles.next_rows(count - first);
    for (int r = 0; r < taken; ++r, tap.advance(1, p.taps)) {
      rows[r] = {p.x_pitches.offset_of(tap), r * kRun};
    }
    checkpoint_before(first * p.box.pixels());
    tiles.run_long(p.x, rows, int(taken), p.y, all_but_last, {lanes[0][0]}, ahead);
    if (rest) tiles.run(p.x + whole * kRun, rows, int(taken), p.y + whole * kRun, last, {lanes[1][0]}, ahead);
    for (int r = 0; r < taken; ++r) {
      for (int64_t lane = 0; lane < rest; ++lane) lanes[0][r][lane] += lanes[1][r][lane];
      sums[(first + r) * tap_pitch] += add_lanes<T>(load(lanes[0][r]) + load(lanes[0][r] + kLanes<T>));
    }
  }
}

// In a square of taps, a row of x at each tap across meets the row of y for each tap down.
template <class T>
using SquareLanes = Vector<T>[kSquareSide];

// Each further tap down takes the row of y before. `offsets` are those of the taps across.
template <class T, int kDown, int kAcross>
void add_square(const RowProducts<T>& p, const T* x, const int64_t* offsets, const T* y, int64_t rows, int64_t vectors,
                SquareLanes<T>* lanes) {
  Vector<T> sums[kDown][kAcross];
  const T* across[kAcross];
  CP_UNROLL for (int a = 0; a < kAcross; ++a) {
    hide(across[a] = x + offsets[a]);
    CP_UNROLL for (int d = 0; d < kDown; ++d) sums[d][a] = Vector<T>{};
  }
  const int64_t y_width = p.y_width;
  const Loop planes{p.box.at[0].count, p.x_pitches.pixels.at[0], p.box.at[1].count * y_width};
  const Loop lines{rows, p.x_pitches.pixels.at[1], y_width}, along{vectors, kLanes<T>, kLanes<T>};
  for (Walk<T> plane{planes, 0, y}; plane.goes_on(); plane.step()) {
    for (Walk<T> line = plane.inside(lines); line.goes_on(); line.step()) {
      for (Walk<T> vector = line.inside(along); vector.goes_on(); vector.step()) {
        Vector<T> down[kDown];
        CP_UNROLL for (int d = 0; d < kDown; ++d) down[d] = load(vector.panel - d * y_width);
        CP_UNROLL for (int a = 0; a < kAcross; ++a) {
          const Vector<T> values = load(across[a] + vector.at);
          CP_UNROLL for (int d = 0; d < kDown; ++d) add_product(sums[d][a], values, down[d]);
        }
      }
    }
  }
  CP_UNROLL for (int d = 0; d < kDown; ++d) { CP_UNROLL for (int a = 0; a < kAcross; ++a) lanes[d][a] += sums[d][a]; }
}

template <class T, int kDown = kSquareSide, int kAcross = kSquareSide>
auto square_for(int64_t down, int64_t across) {
  if constexpr (kDown > 1) {
    if (down < kDown) return square_for<T, kDown - 1, kAcross>(down, across);
  }
  if constexpr (kAcross > 1) {
    if (across < kAcross) return square_for<T, kDown, kAcross - 1>(down, across);
  }
  return add_square<T, kDown, kAcross>;
}

// The first and the last rows of x meet only some of the taps down.
template <class T>
void add_rows(const RowProducts<T>& p, const int64_t* offsets, int64_t down, int64_t across, Range vectors,
              SquareLanes<T>* lanes) {
  const int64_t height = p.box.at[1].count, column = vectors.first * kLanes<T>;
  const int64_t most_rows = ceil_div(kLongestRun, greater<int64_t>(1, p.box.at[0].count * vectors.count));
  for (int64_t row = 0, rows; vectors.count && row < height + down - 1; row += rows) {
    const int64_t first_tap = greater<int64_t>(0, row - height + 1), taps = lesser(down, row + 1) - first_tap;
    rows = taps == down ? lesser(most_rows, height - row) : 1;
    square_for<T>(taps, across)(p, p.x + row * p.x_pitches.pixels.at[1] + column, offsets,
                                p.y + (row - first_tap) * p.y_width + column, rows, vectors.count, lanes + first_tap);
  }
}

// Under a stride, the taps down that share rows of x are `period` apart.
template <class T>
void add_by_squares(const RowProducts<T>& p, T* sums, int64_t tap_pitch) {
  const int64_t whole = p.box.at[2].count / kLanes<T>, rest = p.box.at[2].count % kLanes<T>;
  const int64_t period = p.x_pitches.pixels.at[1] / p.x_pitches.taps[1];
  const auto for_each_side = [&](int64_t taps, const auto& body) {
    const Range all{0, taps};
    for (int64_t i = 0, sides = all.blocks(kSquareSide); i < sides; ++i) body(all.part(i, sides));
  };
  for (int64_t i = 0; i < p.taps[0] * period; ++i) {
    const int64_t depth = i / period, phase = i % period;
    for_each_side(ceil_div(p.taps[1] - phase, period), [&](Range down) {
      for_each_side(p.taps[2], [&](Range across) {
        const int64_t top = phase + down.first * period;
        int64_t offsets[kSquareSide];
        for (int64_t a = 0; a < across.count; ++a)
          offsets[a] = p.x_pitches.offset_of({{0, 0, depth, top, across.first + a}});
        checkpoint_before(p.box.pixels() * volume(p.taps));
        SquareLanes<T> lanes[kSquareSide] = {}, last_lanes[kSquareSide] = {};
        add_rows(p, offsets, down.count, across.count, {0, whole}, lanes);
        add_rows(p, offsets, down.count, across.count, {whole, rest > 0}, last_lanes);
        for (int64_t d = 0; d < down.count; ++d) {
          for (int64_t a = 0; a < across.count; ++a) {
            T total = add_lanes<T>(lanes[d][a]);
            for (int64_t lane = 0; lane < rest; ++lane) total += last_lanes[d][a][lane];
            sums[((depth * p.taps[1] + top + d * period) * p.taps[2] + across.first + a) * tap_pitch] += total;
          }
        }
      });
    });
  }
}

template <class T>
void sum_block(const WeightTask& task, const WeightBlock<T>& block, Range boxes) {
  const Sweep& sweep = task.sweep;
  const int64_t group = block.groups.first, inputs = block.inputs.count;
  block.clear();
  for (int64_t index = boxes.first; index < boxes.end(); ++index) {
    const Box box = task.boxes[index];
    const Planes<T> x(sweep, task.conf, task.call.x(), box, {group * sweep.inputs + block.inputs.first, inputs},
                      task.buffer<T>(task.conf.patch));
    Patch pixels(box, sweep.out_size);
    const int64_t width = pixels.axes[2].length = round_up(box.at[2].count, kLanes<T>);
    const auto y = Slabs<T>::of(task.buffer<T>(task.conf.y_patch), pixels.pixels(), 1);
    const auto add_products = task.conf.sums_squares ? add_by_squares<T> : add_tap_by_tap<T>;
    for_each_block({0, block.outputs.count}, task.conf.staged_panels, [&](Range outputs) {
      gather(task.call.y(), pixels, {group * sweep.outputs + block.outputs.first + outputs.first, outputs.count}, y);
      for (int64_t i = 0; i < outputs.count * inputs; ++i) {
        checkpoint_before(i % 64 ? box.pixels() * block.taps : box.pixels() * block.taps * 64);
        const int64_t output = i / inputs, input = i % inputs;
        const RowProducts<T> products{.box = box,
                                      .taps = sweep.taps,
                                      .x_pitches = x.pitches,
                                      .x = x.slabs.data + input * x.slabs.pitch,
                                      .y = y.data + output * y.pitch,
                                      .y_width = width};
        add_products(products, block.panel(0, outputs.first + output) + input, inputs);
      }
    });
  }
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, rows_weights, cp_boxed_conf, WeightSums<T>{sum_block<T>}, no_packing)

}  // namespace convprim::CP_ISA
