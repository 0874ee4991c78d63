#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/weights/zero_points.h"

namespace convprim::CP_ISA {
namespace {

Tensor filter_of(const Sweep& sweep, const Tensor& weights, int64_t channel) {
  return from_index(sweep.filters(weights, channel / sweep.outputs), kSample, channel % sweep.outputs);
}

// Calls body(tap, input, output in the panel, weight). It serves the forms that have few weights.
template <class T, class Body>
void for_each_weight(const Sweep& sweep, const Tensor& weights, Range channels, const Body& body) {
  for (int64_t output = 0; output < channels.count; ++output) {
    const Tensor filter = filter_of(sweep, weights, channels.first + output);
    with_typed_data<T>(filter, [&](const auto* data) {
      Site tap{};
      for (int64_t t = 0; t < sweep.tap_count; ++t, tap.advance(1, sweep.taps)) {
        const auto* line = data + tap.offset_in(filter);
        for (int64_t input = 0; input < sweep.inputs; ++input)
          body(t, input, output, T(line[input * filter.stride[kChannel]]));
      }
    });
  }
}

using IntegerPanel = Panels<Integer>::Panel;
constexpr int64_t kLinedUpWords = 128;

// Lines up these `words` of one filter, which are counted through its taps.
template <class Value>
void line_up(const Sweep& sweep, const Tensor& filter, int64_t tap_steps, Range words, Value zero_point, void* to) {
  constexpr int64_t kValues = sizeof(Integer) / sizeof(Value);
  Value line[kLinedUpWords * kValues] = {};
  with_typed_data<Integer>(filter, [&](const auto* data) {
    for_each_tap(words, tap_steps, sweep.taps, [&](Site tap, Range own) {
      tap.at[kChannel] *= kValues;
      const int64_t count = lesser(own.count * kValues, sweep.inputs - tap.at[kChannel]);
      Value* values = line + (own.first - words.first) * kValues;
      hide(values);  // or GCC warns of the copy's code for runs longer than the line
      copy_run(data + tap.offset_in(filter), filter.stride[kChannel], values, 1, count);
      for (int64_t i = 0; zero_point && i < count; ++i) values[i] -= zero_point;
    });
  });
  __builtin_memcpy(to, line, sizeof line);
}

template <class Value>
void pack_words(const cp_quant& quant, const Sweep& sweep, const Tensor& weights, const Panels<Integer>& panels,
                const IntegerPanel& panel, Integer* cells) {
  float lines[kPanelWidth<Integer>][kLinedUpWords];  // only floats transpose quickly
  for_each_block({0, panels.taps * panels.steps}, kLinedUpWords, [&](Range words) {
    for (int64_t i = 0; i < panel.channels.count; ++i) {
      const int64_t channel = panel.channels.first + i;
      const Value zero_point = Value(sizeof(Value) > 1 ? weights_zero_point(quant, channel) : 0);
      line_up(sweep, filter_of(sweep, weights, channel), panels.steps, words, zero_point, lines[i]);
    }
    const int64_t width = panel.vectors * kLanes<Integer>, outputs = panel.channels.count;
    copy_matrix(Matrix{lines[0], words.count, outputs, 1, kLinedUpWords},
                Matrix{reinterpret_cast<float*>(cells) + words.first * width, words.count, outputs, width, 1});
  });
}

void sum_taps(const Panels<Integer>& panels, const IntegerPanel& panel, Integer* packed) {
  const Integer* words = packed + panel.offset;
  for (int64_t tap = 0; tap < panels.taps; ++tap) {
    Vector<Integer> sums[kTileVectors] = {}, bytes;
    for (int64_t step = 0; step < panels.steps; ++step) {
      for (int v = 0; v < panel.vectors; ++v, words += kLanes<Integer>) {
        __builtin_memcpy(&bytes, words, sizeof bytes);  // since they were stored as floats
        CP_UNROLL for (int i = 0; i < 4; ++i, bytes <<= 8) sums[v] += Vector<Integer>(Vector<int32_t>(bytes) >> 24);
      }
    }
    Integer* own = packed + panels.values() + tap * panels.groups * panels.outputs + panel.channels.first;
    __builtin_memcpy(own, sums, panel.channels.count * sizeof(Integer));
  }
}

// Adjacent inputs of bfloat16 are words already, and move as floats. The data is null for any others.
Tensor as_words(const Sweep& sweep, Tensor filters) {
  bool has_words = filters.dtype == CP_BFLOAT16 && filters.stride[kChannel] == 1 && sweep.inputs % 2 == 0 &&
                   reinterpret_cast<uintptr_t>(filters.data) % sizeof(float) == 0;
  for (int axis = 0; axis < 5; ++axis) {
    if (axis != kChannel) has_words &= filters.stride[axis] % 2 == 0, filters.stride[axis] /= 2;
  }
  return plain_tensor(has_words ? filters.data : nullptr, CP_FLOAT32, filters.stride);
}

// For floats that need no rounding.
void pair_up_upper_halves(const float* lows, const float* highs, float* words, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<float>)
    store(words + i, Vector<float>(Vector<uint32_t>(load(lows + i)) >> 16 | Vector<uint32_t>(load(highs + i))));
}

// By way of floats, a few taps and steps at a time.
template <class T>
void pack_pairs(const Sweep& sweep, const Tensor& filters, Range outputs, Range steps, T* cells, int64_t tap_pitch,
                int64_t width) {
  constexpr int64_t kTaps = 9, kSteps = kTransposedSide, kTapPitch = 2 * kSteps * kPanelWidth<T>;
  T plain[kTaps * kTapPitch];
  for_each_block(steps, kSteps, [&](Range own) {
    const Range inputs{2 * own.first, lesser(2 * own.count, sweep.inputs - 2 * own.first)};
    for_each_block({0, sweep.tap_count}, kTaps, [&](Range taps) {
      if (outputs.count < width || inputs.count % 2) __builtin_memset(plain, 0, taps.count * kTapPitch * sizeof(T));
      copy_filters(sweep, filters, outputs, inputs, taps, plain - taps.first * kTapPitch, kTapPitch, width);
      for (int64_t tap = 0; tap < taps.count; ++tap) {
        T* words = cells + (taps.first + tap) * tap_pitch + (own.first - steps.first) * width;
        const T* lows = plain + tap * kTapPitch;
        for (int64_t step = 0; step < own.count; ++step, lows += 2 * width, words += width)
          filters.dtype == CP_BFLOAT16 ? pair_up_upper_halves(lows, lows + width, words, width)
                                       : pair_up(lows, lows + width, 1, words, width);
      }
    });
  });
}

}  // namespace

template <class T>
void pack_section(const Sweep& sweep, const Tensor& weights, const Panels<T>& panels,
                  const typename Panels<T>::Panel& panel, int64_t section, Range inputs, T* cells) {
  const int64_t width = panel.vectors * kLanes<T>, input_pitch = width / panels.shuffle_factor;
  const int64_t tap_pitch = panels.steps * width;
  cells += inputs.first * input_pitch;
  inputs.first += section * panels.steps * panels.shuffle_factor;
  const Range outputs = panel.in_group(sweep);
  const Tensor plain = sweep.filters(weights, panel.group);
  const Tensor filters = panels.word_values == 2 ? as_words(sweep, plain) : plain;
  if constexpr (kSame<T, float>) {
    if (!filters.data) return pack_pairs(sweep, plain, outputs, inputs, cells, tap_pitch, width);
  }
  for (int64_t tap = 0; panel.channels.count < input_pitch && tap < panels.taps; ++tap)
    __builtin_memset(cells + tap * tap_pitch, 0, inputs.count * input_pitch * sizeof(T));
  copy_filters(sweep, filters, outputs, inputs, {0, sweep.tap_count}, cells, tap_pitch, input_pitch);
}

template <class T>
void pack_panels(const cp_boxed_conf& conf, const cp_problem& problem, const Tensor& weights, T* packed) {
  const Sweep sweep(problem);
  const Panels<T> panels(sweep, conf, sweep.tap_count);
  const int64_t section_inputs = ceil_div(sweep.inputs, conf.word_values) / panels.sections;
  // The other forms, and integers, are packed a whole panel at a time.
  const int64_t least_inputs = !kIsInteger<T> && conf.form == CP_BROADCAST ? kTransposedSide : section_inputs;
  panels.for_each_slice(conf.threads, section_inputs, least_inputs, [&](const auto& panel, Range inputs) {
    const int64_t width = panel.vectors * kLanes<T>, tap_pitch = panels.steps * width;
    T* cells = packed + panel.offset;
    const int64_t input_pitch = width / panels.shuffle_factor;
    const bool has_one_group = conf.form == CP_BROADCAST || conf.form == CP_REPEATED;
    if (kIsInteger<T> || !has_one_group) __builtin_memset(cells, 0, panel.size * sizeof(T));
    if constexpr (kIsInteger<T>) {
      const auto pack = conf.word_values == 4   ? pack_words<uint8_t>
                        : conf.word_values == 2 ? pack_words<uint16_t>
                                                : pack_words<Integer>;
      pack(problem.quant, sweep, weights, panels, panel, cells);
      if (conf.word_values == 4) sum_taps(panels, panel, packed);
    } else if (has_one_group) {
      for (int64_t section = 0; section < panels.sections; ++section)
        pack_section(sweep, weights, panels, panel, section, inputs, cells + section * panels.taps * tap_pitch);
    } else if (conf.form == CP_LANEWISE && sweep.inputs * sweep.outputs == 1) {
      Tensor filters = sweep.filters(weights, 0);
      filters.stride[0] = weights.stride[0];  // as if all were one group's
      copy_filters(sweep, filters, panel.channels, inputs, {0, sweep.tap_count}, cells, tap_pitch, input_pitch);
    } else {
      for_each_weight<T>(sweep, weights, panel.channels, [&](int64_t tap, int64_t input, int64_t output, T weight) {
        const int64_t in_tap = conf.form == CP_DOT ? input / kLanes<T> * width + output * kLanes<T> + input % kLanes<T>
                                                   : input * input_pitch + output;
        cells[tap * tap_pitch + in_tap] = weight;
      });
    }
    if (panels.shuffle_factor > 1)
      rearrange(Order::kShuffled, cells, panel.size, input_pitch, int(panels.shuffle_factor));
  });
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, pack_section)
CP_FOR_REAL_TYPES(CP_INSTANTIATE, pack_panels)

}  // namespace convprim::CP_ISA
