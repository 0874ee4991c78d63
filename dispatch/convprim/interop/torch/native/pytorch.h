// PyTorch, found at run time in the process, so that one build serves every version and needs none.
#pragma once

#include <array>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "convprim/interop/torch/native/library.h"
#include "convprim_conf/runtime/entry_point.h"

namespace convprim {

using Boxed = uint64_t;  // a StableIValue
using BoxedKernel = void (*)(Boxed* stack, uint64_t argument_count, uint64_t result_count);
using Ints = std::vector<int64_t>;

struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

// Owns a handle of the stable C interface. It is false if the tensor is absent or undefined.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(void* handle);
  Tensor(Tensor&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Tensor& operator=(Tensor&& other) noexcept { return std::swap(handle_, other.handle_), *this; }
  ~Tensor();

  static Tensor empty(const cpt_tensor& like, const cpt_layout& layout);
  static Tensor bytes(const cpt_tensor& beside, int64_t count);

  explicit operator bool() const { return handle_; }
  void* handle() const { return handle_; }
  cpt_tensor describe() const;
  void* data() const;
  void copy_from(const Tensor& source);
  Boxed release();

 private:
  void* handle_ = nullptr;
};

using Tensors = std::array<Tensor, CPT_SLOTS>;

// Takes a kernel's arguments off its stack, in order, and with them their ownership.
class Arguments {
 public:
  explicit Arguments(const Boxed* stack) : next_(stack) {}

  Tensor tensor();
  Tensor optional_tensor();
  Ints ints();
  std::optional<Ints> optional_ints();
  int64_t integer() { return int64_t(*next_++); }
  bool boolean() { return *next_++ & 0xff; }
  double real();

 private:
  const Boxed* next_;
};

// What aten::convolution and its backward share.
struct AtenSettings {
  Ints stride, padding, dilation;
  bool transposed;
  Ints output_padding;
  int64_t groups;
};

// PyTorch's own kernels. They throw its own exceptions, which the stable interface would turn into a bare code.
void require_their_kernels();
Tensor their_forward(const Tensors& given, const AtenSettings& settings);
std::array<Tensor, 3> their_backward(const Tensors& given, const std::optional<Ints>& bias_sizes,
                                     const AtenSettings& settings, std::array<bool, 3> mask);

// Fills in the fields from `fpmath` on. It is false if this PyTorch doesn't tell `fpmath`.
bool read_flags(bool is_cuda, cpt_call& call);
// torch.jit.trace records only the operators that PyTorch's kernel calls, so it would miss ours.
bool is_jit_tracing();
uintptr_t current_stream(int64_t device_index);
void run_on_their_threads(int workers, void (*work)(int worker, void* context), void* context);
int dtype_code(const char* name);

// Kernels that stay registered while it lives.
class Registration {
 public:
  Registration(const char* space, const char* dispatch_key);
  Registration(const Registration&) = delete;
  ~Registration();
  void add(const char* name, BoxedKernel kernel);

 private:
  void* library_;
};

}  // namespace convprim
