// Backward-weights over flat planes.
#include "convprim_cpu/depthwise/flat.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/runtime/signals.h"
#include "convprim_cpu/weights/sums.h"

namespace convprim::CP_ISA {
namespace {

constexpr int kMostRunTaps = 9;
constexpr int64_t kFetchedVectors = 8;  // between two requests to the streams

// The sums of some taps over one plane. `y` has zeros between its rows.
template <int kTaps, class T>
__attribute__((noinline)) void sum_taps(int64_t count, const T* x, const FlatTap* taps, const T* y, int64_t vectors,
                                        T* totals, Streams next) {
  if constexpr (kTaps > 1) {
    if (count < kTaps) return sum_taps<kTaps - 1>(count, x, taps, y, vectors, totals, next);
  }
  Vector<T> sums[kTaps];
  const T* starts[kTaps];
  CP_UNROLL for (int t = 0; t < kTaps; ++t) sums[t] = Vector<T>{}, starts[t] = x + taps[t].offset;
  for (int64_t at = 0, taken; vectors > 0; vectors -= taken) {
    taken = lesser(vectors, kFetchedVectors);
    next.fetch(taken);
    for (const int64_t end = at + taken * kLanes<T>; at < end; at += kLanes<T>) {
      const Vector<T> gradient = load(y + at);
      CP_UNROLL for (int t = 0; t < kTaps; ++t) add_product_from(sums[t], starts[t] + at, gradient);
    }
  }
  add_lanes_of_each<kTaps>(sums, totals);
}

// Without the gaps, whose zeros would turn an Inf of x into NaN.
template <class T>
T sum_by_rows(const T* x, const T* y, const Box& box, int64_t pitch) {
  T total = 0;
  for (int64_t row = 0; row < box.at[1].count; ++row, x += pitch, y += pitch) {
    T sum = 0;
    for (int64_t column = 0; column < box.at[2].count; ++column) sum += x[column] * y[column];
    total += sum;
  }
  return total;
}

template <class T>
void sum_block(const WeightTask& task, const WeightBlock<T>& block, Range boxes) {
  block.clear();
  FlatPlanes<T> planes(task.conf, task.call, task.sweep, task.worker);
  const Tensor y = task.call.y();
  const int64_t pitch = planes.row_pitch, plane_pitch = planes.plane_pitch;
  T* const y_planes = task.buffer<T>(task.conf.y_patch);
  __builtin_memset(y_planes, 0, planes.most_planes * plane_pitch * sizeof(T));

  const auto add_planes = [&](const Box& box, int64_t sample, Range channels) {
    const int64_t vectors = planes.vectors(box), rows = box.at[1].count, width = box.at[2].count;
    checkpoint_before(channels.count * vectors * block.taps);
    planes.read(box, sample, channels);
    with_typed_data<T>(y, [&](auto* data) {
      for (int64_t i = 0; i < channels.count; ++i) {
        auto* from = data + Site{{sample, channels.first + i, 0, box.at[1].first, 0}}.offset_in(y);
        T* to = y_planes + i * plane_pitch;
        read_rows(Matrix{from, rows, width, y.stride[kHeight], y.stride[kWidth]}, to, pitch);
        store(to + rows * pitch, Vector<T>{});  // a taller box has been here
      }
    });
    const Streams next{planes.stream_after(box, sample, channels),
                       Stream::of(y, {{sample, channels.end(), 0, box.at[1].first, 0}}, kLanes<T>)};
    for (int64_t i = 0; i < channels.count; ++i) {
      const int64_t lane = channels.first + i - block.outputs.first;
      T* sums = block.panel(0, lane / kPanelWidth<T>) + lane % kPanelWidth<T>;
      const T *own_x = planes.plane(i), *own_y = y_planes + i * plane_pitch;
      for (int64_t first = 0, runs = ceil_div(block.taps, kMostRunTaps), taken; runs > 0; --runs, first += taken) {
        taken = runs == 1 ? block.taps - first : (block.taps - first) / runs;
        T totals[round_up(kMostRunTaps, kLanes<T>)];
        sum_taps<kMostRunTaps>(taken, own_x, planes.taps + first, own_y, vectors, totals, next.of_channel(i, !first));
        for (int64_t t = 0; t < taken; ++t, sums += block.width) {
          const bool is_sound = totals[t] == totals[t];
          *sums += is_sound ? totals[t] : sum_by_rows(own_x + planes.taps[first + t].offset, own_y, box, pitch);
        }
      }
    }
  };
  for (int64_t index = boxes.first; index < boxes.end(); ++index) {
    const Box box = task.boxes[index];
    for (int64_t sample = box.samples.first; sample < box.samples.end(); ++sample)
      for_each_block(block.outputs, planes.most_planes, [&](Range channels) { add_planes(box, sample, channels); });
  }
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, flat_weights, cp_boxed_conf, WeightSums<T>{sum_block<T>}, no_packing)

}  // namespace convprim::CP_ISA
