// Where a filter spans x, those axes join the channels. In dense arrays that moves nothing, so x and the weights are
// copied only where they are views.
#include "convprim_cpu/recast/inner.h"

namespace convprim::CP_ISA {
namespace {

// An array where it is, if that is dense, or else in scratch.
class DenseArray {
 public:
  DenseArray(const cp_recast_conf& conf, const Call& call, int slot, const ImageShape& shape, cp_region spare)
      : shape_(shape),
        threads_(conf.threads),
        is_written_(call.problem.slots[slot].written),
        given_(call.tensor(slot)) {
    dense_ = make_tensor(call.problem, slot, given_.data, call.problem.slots[slot].dense);
    if (!call.access || (slot == CP_WEIGHTS && call.packed) || shape.has_same_strides(given_, dense_)) return;
    dense_.data = call.region<char>(spare);
    if (!is_written_ || call.problem.accumulate) shape.copy(threads_, given_, dense_);
  }

  void* data() const { return dense_.data; }
  void write_back() const {
    if (is_written_ && dense_.data != given_.data) shape_.copy(threads_, dense_, given_);
  }

 private:
  const ImageShape shape_;
  const int threads_;
  const bool is_written_;
  Tensor given_, dense_;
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
  const DenseArray x(conf, call, x_slot, {g.batch, g.groups * g.x_channels, g.x_size}, conf.x);
  const DenseArray weights(conf, call, CP_WEIGHTS, {g.groups * g.y_channels, g.x_channels, g.taps}, conf.weights);
  void* data[CP_MAX_SLOTS];
  cp_access access[CP_MAX_SLOTS];
  for (int slot = 0; slot < inner.slot_count; ++slot) {
    const cp_access& given = call.access ? call.access[slot] : problem.slots[slot].dense;
    data[slot] = call.data[slot], access[slot] = without_spans(given, g.y_size, inner.geometry.y_size);
  }
  data[x_slot] = x.data(), access[x_slot] = inner.slots[x_slot].dense;
  data[CP_WEIGHTS] = call.packed ? call.data[CP_WEIGHTS] : weights.data();
  access[CP_WEIGHTS] = inner.slots[CP_WEIGHTS].dense;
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
