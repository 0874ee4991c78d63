#include "convprim_cpu/macro/replicate.h"

namespace convprim::CP_ISA {

template <class T>
void replicate(const Sweep& sweep, Range outputs, int64_t pixels, const Slabs<T>& plain, const Slabs<T>& lanes,
               int64_t input_pitch) {
  constexpr int64_t kPixelBlock = 64;
  for_each_block({0, pixels}, kPixelBlock, [&](Range block) {
    for_each_block(outputs, kLanes<T>, [&](Range own) {
      int32_t picks[kLanes<T>];
      for (int64_t lane = 0, in_group = own.first % sweep.outputs, pick = 0; lane < kLanes<T>; ++lane) {
        picks[lane] = int32_t(pick);
        if (lane + 1 < own.count && ++in_group == sweep.outputs) in_group = 0, pick += sweep.inputs;
      }
      const T* from =
          plain.data + block.first * plain.width + sweep.inputs_for(own).first - sweep.inputs_for(outputs).first;
      T* to = lanes.data + lanes.offset(own.first - outputs.first) + block.first * lanes.width;
      const int64_t inputs = sweep.inputs, from_pitch = plain.width, to_pitch = lanes.width;
      if constexpr (kMostShuffled > 1 && sizeof(T) == 4) {
        if (picks[kLanes<T> - 1] < kLanes<T>) {
          const Vector<int32_t> order = load(picks);
          for (int64_t i = 0; i < block.count; ++i, from += from_pitch, to += to_pitch) {
            // Each input's lanes are the next ones along.
            for (int64_t input = 0; input < inputs; ++input) {
              store(to + input * input_pitch, permute(load(from + input), order));
            }
          }
          return;
        }
      }
      for (int64_t i = 0; i < block.count * inputs; ++i) {
        const int64_t pixel = i / inputs, input = i % inputs;
        for (int lane = 0; lane < kLanes<T>; ++lane)
          to[pixel * to_pitch + input * input_pitch + lane] = from[pixel * from_pitch + input + picks[lane]];
      }
    });
  });
}

CP_FOR_REAL_TYPES(CP_INSTANTIATE, replicate)

}  // namespace convprim::CP_ISA
