// A complex problem as a real one with twice the channels, where each weight is a 2 x 2 matrix.
#include "convprim_cpu/recast/inner.h"

namespace convprim::CP_ISA {
namespace {

// Calls body(weight, upper row of its matrix, lower row). `matrices` is [2 k][tap][2 c].
template <class T, class Body>
void for_each_weight(const cp_recast_conf& conf, const cp_geometry& g, const Tensor& weights, void* matrices,
                     const Body& body) {
  const int64_t taps = volume(g.taps), pitch = 2 * taps * g.x_channels;
  parallel_for(conf.threads, g.groups * g.y_channels, [&](int64_t filter, int) {
    auto* upper = static_cast<decltype(T::real)*>(matrices) + 2 * filter * pitch;
    for (int64_t tap = filter * taps; tap < (filter + 1) * taps; ++tap) {
      T* line = reinterpret_cast<T*>(weights.data) + Site::of_pixel(tap, g.taps).offset_in(weights);
      for (int64_t c = 0; c < g.x_channels; ++c, upper += 2)
        body(line[c * weights.stride[kChannel]], upper, upper + pitch);
    }
  });
}

// Backward-data transposes the matrices, which conjugates.
template <class T>
void expand(const cp_recast_conf& conf, const cp_problem& problem, const Tensor& weights, void* matrices) {
  const bool negates = weights.conjugated != (problem.pass == CP_BACKWARD_DATA);
  for_each_weight<T>(conf, problem.geometry, weights, matrices, [&](const T& weight, auto* upper, auto* lower) {
    upper[0] = lower[1] = weight.real;
    upper[1] = -(lower[0] = negates ? -weight.imaginary : weight.imaginary);
  });
}

template <class T>
void contract(const cp_recast_conf& conf, const Call& call, void* matrices) {
  const cp_problem& problem = call.problem;
  for_each_weight<T>(
      conf, problem.geometry, call.tensor(CP_WEIGHTS), matrices, [&](T& weight, auto* upper, auto* lower) {
        T sum;
        sum.real = upper[0] + lower[1], sum.imaginary = problem.transposed ? upper[1] - lower[0] : lower[0] - upper[1];
        if (problem.accumulate) sum += weight;
        weight = sum;
      });
}

// Some samples with their channels last and no gaps, where they are or in scratch.
template <class T>
struct DenseImage {
  ImageShape shape;
  Tensor given, dense;

  DenseImage(const ImageShape& shape, const Tensor& whole, int64_t first, void* spare, bool is_copied)
      : shape(shape),
        given(from_index(whole, kSample, first)),
        dense(channels_last(given.data, given.dtype, shape.channels, shape.size)) {
    if (is_copied || !shape.has_same_strides(given, dense)) dense.data = static_cast<char*>(spare);
  }
  void read(int threads) const {
    if (dense.data != given.data) shape.copy(threads, given, dense);
  }
  void write(int threads, int64_t finished) const {
    const ImageShape rest{shape.batch - finished, shape.channels, shape.size};
    if (dense.data != given.data)
      rest.copy(threads, from_index(dense, kSample, finished), from_index(given, kSample, finished));
  }
};

template <class T>
void pack_as_real(const cp_recast_conf& conf, const cp_problem& problem, const Tensor& weights, T* packed) {
  const cp_problem& inner = conf.plan->problem;
  void* const matrices = reinterpret_cast<char*>(packed) + conf.plain_offset;
  expand<T>(conf, problem, weights, matrices);
  pack_for_inner(conf, make_tensor(inner, CP_WEIGHTS, matrices, inner.slots[CP_WEIGHTS].dense), packed);
}

template <class T>
void as_real(const cp_recast_conf& conf, const Call& call) {
  const cp_problem& problem = call.problem;
  const cp_geometry& g = problem.geometry;
  const bool for_weights = problem.pass == CP_BACKWARD_WEIGHTS;
  T* const weights = call.packed ? static_cast<T*>(call.data[CP_WEIGHTS]) : call.region<T>(conf.weights);
  if (!for_weights && !call.packed) pack_as_real(conf, problem, call.tensor(CP_WEIGHTS), weights);
  T* const bias = call.region<T>(conf.bias);
  if (bias) {
    const Tensor given = call.tensor(CP_BIAS);
    copy_run(reinterpret_cast<const T*>(given.data), given.stride[kChannel], bias, 1,
             problem.slots[CP_BIAS].bytes / sizeof(T));
  }
  for_each_turn(conf, call, [&](int64_t first, int64_t finished) {
    const int64_t samples = conf.plan->problem.geometry.batch;
    const bool has_turns = samples < g.batch;  // which may overlap, so none writes its result in place
    const DenseImage<T> x({samples, g.groups * g.x_channels, g.x_size}, call.x(), first, call.region<void>(conf.x),
                          has_turns && problem.pass == CP_BACKWARD_DATA);
    const DenseImage<T> y({samples, g.groups * g.y_channels, g.y_size}, call.y(), first, call.region<void>(conf.y),
                          has_turns && problem.pass == CP_FORWARD);
    const DenseImage<T>&in = problem.pass == CP_FORWARD ? x : y, &other = problem.pass == CP_FORWARD ? y : x;
    in.read(conf.threads);
    if (for_weights || problem.accumulate) other.read(conf.threads);
    void* const data[] = {(problem.transposed ? y : x).dense.data, weights, (problem.transposed ? x : y).dense.data,
                          bias};
    run_inner(conf, call, data);
    for_weights ? contract<T>(conf, call, weights) : other.write(conf.threads, finished);
  });
}

}  // namespace

CP_KERNEL(complex64, as_real, cp_recast_conf, as_real<T>, pack_as_real<T>)
CP_KERNEL(complex128, as_real, cp_recast_conf, as_real<T>, pack_as_real<T>)

}  // namespace convprim::CP_ISA
