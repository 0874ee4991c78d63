// Weights as the microkernel reads them: panels of [section][tap][step][vector].
#pragma once

#include "convprim_cpu/micro/microkernel.h"
#include "convprim_cpu/tasks/box.h"

namespace convprim::CP_ISA {

// With CP_BROADCAST and CP_LANEWISE, a step is an input, or a word of them, and a lane is an output. With CP_DOT, a
// lane is an input and a vector is an output. With CP_CROSSED and CP_REPEATED, a panel has one vector of outputs, and a
// step is `crossings` inputs. A section is a share of the inputs whose weights stay in the cache. A group's last panel
// has only the vectors that it needs, and spare lanes hold zeros.
template <class T>
struct Panels {
  int64_t groups, outputs, vector_outputs = kLanes<T>, crossings = 1, width = kPanelWidth<T>, steps, taps, sections;

  Panels(const Sweep& sweep, const cp_boxed_conf& conf, int64_t taps)
      : groups(is_thin(conf.form) ? 1 : sweep.groups),
        outputs(sweep.groups * sweep.outputs / groups),
        steps(ceil_div(sweep.inputs, conf.word_values) / conf.sections),
        taps(taps),
        sections(conf.sections) {
    if (conf.form == CP_DOT) vector_outputs = 1, width = kDotVectors, steps = ceil_div(sweep.inputs, kLanes<T>);
    if (conf.form == CP_CROSSED || conf.form == CP_REPEATED)
      crossings = conf.form == CP_CROSSED ? sweep.inputs : kTileVectors, width = kLanes<T>, steps /= crossings;
  }

  int64_t per_group() const { return ceil_div(outputs, width); }
  bool fills_vectors() const { return vector_outputs > 1 && outputs % vector_outputs == 0; }
  int64_t values() const { return offset_of(groups, 0); }

  struct Panel {
    int64_t group, offset, size;
    Range channels;  // counted through all groups
    int vectors;
  };
  Panel at(int64_t group, int64_t index) const {
    const Range channels = Range{group * outputs, outputs}.block(index, width);
    const int vectors = int(ceil_div(channels.count, vector_outputs) * crossings);
    return {group, offset_of(group, index), vectors * kLanes<T> * steps * taps * sections, channels, vectors};
  }

 private:
  int64_t offset_of(int64_t group, int64_t index) const {
    const int64_t vectors = (group * round_up(outputs, vector_outputs) + index * width) / vector_outputs * crossings;
    return vectors * kLanes<T> * steps * taps * sections;
  }
};

// Words of four bytes keep their zero point, and each output's sum follows the last panel.
template <class T>
void pack_panels(const cp_cpu_plan& plan, const Tensor& weights, T* packed);

// The call's packed weights, or its plain ones packed into scratch.
template <class T>
const T* packed_weights(const cp_cpu_plan& plan, const Call& call,
                        void (*pack)(const cp_cpu_plan&, const Tensor&, T*)) {
  if (call.packed) return static_cast<const T*>(call.data[CP_WEIGHTS]);
  pack(plan, call.tensor(CP_WEIGHTS), call.region<T>(plan.boxed.weights));
  return call.region<T>(plan.boxed.weights);
}

// Copies some of one group's filters to [tap][input][output]. `outputs` and `inputs` count within the group.
template <class T>
void copy_filters(const Sweep& sweep, const Tensor& filters, Range outputs, Range inputs, T* cells, int64_t tap_pitch,
                  int64_t input_pitch);

}  // namespace convprim::CP_ISA
