// Backward-weights of cpu:depthwise for the filters that nine_taps.h takes.
#include "convprim_cpu/depthwise/nine_taps.h"
#include "convprim_cpu/runtime/signals.h"
#include "convprim_cpu/tasks/boxed.h"
#include "convprim_cpu/tasks/weight_sums.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void add_nine_taps(const cp_cpu_plan& plan, const Call& call, const WeightBlock<T>& block, const Box& box, int worker) {
  const cp_boxed_conf& conf = plan.boxed;
  checkpoint();
  const Sweep sweep(plan.problem);
  const Range channels = block.outputs;
  const auto in_place = [&](const Tensor& tensor, int64_t offset) {
    const bool has_vectors = has_adjacent_channels<T>(tensor) && channels.count % kLanes<T> == 0;
    return Slabs<T>{has_vectors ? reinterpret_cast<T*>(tensor.data) + offset : nullptr, block.width, block.width};
  };
  const auto copied = [&](const Tensor& tensor, const Patch& patch, cp_region region) {
    const auto slabs = Slabs<T>::of(call.region<T>(region, worker, plan.threads), patch.pixels(), block.width);
    return gather(tensor, patch, channels, slabs), slabs;
  };
  Slabs<T> x = in_place(call.x(), channels.first),
           y = in_place(call.y(), box.corner(channels.first).offset_in(call.y()));
  Source source(sweep, call.x());
  Pitches y_pitches = Pitches::of(call.y());
  if (!x.data || sweep.padding_mode != CP_ZEROS) {
    const Patch patch(sweep, box, CP_PADDED, conf.has_strips);
    x = copied(call.x(), patch, conf.patch), source = {patch, block.width, conf.has_strips};
  }
  if (!y.data) y = copied(call.y(), {box, sweep.out_size}, conf.y_patch), y_pitches = Pitches::dense(box, block.width);

  for_each_block({0, channels.count}, kMostWalks * kLanes<T>, [&](Range own) {
    GradientLanes<T> lanes[kMostWalks];
    int64_t count = 0;
    for (int64_t first = own.first; first < own.end(); first += kLanes<T>) {
      lanes[count++] = {x.data + x.offset(first), y.data + y.offset(first),
                        block.panel(0, first / block.width) + first % block.width, block.width};
    }
    sum_nine_taps(sweep, box, source, y_pitches, lanes, count);
  });
}

template <class T>
void sum_block(const cp_cpu_plan& plan, const Call& call, const WeightBlock<T>& block, Range boxes, int worker) {
  const BoxGrid grid{plan.problem.geometry.batch, plan.problem.geometry.y_size, plan.boxed.box};
  __builtin_memset(block.sums, 0, block.panels() * block.taps * block.width * sizeof(T));
  for (int64_t i = boxes.first; i < boxes.end(); ++i) add_nine_taps(plan, call, block, grid[i], worker);
}

}  // namespace

template <class T>
void nine_tap_weights(const cp_cpu_plan& plan, const Call& call) {
  sum_weights<T>(plan, call, sum_block<T>);
}

#define INSTANTIATE(T) template void nine_tap_weights<T>(const cp_cpu_plan&, const Call&);
CP_FOR_FLOAT_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
