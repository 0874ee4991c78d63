// Cuts a stencil's pass into tiles. In Python that would take longer than filtering a small image.
//
// A tile is copied with its halo into a buffer of the sums' type, where each term is a fixed offset. Vectors lie along
// the last axis, the line. A task marches along the outermost filtered axis and keeps its halo from tile to tile, which
// lets a pass write over its own input.
#pragma once

#include "convprim_conf/runtime/axes.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/stencil/job.h"
#include "convprim_cpu/stencil/values.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

// One pass of a stencil.
struct StencilPass {
  int64_t rank;
  const int64_t* shape;
  cp_array src, dst;
  const cp_stencil* stencil;
  Join join;
};

struct TiledAxis {
  int64_t size, src_stride, dst_stride, before, after;
  int64_t column;  // of the stencil's offsets, if it is filtered
  int64_t side;    // of a tile, less its halo
  int64_t share;   // of a task; more than `side` only where it marches
  int64_t pitch;   // in the buffer

  int64_t reach() const { return before + after; }
};

class Tiling {
 public:
  static constexpr int kMostAxes = 64;  // as in NumPy

  TiledAxis axes[kMostAxes];
  int line = -1, march = 0, threads;
  int64_t width = 1;                 // adjacent values, such as colours, that make one pixel of the line
  int64_t buffer_values, gap_bytes;  // of each thread
  const bool is_in_place, is_running;

  Tiling(const StencilPass& pass, int64_t sum_bytes, int64_t lanes, int most_threads)
      : is_in_place(pass.src.data == pass.dst.data),
        is_running(pass.stencil->summation == CP_RUNNING_MEAN),
        sum_bytes_(sum_bytes) {
    list_axes(pass);
    choose_line(pass);
    while (march < line && !axes[march].reach()) ++march;
    // Tiles shrink until scratch is small beside the result.
    int64_t result_bytes = pass.dst.value_bytes;
    for (int i = 0; i < pass.rank; ++i) result_bytes *= pass.shape[i];
    for (int64_t tile_bytes = kL2Share;; tile_bytes -= tile_bytes / 4) {
      choose_sides(tile_bytes);
      share_out(pass, most_threads);
      choose_pitches(lanes);
      const int64_t scratch_bytes = threads * (buffer_values + tail_slices() * axes[march].pitch) * sum_bytes;
      const int64_t spare_bytes = greater<int64_t>(0, result_bytes / 3 - scratch_bytes);
      gap_bytes = lesser<int64_t>(kThreadGapBytes, spare_bytes / greater<int64_t>(threads - 1, 1));
      if (scratch_bytes <= greater(kFreeScratch, result_bytes / 3) || tile_bytes < 2 * kL1Share) break;
    }
  }

  // Of the padding past the end of the march, which repeats values that will have been written over by then.
  int64_t tail_slices() const { return is_in_place && axes[march].side < axes[march].size ? axes[march].after : 0; }

  int64_t tasks() const {
    int64_t count = 1;
    for (int i = 0; i <= line; ++i) count *= ceil_div(axes[i].size, axes[i].share);
    return count;
  }
  void find_task(int64_t index, Range* box) const {
    for (int i = line; i >= 0; --i) {
      const Range all{0, axes[i].size};
      const int64_t blocks = all.blocks(axes[i].share);
      box[i] = all.block(index % blocks, axes[i].share), index /= blocks;
    }
  }

 private:
  static constexpr int64_t kL1Share = 16 << 10, kL2Share = 192 << 10, kFreeScratch = 256 << 10;  // in bytes
  static constexpr int64_t kShortLine = 12, kWidestPixel = 128, kLineUnit = 64, kLongestLine = 2048;
  static constexpr double kWakingCycles = 4e4, kTermCycles = 0.2, kValueCycles = 1.5;

  // From the outermost of dst's memory inwards. Unfiltered ones that nest are joined.
  void list_axes(const StencilPass& pass) {
    const cp_stencil& stencil = *pass.stencil;
    int count = 0;
    for (int64_t i = pass.rank - 1, inside = 1; i >= 0; inside *= pass.shape[i--]) {
      const auto stride = [&](const cp_array& array) {
        return array.strides ? array.strides[i] : inside * array.value_bytes;
      };
      TiledAxis axis{};
      axis.size = pass.shape[i], axis.src_stride = stride(pass.src), axis.dst_stride = stride(pass.dst);
      for (int column = 0; column < stencil.axis_count; ++column) {
        if (stencil.axes[column] != i) continue;
        // A running sum also reads the value that has just left its window.
        axis.column = column, axis.before = stencil.before[column] + is_running, axis.after = stencil.after[column];
      }
      if (axis.size != 1 || axis.reach()) axes[count++] = axis;
    }
    const auto closeness = [](const TiledAxis& one) {
      return one.size == 1 ? INT64_MIN : lesser(one.dst_stride, -one.dst_stride);
    };
    const auto join = [](TiledAxis& outer, TiledAxis inner) {
      const bool nests = !outer.reach() && !inner.reach() && runs_on(outer, inner);
      if (nests) inner.size *= outer.size, outer = inner;
      return nests;
    };
    line = sort_and_join(axes, count, closeness, join) - 1;
  }

  static bool runs_on(const TiledAxis& outer, const TiledAxis& inner) {
    return outer.src_stride == inner.size * inner.src_stride && outer.dst_stride == inner.size * inner.dst_stride;
  }

  void choose_line(const StencilPass& pass) {
    if (line > 0) {
      const TiledAxis last = axes[line];
      const bool is_dense = last.src_stride == pass.src.value_bytes && last.dst_stride == pass.dst.value_bytes;
      if (!last.reach() && last.size < kWidestPixel && is_dense && runs_on(axes[line - 1], last))
        width = axes[line--].size;
    }
    int longer = line;
    while (longer >= 0 && axes[longer].size * width < kShortLine) --longer;
    for (int i = longer; width == 1 && i >= 0 && i < line; ++i) {
      const TiledAxis moved = axes[i];
      axes[i] = axes[i + 1], axes[i + 1] = moved;
    }
    for (; line < 1; ++line) {  // the kernels take rows of lines
      axes[1] = axes[0], axes[0] = {};
      axes[0].size = 1;
    }
  }

  // The side that makes up for an axis's halo. `squeeze` gives up on that, to save room.
  int64_t least_side(int axis, int squeeze) const {
    const int64_t reach = axes[axis].reach(), floor = reach / (is_running ? 1 : 8) + 1;
    return reach ? lesser(axes[axis].size, greater(floor, greater<int64_t>(16, 2 * reach) >> squeeze)) : 1;
  }
  double least_rows_outside(int axis, int squeeze) const {
    double rows = 1;
    for (int i = 0; i < axis; ++i) rows *= double(least_side(i, squeeze) + axes[i].reach());
    return rows;
  }

  void choose_sides(int64_t tile_bytes) {
    constexpr int kMostSqueeze = 4, kRunningRows = 4;
    double room = double(march == line && !is_running ? kL1Share : tile_bytes) / sum_bytes_;
    TiledAxis& along = axes[line];
    const int64_t halo = along.reach() * width;
    int squeeze = 0;
    while (squeeze < kMostSqueeze && least_rows_outside(line, squeeze) * (kLineUnit + halo) > room) ++squeeze;

    int64_t values = lesser(int64_t(room / least_rows_outside(line, squeeze)) - halo, kLongestLine);
    if (march == line) values = is_running ? greater(int64_t(room) / kRunningRows, halo) : kLongestLine;
    along.side = even_side(along.size, greater(values, kLineUnit) / width);
    room /= double(along.side * width + halo);
    for (int i = line - 1; i >= 0; --i) {
      TiledAxis& axis = axes[i];
      const int64_t fitting = int64_t(room / least_rows_outside(i, squeeze)) - axis.reach();
      const bool must_be_single = i < march && axes[march].side < axes[march].size;
      axis.side = must_be_single ? 1 : lesser(axis.size, greater(fitting, least_side(i, squeeze)));
      room /= double(axis.side + axis.reach());
    }
  }

  // Of a line: whole vectors, or one tile's last would spill into the halo that the next one needs.
  int64_t even_side(int64_t size, int64_t most) const {
    const int64_t side = ceil_div(size, ceil_div(size, greater<int64_t>(most, 1)));
    return lesser(size, round_up(side, kLineUnit));
  }

  // The last vector may reach past a row, and an odd pitch spreads the rows over the cache's sets.
  void choose_pitches(int64_t lanes) {
    axes[line].pitch = width;
    buffer_values = ((ceil_div((axes[line].side + axes[line].reach()) * width, lanes) + 1) | 1) * lanes;
    for (int i = line - 1; i >= 0; --i) axes[i].pitch = buffer_values, buffer_values *= axes[i].side + axes[i].reach();
  }

  // Then a running sum is the same wherever it starts.
  static bool sums_exactly(const StencilPass& pass) {
    const double padding = pass.stencil->padding_value;
    return pass.src.value_bytes <= 2 && pass.src.type != 'e' && padding == __builtin_trunc(padding) &&
           padding * padding < 0x1p32;
  }

  void share_out(const StencilPass& pass, int most_threads) {
    double cycles = (kValueCycles + kTermCycles * pass.stencil->term_count) * width;
    for (int i = 0; i <= line; ++i) {
      axes[i].share = i == march ? axes[i].size : axes[i].side;
      cycles *= axes[i].size;
    }
    threads = int(greater(1.0, lesser(cycles / kWakingCycles, double(most_threads))));
    for (int i = 0; i <= line && threads > 1; ++i) {
      if (i == march && (is_in_place || (is_running && !sums_exactly(pass)))) continue;
      TiledAxis& axis = axes[i];
      // Narrow strips are slow to fetch, so they are cut only as far as the threads need.
      const int64_t wanted = (i == line && i != march ? 2 : 8) * threads;
      const int64_t least = i == line ? kLineUnit : least_side(i, pass.stencil->axis_count > 1 ? 3 : 0);
      while (tasks() < wanted && axis.share >= 2 * least) axis.share = ceil_div(axis.share, 2);
      axis.side = lesser(axis.side, axis.share);
    }
    threads = int(lesser<int64_t>(threads, tasks()));
  }

  const int64_t sum_bytes_;
};

}  // namespace convprim::CP_ISA
