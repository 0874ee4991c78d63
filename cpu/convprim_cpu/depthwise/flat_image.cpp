// Forward and backward-data over flat planes.
#include "convprim_cpu/depthwise/flat.h"
#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/micro/panels.h"
#include "convprim_cpu/runtime/kernel.h"

namespace convprim::CP_ISA {
namespace {

constexpr int kMostRunVectors = 8;

template <class T>
struct FlatFilter {
  const FlatTap *taps, *end;
  const T* weights;
  int64_t tap_pitch;
  T bias;
};

// `vectors` is at most kVectors.
template <int kVectors, class T>
CP_INLINE void convolve_run(int64_t vectors, const T* pixels, const FlatFilter<T>& filter, T* results) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return convolve_run<kVectors - 1>(vectors, pixels, filter, results);
  }
  Vector<T> sums[kVectors];
  CP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = Vector<T>{};
  for (const FlatTap* tap = filter.taps; tap < filter.end; ++tap) {
    const Vector<T> weight = broadcast(filter.weights[tap->index * filter.tap_pitch]);
    const T* first = pixels + tap->offset;
    hide(first);
    CP_UNROLL for (int v = 0; v < kVectors; ++v) add_product_from(sums[v], first + v * kLanes<T>, weight);
  }
  CP_UNROLL for (int v = 0; v < kVectors; ++v) store(results + v * kLanes<T>, sums[v] + filter.bias);
}

template <class T>
__attribute__((noinline)) void convolve_plane(const T* pixels, const FlatFilter<T> filter, T* results, int64_t vectors,
                                              Streams next) {
  for (int64_t taken; vectors > 0; vectors -= taken, pixels += taken * kLanes<T>, results += taken * kLanes<T>) {
    taken = next_share(vectors, kMostRunVectors);
    next.fetch(taken);
    convolve_run<kMostRunVectors>(taken, pixels, filter, results);
  }
}

template <class T>
void flat_image(const cp_boxed_conf& conf, const Call& call) {
  const Sweep sweep(call.problem);
  const Panels<T> panels(sweep, conf, sweep.tap_count);
  const T* weights = packed_weights<T>(conf, call, pack_panels<T>);
  Epilogue epilogue(call, sweep.out(call));
  const auto chain = UsualChain<T>::of(call, call.region<T>(conf.tables), epilogue, sweep, false);
  epilogue.skip(chain.steps());
  const Tensor& out = epilogue.out();
  const int64_t row_phases = sweep.axes[1].phases, phases = sweep.axes[2].phases, width = sweep.out_size[2];
  panels.for_each_task(sweep, conf, [&](const Box& box, Range, Range own_panels, int worker) {
    FlatPlanes<T> planes(conf, call, sweep, worker);
    const int64_t vectors = planes.vectors(box), length = vectors * kLanes<T>, pitch = phases * planes.row_pitch;
    T* const results = call.region<T>(conf.staged, worker);
    T* const apart = call.region<T>(conf.products, worker);

    const auto convolve = [&](int64_t sample, Range channels, int64_t row_phase) {
      const Streams next{
          planes.stream_after(box, sample, channels),
          Stream::of(out, {{sample, channels.first, 0, box.at[1].first, 0}}, row_phases * phases * kLanes<T>)};
      for (int64_t i = 0; i < channels.count; ++i) {
        const int64_t channel = channels.first + i;
        const auto panel = panels.at(0, channel / kPanelWidth<T>);
        for (int64_t phase = 0; phase < phases; ++phase) {
          const Range taps = planes.taps_of_phase[row_phase][phase];
          const FlatFilter<T> filter{planes.taps + taps.first, planes.taps + taps.end(),
                                     weights + panel.offset + channel % kPanelWidth<T>, panel.vectors * kLanes<T>,
                                     chain.bias ? chain.bias[channel] : T(0)};
          convolve_plane(planes.plane(i), filter,
                         (phases == 1 ? results : apart) + (phase * channels.count + i) * length, vectors,
                         next.of_channel(i, row_phase + phase == 0));
        }
      }
      if (phases == 2) interleave(apart, apart + channels.count * length, results, channels.count * length);
      if (chain.activation)
        apply_unary(Matrix<T>::dense(results, 1, phases * channels.count * length, true), *chain.activation);
    };
    const auto write = [&](auto* data, int64_t sample, Range channels, int64_t row_phase) {
      const int64_t rows = ceil_div(box.at[1].count - row_phase, row_phases);
      for (int64_t i = 0; i < channels.count; ++i) {
        const Site site{{sample, channels.first + i, 0, box.at[1].first + row_phase, 0}};
        T* const from = results + i * phases * length;
        if (epilogue.only_stores()) {
          write_rows(
              from, pitch,
              Matrix{data + site.offset_in(out), rows, width, row_phases * out.stride[kHeight], out.stride[kWidth]});
        } else {
          epilogue.finish_row(Matrix{from, width, rows, 1, pitch}, site, kHeight, row_phases);
        }
      }
    };
    for (int64_t sample = box.samples.first; sample < box.samples.end(); ++sample) {
      for_each_block(panels.channels(0, own_panels), planes.most_planes, [&](Range channels) {
        checkpoint_before(channels.count * vectors * sweep.tap_count);
        planes.read(box, sample, channels);
        for (int64_t row_phase = 0; row_phase < row_phases; ++row_phase) {
          convolve(sample, channels, row_phase);
          with_typed_data<T>(out, [&](auto* data) { write(data, sample, channels, row_phase); });
        }
      });
    }
  });
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, flat_image, cp_boxed_conf, flat_image<T>, pack_panels<T>)

}  // namespace convprim::CP_ISA
