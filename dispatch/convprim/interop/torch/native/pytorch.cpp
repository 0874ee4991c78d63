#include "convprim/interop/torch/native/pytorch.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>

namespace convprim {
namespace {

using Handle = void*;

void* find(const char* name, const char* library = "libtorch_cpu.so") {
  return dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), name);
}

template <class Signature>
class Function;

template <class Result, class... Parameters>
class Function<Result(Parameters...)> {
 public:
  template <class... Library>
  explicit Function(const char* name, Library... library)
      : name_(name), function_(reinterpret_cast<Result (*)(Parameters...)>(find(name, library...))) {}

  explicit operator bool() const { return function_; }
  void require() const {
    if (!function_) throw std::runtime_error(std::string("this PyTorch lacks ") + name_);
  }
  Result operator()(Parameters... arguments) const { return require(), function_(arguments...); }
  // For the stable interface, whose functions give a status.
  void checked(Parameters... arguments) const {
    if ((*this)(arguments...)) throw std::runtime_error(std::string("PyTorch's ") + name_ + " failed");
  }

 private:
  const char* name_;
  Result (*function_)(Parameters...);
};

struct Stable {
  Function<int(Handle, bool*)> is_defined{"aoti_torch_is_defined"};
  Function<int(Handle, int64_t*)> rank{"aoti_torch_get_dim"};
  Function<int(Handle, int64_t**)> sizes{"aoti_torch_get_sizes"}, strides{"aoti_torch_get_strides"};
  Function<int(Handle, int32_t*)> dtype{"aoti_torch_get_dtype"}, device_type{"aoti_torch_get_device_type"},
      device_index{"aoti_torch_get_device_index"};
  Function<int(Handle, void**)> data{"aoti_torch_get_data_ptr"};
  Function<int(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Handle*)> empty{
      "aoti_torch_empty_strided"};
  Function<int(Handle, Handle, int32_t)> copy{"aoti_torch_copy_"};
  Function<int(Handle*)> new_undefined{"aoti_torch_new_uninitialized_tensor"};
  Function<int(Handle)> delete_tensor{"aoti_torch_delete_tensor_object"};
  Function<int(const char*, const char*, const char*, uint32_t, Handle*)> new_library{"aoti_torch_library_init_impl"};
  Function<int(Handle, const char*, BoxedKernel)> add_kernel{"aoti_torch_library_impl"};
  Function<int(Handle)> delete_library{"aoti_torch_delete_library_object"};
  Function<int(int32_t, void**)> current_stream{"aoti_torch_get_current_cuda_stream", "libtorch_cuda.so"};
  const int32_t cpu = Function<int32_t()>("aoti_torch_device_type_cpu")();
  const int32_t cuda = Function<int32_t()>("aoti_torch_device_type_cuda")();
  const int32_t uint8 = dtype_code("uint8");

  // From 2.10 on.
  Function<int(Handle, void**)> const_data{"torch_get_const_data_ptr"};  // leaves a lazy clone shared
  Function<int(Handle, size_t*)> list_size{"torch_list_size"};
  Function<int(Handle, size_t, Boxed*)> list_item{"torch_list_get_item"};
  Function<int(Handle)> delete_list{"torch_delete_list"};
  Function<int(uint32_t*)> thread_count{"torch_get_num_threads"};
  Function<int(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*)> parallel_for{"torch_parallel_for"};
  // From 2.13 on.
  Function<int(Boxed*)> delete_box{"torch_delete_stable_ivalue"};
};

// ATen's C++ types, as far as the calling convention sees them. A tensor's handle points to an at::Tensor.
struct AtenTensor {
  void* impl;
  ~AtenTensor() {}  // so it is returned through memory
};
struct AtenOptionalTensor {
  void* impl;
  bool has_value;
};
struct AtenGradients {  // libstdc++ lays a tuple out backwards
  AtenTensor bias, weight, input;
};
struct IntArrayRef {
  const int64_t* data;
  size_t size;
  IntArrayRef(const Ints& values) : data(values.data()), size(values.size()) {}
};
enum Float32Backend { kCuda = 1, kMkldnn };
enum Float32Op { kConv = 1, kMatmul = 3 };
enum Float32Precision { kTf32 = 2, kBf16 };

// The stable interface reaches neither the kernels that ours replace, nor the switches of torch.backends.
struct Aten {
  Function<AtenTensor(Handle, Handle, const AtenOptionalTensor&, IntArrayRef, IntArrayRef, IntArrayRef, bool,
                      IntArrayRef, int64_t)>
      convolution{"_ZN2at6native11convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_l"};
  Function<AtenGradients(Handle, Handle, Handle, std::optional<IntArrayRef>, IntArrayRef, IntArrayRef, IntArrayRef,
                         bool, IntArrayRef, int64_t, std::array<bool, 3>)>
      convolution_backward{
          "_ZN2at6native20convolution_backwardERKNS_6TensorES3_S3_N3c1016OptionalArrayRefIlEENS4_8ArrayRefIlEES8_S8_"
          "bS8_"
          "lSt5arrayIbLm3EE"};
  Function<const std::shared_ptr<void>&()> tracing_state{"_ZN5torch3jit6tracer15getTracingStateEv"};
  Function<Handle()> context{"_ZN2at13globalContextEv"};
  Function<Float32Precision(Handle, Float32Backend, Float32Op)> precision{
      "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"};
  Function<bool(Handle)> is_deterministic{"_ZNK2at7Context23deterministicAlgorithmsEv"},
      cudnn_is_deterministic{"_ZNK2at7Context18deterministicCuDNNEv"},
      cudnn_is_enabled{"_ZNK2at7Context16userEnabledCuDNNEv"}, cudnn_benchmarks{"_ZNK2at7Context14benchmarkCuDNNEv"},
      mkldnn_is_enabled{"_ZNK2at7Context17userEnabledMkldnnEv"};
};

const Stable& stable() {
  static const Stable functions;
  return functions;
}

const Aten& aten() {
  static const Aten functions;
  return functions;
}

template <class T>
T get(const Function<int(Handle, T*)>& function, Handle handle) {
  T value;
  function.checked(handle, &value);
  return value;
}

Handle new_undefined() {
  Handle handle;
  stable().new_undefined.checked(&handle);
  return handle;
}

// An undefined tensor holds no reference, so it can be overwritten.
Tensor adopt(const AtenTensor& result) {
  const Handle handle = new_undefined();
  std::memcpy(handle, &result.impl, sizeof result.impl);
  return Tensor(handle);
}

// PyTorch's kernels take an undefined tensor where ours have none.
Handle handle_or_undefined(const Tensor& tensor) {
  static const Handle undefined = new_undefined();
  return tensor ? tensor.handle() : undefined;
}

std::optional<Boxed> unbox_optional(Boxed optional) {
  Boxed* box = reinterpret_cast<Boxed*>(optional);
  if (!box) return {};
  const Boxed value = *box;
  stable().delete_box ? stable().delete_box.checked(box) : delete box;
  return value;
}

Ints unbox_ints(Boxed boxed) {
  const Handle list = Handle(boxed);
  Ints values(get(stable().list_size, list));
  for (size_t i = 0; i < values.size(); ++i) stable().list_item.checked(list, i, reinterpret_cast<Boxed*>(&values[i]));
  stable().delete_list.checked(list);
  return values;
}

}  // namespace

Tensor::Tensor(void* handle) : handle_(handle) {
  if (!get(stable().is_defined, handle)) stable().delete_tensor(std::exchange(handle_, nullptr));
}

Tensor::~Tensor() {
  if (handle_) stable().delete_tensor(handle_);
}

Tensor Tensor::empty(const cpt_tensor& like, const cpt_layout& layout) {
  const Stable& api = stable();
  Tensor made;
  const int32_t device = like.is_cuda ? api.cuda : api.cpu;
  if (api.empty(layout.rank, layout.sizes, layout.strides, like.dtype, device, like.device_index, &made.handle_))
    throw OutOfMemory(std::string(like.is_cuda ? "CUDA" : "CPU") + " out of memory. PyTorch has logged the details");
  return made;
}

Tensor Tensor::bytes(const cpt_tensor& beside, int64_t count) {
  cpt_tensor like = beside;
  like.dtype = stable().uint8;
  return empty(like, {.rank = 1, .sizes = {count}, .strides = {1}});
}

cpt_tensor Tensor::describe() const {
  cpt_tensor facts{};
  if (!handle_) return facts;
  const Stable& api = stable();
  facts.is_given = true, facts.dtype = get(api.dtype, handle_), facts.layout.rank = get(api.rank, handle_);
  facts.is_cuda = get(api.device_type, handle_) == api.cuda, facts.device_index = get(api.device_index, handle_);
  const size_t axes = std::min<size_t>(facts.layout.rank, std::size(facts.layout.sizes));
  std::copy_n(get(api.sizes, handle_), axes, facts.layout.sizes);
  std::copy_n(get(api.strides, handle_), axes, facts.layout.strides);
  return facts;
}

void* Tensor::data() const { return get(stable().const_data ? stable().const_data : stable().data, handle_); }
void Tensor::copy_from(const Tensor& source) { stable().copy.checked(handle_, source.handle_, false); }
Boxed Tensor::release() { return Boxed(handle_ ? std::exchange(handle_, nullptr) : new_undefined()); }

Tensor Arguments::tensor() { return Tensor(Handle(*next_++)); }

Tensor Arguments::optional_tensor() {
  const std::optional<Boxed> boxed = unbox_optional(*next_++);
  return boxed ? Tensor(Handle(*boxed)) : Tensor();
}

Ints Arguments::ints() { return unbox_ints(*next_++); }

std::optional<Ints> Arguments::optional_ints() {
  const std::optional<Boxed> boxed = unbox_optional(*next_++);
  return boxed ? std::optional(unbox_ints(*boxed)) : std::nullopt;
}

double Arguments::real() {
  double value;
  std::memcpy(&value, next_++, sizeof value);
  return value;
}

void require_their_kernels() { aten().convolution.require(), aten().convolution_backward.require(); }

Tensor their_forward(const Tensors& given, const AtenSettings& s) {
  AtenOptionalTensor bias{.impl = nullptr, .has_value = bool(given[CPT_BIAS])};
  if (bias.has_value) std::memcpy(&bias.impl, given[CPT_BIAS].handle(), sizeof bias.impl);
  return adopt(aten().convolution(handle_or_undefined(given[CPT_INPUT]), handle_or_undefined(given[CPT_WEIGHT]), bias,
                                  s.stride, s.padding, s.dilation, s.transposed, s.output_padding, s.groups));
}

std::array<Tensor, 3> their_backward(const Tensors& given, const std::optional<Ints>& bias_sizes, const AtenSettings& s,
                                     std::array<bool, 3> mask) {
  const AtenGradients gradients = aten().convolution_backward(
      handle_or_undefined(given[CPT_OUTPUT]), handle_or_undefined(given[CPT_INPUT]),
      handle_or_undefined(given[CPT_WEIGHT]), bias_sizes ? std::optional<IntArrayRef>(*bias_sizes) : std::nullopt,
      s.stride, s.padding, s.dilation, s.transposed, s.output_padding, s.groups, mask);
  return {adopt(gradients.input), adopt(gradients.weight), adopt(gradients.bias)};
}

bool read_flags(bool is_cuda, cpt_call& call) {
  const Aten& api = aten();
  if (uint32_t count; !is_cuda && stable().thread_count) stable().thread_count.checked(&count), call.threads = count;
  const Handle context = api.context();
  const bool peer_is_enabled = is_cuda ? api.cudnn_is_enabled(context) : api.mkldnn_is_enabled(context);
  if (call.route == CPT_QUICKER)
    call.is_deterministic = api.is_deterministic(context) || (is_cuda && api.cudnn_is_deterministic(context));
  if (call.route != CPT_OWN)
    call.peer_is_enabled = peer_is_enabled, call.peer_benchmarks = is_cuda && api.cudnn_benchmarks(context);
  if (!api.precision) return false;
  // Without cuDNN, PyTorch's convolutions are matrix products.
  const Float32Op op = is_cuda && !peer_is_enabled ? kMatmul : kConv;
  const Float32Precision precision = api.precision(context, is_cuda ? kCuda : kMkldnn, op);
  call.fpmath = precision == kTf32 ? CPT_TF32 : precision == kBf16 ? CPT_BF16 : CPT_STRICT;
  return true;
}

bool is_jit_tracing() { return aten().tracing_state && aten().tracing_state(); }

uintptr_t current_stream(int64_t device_index) {
  void* stream;
  stable().current_stream.checked(device_index, &stream);
  return uintptr_t(stream);
}

void run_on_their_threads(int workers, void (*work)(int worker, void* context), void* context) {
  std::pair job(work, context);
  const auto run_range = [](int64_t first, int64_t end, void* erased) {
    const auto [work, context] = *static_cast<decltype(job)*>(erased);
    for (int64_t worker = first; worker < end; ++worker) work(int(worker), context);
  };
  stable().parallel_for.checked(0, workers, 1, run_range, &job);
}

int dtype_code(const char* name) {
  const std::string symbol = std::string("aoti_torch_dtype_") + name;
  const Function<int32_t()> code(symbol.c_str());
  return code ? code() : -1;
}

Registration::Registration(const char* space, const char* dispatch_key) {
  stable().new_library.checked(space, dispatch_key, "convprim", 0, &library_);
}
Registration::~Registration() { stable().delete_library(library_); }
void Registration::add(const char* name, BoxedKernel kernel) { stable().add_kernel.checked(library_, name, kernel); }

}  // namespace convprim
