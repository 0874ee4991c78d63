// Backward-weights of cpu:rows.
#include "convprim_cpu/rows/planes.h"
#include "convprim_cpu/rows/row_products.h"
#include "convprim_cpu/runtime/signals.h"
#include "convprim_cpu/tasks/boxed.h"
#include "convprim_cpu/tasks/weight_sums.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void sum_block(const cp_cpu_plan& plan, const Call& call, const WeightBlock<T>& block, Range boxes, int worker) {
  const cp_boxed_conf& conf = plan.boxed;
  const Sweep sweep(plan.problem);
  const int64_t group = block.groups.first, inputs = block.inputs.count;
  __builtin_memset(block.sums, 0, block.outputs.count * block.taps * inputs * sizeof(T));
  for (int64_t index = boxes.first; index < boxes.end(); ++index) {
    const Box box = BoxGrid{sweep.batch, sweep.out_size, conf.box}[index];
    const Planes<T> x(sweep, conf, call.x(), box, {group * sweep.inputs + block.inputs.first, inputs},
                      call.region<T>(conf.patch, worker, plan.threads));
    Patch pixels(box, sweep.out_size);
    const int64_t width = pixels.axes[2].length = round_up(box.at[2].count, kShortRun * kLanes<T>);
    const auto y = Slabs<T>::of(call.region<T>(conf.y_patch, worker, plan.threads), pixels.pixels(), 1);
    for_each_block({0, block.outputs.count}, conf.staged_panels, [&](Range outputs) {
      gather(call.y(), pixels, {group * sweep.outputs + block.outputs.first + outputs.first, outputs.count}, y);
      for (int64_t i = 0; i < outputs.count * inputs; ++i) {
        checkpoint_before(i % 64 ? box.pixels() * block.taps : box.pixels() * block.taps * 64);
        const int64_t output = i / inputs, input = i % inputs;
        const T *x_plane = x.slabs.data + input * x.slabs.pitch, *y_plane = y.data + output * y.pitch;
        RowProducts<T>{box, sweep.taps, x.pitches, x_plane, y_plane, width}.add_to(
            block.panel(0, outputs.first + output) + input, inputs);
      }
    });
  }
}

}  // namespace

template <class T>
void rows_weights(const cp_cpu_plan& plan, const Call& call) {
  sum_weights<T>(plan, call, sum_block<T>);
}

#define INSTANTIATE(T) template void rows_weights<T>(const cp_cpu_plan&, const Call&);
CP_FOR_FLOAT_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
