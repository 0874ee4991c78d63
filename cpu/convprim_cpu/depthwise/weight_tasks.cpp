// The tasks of backward-weights under walks and runs across.
#include "convprim_cpu/depthwise/across.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/weights/sums.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void add_box(const WeightTask& task, const WeightBlock<T>& block, const Box& box) {
  checkpoint();
  const cp_boxed_conf& conf = task.conf;
  const Sweep& sweep = task.sweep;
  const Range channels = block.outputs;
  const Tensor image = task.call.x(), gradient = task.call.y();
  const int64_t first_y = box.corner(channels.first).offset_in(gradient);
  Source source(sweep, image);
  Pitches y_pitches = Pitches::of(gradient);
  if constexpr (kSame<T, float>) {
    if (conf.bfloat16_in_place && image.stride[kChannel] == 1 && gradient.stride[kChannel] == 1) {
      const auto bits = [&](const Tensor& tensor, int64_t offset) {
        return Slabs{reinterpret_cast<Bfloat16Bits*>(tensor.data) + offset, block.width, block.width};
      };
      return walk_weights<T, Bfloat16Bits>(
          sweep, conf, source, box, y_pitches,
          {bits(image, channels.first), bits(gradient, first_y), channels.count, block.sums});
    }
  }
  const auto in_place = [&](const Tensor& tensor, int64_t offset) {
    T* const data = has_adjacent_channels<T>(tensor) ? reinterpret_cast<T*>(tensor.data) + offset : nullptr;
    return Slabs<T>{data, block.width, block.width};
  };
  const auto copied = [&](const Tensor& tensor, const Patch& patch, cp_region region) {
    const auto slabs = Slabs<T>::of(task.buffer<T>(region), patch.pixels(), block.width);
    return gather(tensor, patch, channels, slabs), slabs;
  };
  Slabs<T> x = in_place(image, channels.first), y = in_place(gradient, first_y);
  if (!x.data || sweep.padding_mode != CP_ZEROS) {
    const Patch patch(sweep, box, conf.copy, conf.has_strips);
    x = copied(image, patch, conf.patch), source = {patch, block.width, conf.has_strips};
  }
  if (!y.data) y = copied(gradient, {box, sweep.out_size}, conf.y_patch), y_pitches = Pitches::dense(box, block.width);

  const WeightChannels<T> own{x, y, channels.count, block.sums};
  if (!conf.run_pixels) return walk_weights(sweep, conf, source, box, y_pitches, own);
  across_weights<T>(sweep.axes[conf.run_axis], conf.run_pixels).run(sweep, conf, source, box, y_pitches, own);
}

template <class T>
void sum_block(const WeightTask& task, const WeightBlock<T>& block, Range boxes) {
  block.clear();
  for (int64_t i = boxes.first; i < boxes.end(); ++i) add_box(task, block, task.boxes[i]);
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, depthwise_weights, cp_boxed_conf, WeightSums<T>{sum_block<T>}, no_packing)

}  // namespace convprim::CP_ISA
