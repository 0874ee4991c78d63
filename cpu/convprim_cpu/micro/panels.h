// Weights as the microkernel reads them: panels of [section][tap][step][vector].
#pragma once

#include "convprim_cpu/micro/microkernel.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/weights/filters.h"

namespace convprim::CP_ISA {

// With CP_BROADCAST and CP_LANEWISE, a step is an input, or a word of them, and a lane is an output. With CP_DOT, a
// lane is an input and a vector is an output. With CP_SHUFFLED and CP_REPEATED, a panel has one vector of outputs, and
// a step is `shuffle_factor` inputs. A section is a share of the inputs whose weights stay in the cache. A group's last
// panel has only the vectors that it needs, and spare lanes hold zeros.
template <class T>
struct Panels {
  int64_t groups, outputs, vector_outputs = kLanes<T>, shuffle_factor = 1, width, steps, taps, sections, word_values;

  Panels(const Sweep& sweep, const cp_boxed_conf& conf, int64_t taps)
      : groups(sweep.groups_in(conf.form)),
        outputs(sweep.groups * sweep.outputs / groups),
        width(conf.panel_width),
        steps(ceil_div(sweep.inputs, conf.word_values) / conf.sections),
        taps(taps),
        sections(conf.sections),
        word_values(conf.word_values) {
    if (conf.form == CP_DOT) vector_outputs = 1, steps = ceil_div(sweep.inputs, kLanes<T>);
    if (has_shuffled_panel(conf.form))
      shuffle_factor = conf.form == CP_SHUFFLED ? sweep.inputs : kTileVectors, steps /= shuffle_factor;
  }

  int64_t per_group() const { return ceil_div(outputs, width); }
  int64_t values() const { return offset_of(groups, 0); }

  struct Panel {
    int64_t group, offset, size;
    Range channels;  // counted through all groups
    int vectors;

    Range in_group(const Sweep& sweep) const { return {channels.first - group * sweep.outputs, channels.count}; }
  };
  Panel at(int64_t group, int64_t index) const {
    const Range channels = Range{group * outputs, outputs}.block(index, width);
    const int vectors = int(ceil_div(channels.count, vector_outputs) * shuffle_factor);
    const int64_t size = vectors * kLanes<T> * steps * taps * sections;
    return {.group = group, .offset = offset_of(group, index), .size = size, .channels = channels, .vectors = vectors};
  }
  Range channels(int64_t group, Range panels) const {
    return {group * outputs + panels.first * width, lesser(panels.count * width, outputs - panels.first * width)};
  }

  // Calls body(panel, inputs) on the threads. Where they outnumber the panels, each takes a slice of the `inputs`.
  template <class Body>
  void for_each_slice(int threads, int64_t inputs, int64_t least_inputs, const Body& body) const {
    const int64_t count = groups * per_group();
    const int64_t slices = greater<int64_t>(1, lesser(threads / count, inputs / least_inputs));
    parallel_for(threads, count * slices, [&](int64_t task, int) {
      const int64_t index = task / slices;
      body(at(index / per_group(), index % per_group()), Range{0, inputs}.part(task % slices, slices));
    });
  }

  // Calls body(box, groups, panels of each, worker) for the tasks of a forward or backward-data pass.
  template <class Body>
  void for_each_task(const Sweep& sweep, const cp_boxed_conf& conf, const Body& body) const {
    const BoxGrid boxes{sweep.batch, sweep.out_size, conf.box};
    const Range all_groups{0, groups}, all_panels{0, per_group()};
    const int64_t panel_block = ceil_div(conf.output_block, width), panel_blocks = all_panels.blocks(panel_block);
    const int64_t blocks = all_groups.blocks(conf.group_block) * panel_blocks;
    parallel_for(conf.threads, boxes.count() * blocks, [&](int64_t task, int worker) {
      body(boxes[task / blocks], all_groups.block(task % blocks / panel_blocks, conf.group_block),
           all_panels.block(task % panel_blocks, panel_block), worker);
    });
  }

 private:
  int64_t offset_of(int64_t group, int64_t index) const {
    const int64_t vectors =
        (group * round_up(outputs, vector_outputs) + index * width) / vector_outputs * shuffle_factor;
    return vectors * kLanes<T> * steps * taps * sections;
  }
};

// Words of four bytes keep their zero point, and the sums of their weights, [tap][output], follow the last panel.
template <class T>
void pack_panels(const cp_boxed_conf& conf, const cp_problem& problem, const Tensor& weights, T* packed);

// These `inputs`, or words of them, counted within it, of one section of a panel of CP_BROADCAST or CP_REPEATED, before
// any shuffle.
template <class T>
void pack_section(const Sweep& sweep, const Tensor& weights, const Panels<T>& panels,
                  const typename Panels<T>::Panel& panel, int64_t section, Range inputs, T* cells);

// The call's packed weights, or its plain ones packed into scratch.
template <class T>
const T* packed_weights(const cp_boxed_conf& conf, const Call& call,
                        void (*pack)(const cp_boxed_conf&, const cp_problem&, const Tensor&, T*)) {
  if (call.packed) return static_cast<const T*>(call.data[CP_WEIGHTS]);
  pack(conf, call.problem, call.tensor(CP_WEIGHTS), call.region<T>(conf.weights));
  return call.region<T>(conf.weights);
}

}  // namespace convprim::CP_ISA
