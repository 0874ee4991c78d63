// The tasks of forward and backward-data under walks and runs across.
#include "convprim_cpu/depthwise/across.h"
#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/runtime/kernel.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
void run(cp_boxed_conf conf, const Call& call) {
  const Sweep sweep(call.problem);
  const Tensor image = sweep.image(call);
  const Panels<T> panels(sweep, conf, sweep.tap_count);
  const T* weights = packed_weights<T>(conf, call, pack_panels<T>);
  conf.bfloat16_in_place &= sweep.has_adjacent_inputs(image);  // since walks that store bfloat16 also read it
  const Results<T> results(call, sweep, conf);
  panels.for_each_task(sweep, conf, [&](const Box& box, Range, Range own_panels, int worker) {
    const Range channels = panels.channels(0, own_panels);
    Source source(sweep, image);
    const Pitches out = results.pitches(box);
    if constexpr (kSame<T, float>) {
      if (const Target<T> target = results.target(box, channels, nullptr, channels.first); target.narrows) {
        const auto* bits = reinterpret_cast<const Bfloat16Bits*>(image.data) + channels.first;
        return walk_image<T, Bfloat16Bits>(sweep, conf, source, box, out,
                                           {bits, weights + channels.first * sweep.tap_count, channels.count, target});
      }
    }
    const T* pixels = reinterpret_cast<const T*>(image.data) + channels.first;
    if (conf.copy != CP_IN_PLACE || !sweep.has_adjacent_inputs(image)) {
      const Patch patch(sweep, box, conf.copy, conf.has_strips);
      const Slabs<T> copy{call.region<T>(conf.patch, worker), conf.patch_pitch, 0};
      gather(image, patch, channels, copy);
      pixels = copy.data, source = {patch, copy.width, conf.has_strips};
    }
    T* buffer = call.region<T>(conf.staged, worker);
    for_each_block(channels, conf.staged_panels * panels.width, [&](Range staged) {
      const ImageChannels<T> own{pixels + staged.first - channels.first, weights + staged.first * sweep.tap_count,
                                 staged.count, results.target(box, staged, buffer, staged.first)};
      if (conf.run_pixels) {
        across_image<T>(sweep.axes[conf.run_axis], conf.run_pixels).run(sweep, conf, source, box, out, own);
      } else {
        walk_image(sweep, conf, source, box, out, own);
      }
      results.flush(box, staged, buffer);
    });
  });
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, depthwise_image, cp_boxed_conf, run<T>, pack_panels<T>)

}  // namespace convprim::CP_ISA
