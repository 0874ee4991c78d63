// One pass on oneDNN, channels last, behind a C interface for onednn_peer.py.
#include <omp.h>

#include <cstdio>
#include <dnnl.hpp>
#include <string>

namespace {

using dnnl::memory;
using dnnl::prop_kind;

enum Pass { kForward, kBackwardData, kBackwardWeights };

enum Form { kPlain, kFused, kInt8 };  // the last two are forward only

struct Runner {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  dnnl::primitive primitive;
  memory plain_weights, weights;
  std::string implementation;
  std::unordered_map<int, memory> arguments;
};

struct Window {
  memory::dims stride, dilation, before, after;
};

template <class Forward, class BackwardData, class BackwardWeights>
dnnl::primitive_desc describe(const dnnl::engine& engine, int pass, dnnl::algorithm algorithm, const memory::desc& src,
                              const memory::desc& weights, const memory::desc& bias, const memory::desc& dst,
                              const Window& w, const dnnl::primitive_attr& extras) {
  const prop_kind kind = pass == kForward ? prop_kind::forward_inference : prop_kind::forward_training;
  const typename Forward::primitive_desc forward(engine, kind, algorithm, src, weights, bias, dst, w.stride, w.dilation,
                                                 w.before, w.after, extras);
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
  void* data;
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

// `tensors` are src, weights, dst, and kFused's bias or kInt8's scale of dst.
// `window` is the strides, dilations, and paddings before and after, in that order.
void* peer_create(int pass, int transposed, int form, const Tensor* tensors, const int64_t* window) {
  auto* runner = new Runner;
  const auto wrap = [&](const Tensor& t, memory::data_type int8_type) {
    const memory::desc desc({t.shape, t.shape + t.rank}, form == kInt8 ? int8_type : memory::data_type::f32,
                            memory::dims(t.strides, t.strides + t.rank));
    return memory(desc, runner->engine, t.data);
  };
  const memory src = wrap(tensors[0], memory::data_type::u8), dst = wrap(tensors[2], memory::data_type::u8);
  const memory extra = form == kPlain ? memory() : wrap(tensors[3], memory::data_type::f32);
  runner->plain_weights = wrap(tensors[1], memory::data_type::s8);
  const memory::desc any(runner->plain_weights.get_desc().get_dims(), runner->plain_weights.get_desc().get_data_type(),
                         memory::format_tag::any);
  const int rank = tensors[0].rank - 2;
  const auto part = [&](int i) { return memory::dims(window + i * rank, window + (i + 1) * rank); };

  using namespace dnnl;
  primitive_attr extras;
  if (form == kInt8) extras.set_scales_mask(DNNL_ARG_DST, 0);
  if (form == kFused) {
    post_ops steps;
    steps.append_sum();
    steps.append_eltwise(algorithm::eltwise_relu, 0, 0);
    extras.set_post_ops(steps);
  }
  const auto make = transposed
                        ? describe<deconvolution_forward, deconvolution_backward_data, deconvolution_backward_weights>
                        : describe<convolution_forward, convolution_backward_data, convolution_backward_weights>;
  const primitive_desc desc =
      make(runner->engine, pass, transposed ? algorithm::deconvolution_direct : algorithm::convolution_auto,
           src.get_desc(), any, form == kFused ? extra.get_desc() : memory::desc(), dst.get_desc(),
           {part(0), part(1), part(2), part(3)}, extras);
  runner->primitive = primitive(desc);
  runner->implementation = desc.impl_info_str();
  runner->weights = memory(pass == kBackwardWeights ? desc.diff_weights_desc(0) : desc.weights_desc(0), runner->engine);
  reorder(runner->plain_weights, runner->weights).execute(runner->stream, runner->plain_weights, runner->weights);
  runner->arguments = {{pass == kBackwardData ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, src},
                       {pass == kBackwardWeights ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, runner->weights},
                       {pass == kForward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, dst}};
  if (form != kPlain) runner->arguments[form == kFused ? DNNL_ARG_BIAS : DNNL_ARG_ATTR_SCALES | DNNL_ARG_DST] = extra;
  return runner;
}

const char* peer_implementation(void* handle) { return static_cast<Runner*>(handle)->implementation.c_str(); }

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
