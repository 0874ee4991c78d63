// One float32 pass on oneDNN, channels last, behind a C interface for vs_onednn.py.
#include <omp.h>

#include <cstdio>
#include <dnnl.hpp>

namespace {

using dnnl::memory;
using dnnl::prop_kind;

enum Pass { kForward, kBackwardData, kBackwardWeights };

struct Runner {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  dnnl::primitive primitive;
  memory plain_weights, weights;
  std::unordered_map<int, memory> arguments;
};

struct Window {
  memory::dims stride, dilation, before, after;
};

template <class Forward, class BackwardData, class BackwardWeights>
dnnl::primitive_desc describe(const dnnl::engine& engine, int pass, dnnl::algorithm algorithm, const memory::desc& src,
                              const memory::desc& weights, const memory::desc& dst, const Window& w) {
  const prop_kind kind = pass == kForward ? prop_kind::forward_inference : prop_kind::forward_training;
  const typename Forward::primitive_desc forward(engine, kind, algorithm, src, weights, dst, w.stride, w.dilation,
                                                 w.before, w.after);
  if (pass == kForward) return forward;
  if (pass == kBackwardData) {
    return typename BackwardData::primitive_desc(engine, algorithm, src, weights, dst, w.stride, w.dilation, w.before,
                                                 w.after, forward);
  }
  return typename BackwardWeights::primitive_desc(engine, algorithm, src, weights, dst, w.stride, w.dilation, w.before,
                                                  w.after, forward);
}

}  // namespace

extern "C" {

struct Tensor {
  float* data;
  int rank;
  int64_t shape[6], strides[6];
};

const char* peer_start(int threads) {
  omp_set_num_threads(threads);
  static char name[32];
  std::snprintf(name, sizeof name, "oneDNN %d.%d.%d", dnnl_version()->major, dnnl_version()->minor,
                dnnl_version()->patch);
  return name;
}

// `tensors` are src, weights and dst. `window` is the strides, dilations, and paddings before and after, in that order.
void* peer_create(int pass, int transposed, const Tensor* tensors, const int64_t* window) {
  auto* runner = new Runner;
  const auto wrap = [&](const Tensor& t) {
    const memory::desc desc({t.shape, t.shape + t.rank}, memory::data_type::f32,
                            memory::dims(t.strides, t.strides + t.rank));
    return memory(desc, runner->engine, t.data);
  };
  const memory src = wrap(tensors[0]), dst = wrap(tensors[2]);
  runner->plain_weights = wrap(tensors[1]);
  const memory::desc any(runner->plain_weights.get_desc().get_dims(), memory::data_type::f32, memory::format_tag::any);
  const int rank = tensors[0].rank - 2;
  const auto part = [&](int i) { return memory::dims(window + i * rank, window + (i + 1) * rank); };

  using namespace dnnl;
  const auto make = transposed
                        ? describe<deconvolution_forward, deconvolution_backward_data, deconvolution_backward_weights>
                        : describe<convolution_forward, convolution_backward_data, convolution_backward_weights>;
  const primitive_desc desc =
      make(runner->engine, pass, transposed ? algorithm::deconvolution_direct : algorithm::convolution_auto,
           src.get_desc(), any, dst.get_desc(), {part(0), part(1), part(2), part(3)});
  runner->primitive = primitive(desc);
  runner->weights = memory(pass == kBackwardWeights ? desc.diff_weights_desc(0) : desc.weights_desc(0), runner->engine);
  reorder(runner->plain_weights, runner->weights).execute(runner->stream, runner->plain_weights, runner->weights);
  runner->arguments = {{pass == kBackwardData ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, src},
                       {pass == kBackwardWeights ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, runner->weights},
                       {pass == kForward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, dst}};
  return runner;
}

void peer_run(void* handle) {
  auto* runner = static_cast<Runner*>(handle);
  runner->primitive.execute(runner->stream, runner->arguments);
  runner->stream.wait();
}

// Copies the weights, or their gradient, back from oneDNN's format.
void peer_unpack(void* handle) {
  auto* runner = static_cast<Runner*>(handle);
  dnnl::reorder(runner->weights, runner->plain_weights).execute(runner->stream, runner->weights, runner->plain_weights);
  runner->stream.wait();
}

void peer_destroy(void* handle) { delete static_cast<Runner*>(handle); }

}  // extern "C"
