// Where a filter spans x, those axes join the channels. In dense arrays that moves nothing, so x and the weights are
// copied only where they are views.
#include "convprim_cpu/recast/inner.h"

namespace convprim::CP_ISA {
namespace {

// An array where it is, if each of its samples or filters is dense, or else in scratch.
class FlatArray {
 public:
  FlatArray(const cp_recast_conf& conf, const Call& call, int slot, const ImageShape& shape, cp_region spare)
      : shape_(shape), threads_(conf.threads), is_written_(call.problem.slots[slot].written) {
    data = call.data[slot], access = conf.plan->problem.slots[slot].dense;
    if (!call.access || (slot == CP_WEIGHTS && call.packed)) return;
    given_ = call.tensor(slot);
    const Tensor dense = make_tensor(call.problem, slot, call.region<void>(spare), call.problem.slots[slot].dense);
    if (ImageShape{1, shape.channels, shape.size}.has_same_strides(given_, dense)) {
      access.stride[kSample] = given_.stride[kSample];
      return;
    }
    copy_ = dense, data = dense.data;
    if (!is_written_ || call.problem.accumulate) shape.copy(threads_, given_, copy_);
  }

  void write_back() const {
    if (is_written_ && copy_.data) shape_.copy(threads_, copy_, given_);
  }

  // For the inner problem.
  void* data;
  cp_access access;

 private:
  const ImageShape shape_;
  const int threads_;
  const bool is_written_;
  Tensor given_{}, copy_{};
};

// Of y, or of an operand. The axes that remain keep their order.
cp_access without_spans(const cp_access& given, const int64_t* size, const int64_t* inner_size) {
  cp_access own = given;
  for (int to = 0, from = 0; to < 3; ++to) {
    while (inner_size[to] > 1 && size[from] == 1) ++from;
    own.stride[kDepth + to] = inner_size[to] > 1 ? given.stride[kDepth + from++] : 0;
  }
  return own;
}

void flattened(const cp_recast_conf& conf, const Call& call) {
  const cp_problem &problem = call.problem, &inner = conf.plan->problem;
  const cp_geometry& g = problem.geometry;
  const int x_slot = problem.transposed ? CP_DST : CP_SRC;
  const FlatArray x(conf, call, x_slot, {g.batch, g.groups * g.x_channels, g.x_size}, conf.x);
  const FlatArray weights(conf, call, CP_WEIGHTS, {g.groups * g.y_channels, g.x_channels, g.taps}, conf.weights);
  void* data[CP_MAX_SLOTS];
  cp_access access[CP_MAX_SLOTS];
  for (int slot = 0; slot < inner.slot_count; ++slot) {
    const cp_access& given = call.access ? call.access[slot] : problem.slots[slot].dense;
    data[slot] = call.data[slot], access[slot] = without_spans(given, g.y_size, inner.geometry.y_size);
  }
  data[x_slot] = x.data, access[x_slot] = x.access;
  data[CP_WEIGHTS] = weights.data, access[CP_WEIGHTS] = weights.access;
  inner_kernel(conf).run(conf.plan->kernel_conf, {inner, data, access, call.packed, call.region<void>(conf.inner)});
  x.write_back(), weights.write_back();
}

// The weights are a dense snapshot.
void pack_flattened(const cp_recast_conf& conf, const cp_problem&, const Tensor& weights, void* packed) {
  const cp_problem& inner = conf.plan->problem;
  pack_for_inner(conf, make_tensor(inner, CP_WEIGHTS, weights.data, inner.slots[CP_WEIGHTS].dense), packed);
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, flattened, cp_recast_conf, flattened, pack_flattened)

}  // namespace convprim::CP_ISA
