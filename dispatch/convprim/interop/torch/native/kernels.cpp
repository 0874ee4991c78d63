// The kernels that PyTorch's dispatcher calls: those of our operators, and those that stand in for its own.
#include <pthread.h>

#include <atomic>
#include <bitset>
#include <list>
#include <string>

#include "convprim/interop/torch/native/layers.h"
#include "convprim/interop/torch/native/python.h"
#include "convprim/interop/torch/native/pytorch.h"

namespace convprim {
namespace {

using Slots = std::bitset<CPT_SLOTS>;

// PyTorch's threads hang in a forked child, where our own work.
bool is_forked = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });

cpt_slot result_of(const cpt_call& call) {
  return call.pass_ == CPT_FORWARD ? CPT_OUTPUT : call.pass_ == CPT_BACKWARD_DATA ? CPT_INPUT : CPT_WEIGHT;
}

Slots written_by(const cpt_call& call) {
  return Slots().set(result_of(call)).set(CPT_BIAS, call.pass_ == CPT_BACKWARD_WEIGHTS && call.has_bias);
}

// Adds the tensors and PyTorch's switches to a call.
Place complete(cpt_call& call, const Tensors& given) {
  for (int slot = 0; slot < CPT_SLOTS; ++slot) {
    if (given[slot]) call.tensors[slot] = given[slot].describe();
  }
  const cpt_tensor& weight = call.tensors[CPT_WEIGHT];
  if (!read_flags(weight.is_cuda, call)) {
    cpt_layer question{};
    question.call = call;
    tell_python(CPT_FIND_FPMATH, question);
    call.fpmath = question.call.fpmath;
  }
  return {.is_cuda = weight.is_cuda != 0,
          .device_index = int(weight.device_index),
          .stream = weight.is_cuda ? current_stream(weight.device_index) : 0};
}

void execute(const Layer& layer, const Place& place, const Tensors& given, Tensors& results) {
  const cpt_plan& plan = layer.plan;
  const cpt_tensor& like = layer.call.tensors[CPT_WEIGHT];
  Tensors copies;
  void* arrays[CPT_SLOTS];
  for (int i = 0; i < plan.array_count; ++i) {
    const auto& [slot, use, layout] = plan.arrays[i];
    if (use == CPT_READ && uintptr_t(arrays[i] = given[slot].data()) % plan.alignment == 0) continue;
    Tensor& made = (use == CPT_WRITE ? results : copies)[slot] = Tensor::empty(like, layout);
    if (use != CPT_WRITE) made.copy_from(given[slot]);
    arrays[i] = made.data();
  }
  const auto* entry = reinterpret_cast<const cp_entry_point*>(plan.entry_point);
  const Tensor scratch = entry->scratch_bytes ? Tensor::bytes(like, entry->scratch_bytes) : Tensor();
  const cp_threads threads{.count = int(layer.call.threads), .run = run_on_their_threads};
  const uintptr_t where = place.is_cuda ? place.stream : threads.count && !is_forked ? uintptr_t(&threads) : 0;
  if (const char* failure = entry->run(entry, arrays, scratch ? scratch.data() : nullptr, where))
    throw std::runtime_error(std::string("convprim: ") + failure);
}

// Gives whether there is a plan.
bool plan_now(Layer& layer) {
  layer.is_known_to_python = true;
  if (!tell_python(CPT_PLAN_NOW, layer)) throw std::runtime_error("convprim: planning was interrupted");
  return layer.state == CPT_OURS;
}

// Our operators.

using SettingsReader = cpt_settings (*)(Arguments&);

cpt_settings read_flat(Arguments& rest) {
  cpt_settings s;
  for (auto* per_axis : {&s.stride, &s.padding_before, &s.padding_after, &s.dilation, &s.output_padding}) {
    for (int64_t& value : *per_axis) value = rest.integer();
  }
  s.transposed = rest.boolean(), s.groups = rest.integer();
  s.channels_last = rest.boolean(), s.permits_winograd = rest.boolean();
  return s;
}

cpt_settings read_packed(Arguments& rest) {
  cpt_settings s;
  for (int axis = 0; axis < 3; ++axis) {
    int64_t word = rest.integer();
    for (auto* per_axis : {&s.stride, &s.padding_before, &s.padding_after, &s.dilation, &s.output_padding}) {
      (*per_axis)[axis] = word % (1 << CPT_FIELD_BITS), word >>= CPT_FIELD_BITS;
    }
  }
  const int64_t last = rest.integer();
  s.transposed = last & 1, s.channels_last = last >> 1 & 1, s.permits_winograd = last >> 2 & 1, s.groups = last >> 3;
  return s;
}

Tensors run_own(cpt_call& call, const Tensors& given, const cpt_settings& settings) {
  call.settings = settings;
  const Place place = complete(call, given);
  std::shared_ptr<Layer> layer = take_turn(call, place.is_capturing()).layer;
  if (!layer) {
    layer = std::make_shared<Layer>(call);
    if (!plan_now(*layer)) throw std::runtime_error(std::string("convprim: ") + layer->failure);
    add_layer(layer);
  }
  Tensors results;
  execute(*layer, place, given, results);
  return results;
}

template <SettingsReader kRead, bool kIsFused = false>
void own_forward(Boxed* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  Tensors given;
  cpt_call call{};
  given[CPT_INPUT] = arguments.tensor(), given[CPT_WEIGHT] = arguments.tensor();
  given[CPT_BIAS] = arguments.optional_tensor();
  call.pass_ = CPT_FORWARD, call.has_bias = bool(given[CPT_BIAS]);
  if (kIsFused) {
    given[CPT_RESIDUAL] = arguments.optional_tensor();
    call.adds_first = arguments.boolean(), call.activation = arguments.integer();
    for (double& constant : call.constants) constant = arguments.real();
    if (arguments.boolean()) call.frozen_weight = uintptr_t(given[CPT_WEIGHT].data());
  }
  stack[0] = run_own(call, given, kRead(arguments))[CPT_OUTPUT].release();
}

template <SettingsReader kRead>
void own_backward_data(Boxed* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  Tensors given;
  cpt_call call{};
  given[CPT_OUTPUT] = arguments.tensor(), given[CPT_WEIGHT] = arguments.tensor();
  call.pass_ = CPT_BACKWARD_DATA;
  for (int64_t& size : call.tensors[CPT_INPUT].layout.sizes) size = arguments.integer();
  stack[0] = run_own(call, given, kRead(arguments))[CPT_INPUT].release();
}

template <SettingsReader kRead>
void own_backward_weights(Boxed* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  Tensors given;
  cpt_call call{};
  for (const cpt_slot slot : {CPT_OUTPUT, CPT_INPUT, CPT_WEIGHT}) given[slot] = arguments.tensor();
  call.pass_ = CPT_BACKWARD_WEIGHTS, call.has_bias = arguments.boolean();
  Tensors results = run_own(call, given, kRead(arguments));
  if (!call.has_bias)
    results[CPT_BIAS] = Tensor::empty(call.tensors[CPT_WEIGHT], {.rank = 1, .sizes = {0}, .strides = {1}});
  stack[0] = results[CPT_WEIGHT].release(), stack[1] = results[CPT_BIAS].release();
}

// PyTorch's operators.

std::atomic<cpt_route> enabled_route;
std::atomic<bool> is_enabled, enabled_winograd;

AtenSettings take_settings(Arguments& arguments) {
  return {.stride = arguments.ints(),
          .padding = arguments.ints(),
          .dilation = arguments.ints(),
          .transposed = arguments.boolean(),
          .output_padding = arguments.ints(),
          .groups = arguments.integer()};
}

// One value stands for all axes. It is false for a list that doesn't fit, which is PyTorch's to refuse.
bool spread(const Ints& values, int64_t axes, int64_t (&per_axis)[3]) {
  if (axes < 1 || axes > 3 || (values.size() != 1 && int64_t(values.size()) != axes)) return false;
  for (int axis = 0; axis < axes; ++axis) per_axis[axis] = values[axis % values.size()];
  return true;
}

bool take_over(const AtenSettings& theirs, cpt_call& call) {
  cpt_settings& s = call.settings;
  const int64_t axes = call.tensors[CPT_WEIGHT].layout.rank - 2;
  s.transposed = theirs.transposed, s.groups = theirs.groups, s.permits_winograd = enabled_winograd;
  return spread(theirs.stride, axes, s.stride) && spread(theirs.padding, axes, s.padding_before) &&
         spread(theirs.padding, axes, s.padding_after) && spread(theirs.dilation, axes, s.dilation) &&
         spread(theirs.output_padding, axes, s.output_padding);
}

// Is false if memory ran out. PyTorch's kernel then either needs less, or raises its own error.
bool try_ours(Layer& layer, const Place& place, const Tensors& given, Tensors& results) try {
  execute(layer, place, given, results);
  return true;
} catch (const OutOfMemory&) {
  for (int slot = 0; slot < CPT_SLOTS; ++slot) {
    if (written_by(layer.call)[slot]) results[slot] = {};
  }
  mark_short_of_memory(layer);
  return false;
}

// Computes the `wanted` slots, each pass by its own side. theirs(slots, results) runs PyTorch's kernel.
template <class Theirs>
Tensors serve(const Tensors& given, const AtenSettings& settings, Slots wanted, const Theirs& theirs) {
  Tensors results;
  if (!is_enabled || is_jit_tracing()) return theirs(wanted, results), std::move(results);
  cpt_call call{};
  call.route = enabled_route;
  const Place place = complete(call, given);
  const bool is_capturing = place.is_capturing(), is_ours_to_try = take_over(settings, call);
  const Slots asked = wanted;
  std::vector<std::shared_ptr<Layer>> new_layers;
  for (const cpt_pass pass : {CPT_FORWARD, CPT_BACKWARD_DATA, CPT_BACKWARD_WEIGHTS}) {
    call.pass_ = pass;
    call.has_bias = pass == CPT_BACKWARD_WEIGHTS ? asked[CPT_BIAS] : bool(given[CPT_BIAS]);
    if (!asked[result_of(call)] || !is_ours_to_try) continue;
    const Turn turn = take_turn(call, is_capturing);
    if (!turn.layer && !is_capturing) new_layers.push_back(std::make_shared<Layer>(call));
    if (turn.side == kTheirs && !turn.is_timed) continue;

    std::unique_ptr<Lap> lap = turn.is_timed ? std::make_unique<Lap>(place) : nullptr;
    if (turn.side == kTheirs) theirs(written_by(call), results);
    if (turn.side == kOurs && !try_ours(*turn.layer, place, given, results)) continue;
    if (lap) lap->stop(), add_lap(turn, std::move(lap));
    wanted &= ~written_by(call);
  }
  if (wanted.any() || asked.none()) theirs(wanted, results);

  // PyTorch has now accepted the arguments, and shown the strides that it gives the result.
  for (const auto& layer : new_layers) {
    layer->result = results[result_of(layer->call)].describe().layout;
    if (call.route == CPT_FORCED && plan_now(*layer) && !try_ours(*layer, place, given, results))
      theirs(written_by(layer->call), results);
    add_layer(layer);
  }
  return results;
}

void aten_forward(Boxed* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  Tensors given;
  given[CPT_INPUT] = arguments.tensor(), given[CPT_WEIGHT] = arguments.tensor();
  given[CPT_BIAS] = arguments.optional_tensor();
  const AtenSettings settings = take_settings(arguments);
  const auto theirs = [&](Slots, Tensors& results) { results[CPT_OUTPUT] = their_forward(given, settings); };
  stack[0] = serve(given, settings, Slots().set(CPT_OUTPUT), theirs)[CPT_OUTPUT].release();
}

void aten_backward(Boxed* stack, uint64_t, uint64_t) {
  static constexpr cpt_slot kGradients[] = {CPT_INPUT, CPT_WEIGHT, CPT_BIAS};
  Arguments arguments(stack);
  Tensors given;
  for (const cpt_slot slot : {CPT_OUTPUT, CPT_INPUT, CPT_WEIGHT}) given[slot] = arguments.tensor();
  const std::optional<Ints> bias_sizes = arguments.optional_ints();
  const AtenSettings settings = take_settings(arguments);
  Ints mask = arguments.ints();
  mask.resize(std::size(kGradients));
  Slots wanted;
  for (int i = 0; i < 3; ++i) wanted[kGradients[i]] = mask[i] & 0xff;

  const auto theirs = [&](Slots slots, Tensors& results) {
    auto gradients =
        their_backward(given, bias_sizes, settings, {slots[CPT_INPUT], slots[CPT_WEIGHT], slots[CPT_BIAS]});
    for (int i = 0; i < 3; ++i) {
      if (slots[kGradients[i]] || !results[kGradients[i]]) results[kGradients[i]] = std::move(gradients[i]);
    }
  };
  Tensors results = serve(given, settings, wanted, theirs);
  for (int i = 0; i < 3; ++i) stack[i] = results[kGradients[i]].release();
}

// Registration.

using Kernels = std::initializer_list<std::pair<const char*, BoxedKernel>>;

// Never destroyed, as PyTorch may go first at exit.
auto &own_kernels = *new std::list<Registration>, &stand_ins = *new std::list<Registration>;

const char* register_all(std::list<Registration>& into, const char* space, bool has_cuda, Kernels kernels) try {
  if (&into == &stand_ins) require_their_kernels();
  std::list<Registration> made;
  made.emplace_back(space, "CPU");
  if (has_cuda) made.emplace_back(space, "CUDA");
  for (Registration& registration : made) {
    for (const auto& [name, kernel] : kernels) registration.add(name, kernel);
  }
  into = std::move(made);
  return nullptr;
} catch (const std::exception& error) {
  static std::string failure;
  return (failure = error.what()).c_str();
}

}  // namespace
}  // namespace convprim

using namespace convprim;

const char* cpt_register_own_kernels(void* listener, int has_cuda) {
  set_listener(listener);
  return register_all(own_kernels, "convprim", has_cuda,
                      {{"convolution_forward", own_forward<read_flat>},
                       {"convolution_forward.plain", own_forward<read_packed>},
                       {"convolution_forward.fused", own_forward<read_packed, true>},
                       {"convolution_backward_data", own_backward_data<read_flat>},
                       {"convolution_backward_data.plain", own_backward_data<read_packed>},
                       {"convolution_backward_weights", own_backward_weights<read_flat>},
                       {"convolution_backward_weights.plain", own_backward_weights<read_packed>}});
}

const char* cpt_enable(cpt_route route, int permits_winograd, int has_cuda) {
  enabled_route = route, enabled_winograd = permits_winograd, is_enabled = true;
  if (!stand_ins.empty()) return nullptr;
  return register_all(stand_ins, "aten", has_cuda,
                      {{"convolution", aten_forward}, {"convolution_backward", aten_backward}});
}

void cpt_disable() { is_enabled = false; }
void cpt_unregister() { stand_ins.clear(); }
int cpt_dtype_code(const char* name) { return dtype_code(name); }
