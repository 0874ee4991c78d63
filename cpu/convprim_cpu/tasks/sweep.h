// The window that a pass slides over its image.
#pragma once

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/tasks/box.h"
#include "convprim_cpu/tasks/conf.h"

namespace convprim::CP_ISA {

// Whether the outputs of all groups lie along the lanes, as if they were one group's.
constexpr bool is_thin(cp_form form) { return form == CP_LANEWISE || form == CP_SHUFFLED; }

// Tap t of result r reads pixel (r * step - pad + t * gap) / phases, if that is a whole number.
struct WindowAxis {
  int64_t step, phases, pad, gap, taps;
  Range kept;  // the part of the image that is not cropped
};

// Forward, or backward-data with its filters reversed. Backward-weights slides over x as forward does.
struct Sweep {
  bool backward;
  int64_t batch, groups, inputs, outputs, tap_count;
  const int64_t *image_size, *out_size, *taps;
  cp_padding_mode padding_mode;
  WindowAxis axes[3];

  explicit Sweep(const cp_problem& problem) : backward(problem.pass == CP_BACKWARD_DATA) {
    const cp_geometry& g = problem.geometry;
    batch = g.batch, groups = g.groups, taps = g.taps, tap_count = volume(taps), padding_mode = g.padding_mode;
    inputs = backward ? g.y_channels : g.x_channels, image_size = backward ? g.y_size : g.x_size;
    outputs = backward ? g.x_channels : g.y_channels, out_size = backward ? g.x_size : g.y_size;
    for (int i = 0; i < 3; ++i) {
      WindowAxis& axis = axes[i];
      axis.step = backward ? 1 : g.stride[i], axis.phases = backward ? g.stride[i] : 1;
      axis.gap = g.dilation[i], axis.taps = taps[i];
      axis.pad = backward ? (taps[i] - 1) * g.dilation[i] - g.pad[i] : g.pad[i];
      axis.kept = backward ? Range{0, g.y_size[i]} : Range{g.kept_first[i], g.kept_size[i]};
    }
  }

  Tensor image(const Call& call) const { return backward ? call.y() : call.x(); }
  Tensor out(const Call& call) const { return backward ? call.x() : call.y(); }

  int64_t groups_in(cp_form form) const { return is_thin(form) ? 1 : groups; }

  // A lone channel's stride is 0.
  bool has_adjacent_inputs(const Tensor& image) const { return image.stride[kChannel] == 1 || groups * inputs == 1; }

  // The channels that these outputs read. Both are counted through all groups.
  Range inputs_for(Range channels) const {
    const int64_t first_group = channels.first / outputs;
    return {first_group * inputs, (ceil_div(channels.end(), outputs) - first_group) * inputs};
  }

  // One group's weights, with the outputs on axis 0 and the inputs on axis 1.
  Tensor filters(const Tensor& weights, int64_t group) const {
    Tensor own = from_index(weights, kSample, group * (backward ? inputs : outputs));
    if (!backward) return own;
    own.stride[0] = weights.stride[1], own.stride[1] = weights.stride[0];
    for (int i = 0; i < 3; ++i) {
      own = from_index(own, Axis(kDepth + i), taps[i] - 1);
      own.stride[kDepth + i] *= -1;
    }
    return own;
  }
};

}  // namespace convprim::CP_ISA
