// Bias, post-ops and the store to the output, on small tiles of finished sums.
#pragma once

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

// A rectangle of the output.
template <class T>
struct Tile {
  static constexpr int kMaxRows = 16, kMaxLanes = 64;

  alignas(64) T values[kMaxRows][kMaxLanes];
  Site corner;
  int rows, lanes;
  Axis row_axis, lane_axis;

  Matrix<T> matrix() { return {values[0], rows, lanes, kMaxLanes, 1}; }
  // The same rectangle of a tensor.
  template <class Value>
  Matrix<Value> in(const Tensor& tensor, Value* data) const {
    return {data + corner.offset_in(tensor), rows, lanes, tensor.stride[row_axis], tensor.stride[lane_axis]};
  }
};

// These three work on whole vectors, so the lanes up to the next multiple of one must hold numbers too.
template <class T>
void apply_unary(const Matrix<T>& sums, const cp_step& step);
template <class T>
void apply_post_op(Tile<T>& tile, const cp_step& step, const Tensor& operand);
// The bytes of an 8-bit output.
void quantise(const Tile<float>& tile, const cp_quant& quant, cp_dtype dtype,
              uint8_t (*levels)[Tile<float>::kMaxLanes]);

// ReLU and clip, which kernels can apply in their registers.
struct Clamp {
  double lowest, highest;

  static bool does(const cp_step& step) { return step.kind == CP_RELU || step.kind == CP_CLIP; }
  static Clamp of(const cp_step& step) {
    return step.kind == CP_RELU ? Clamp{0, __builtin_inf()} : Clamp{step.alpha, step.beta};
  }
};

class Epilogue {
 public:
  Epilogue(const Call& call, const Tensor& out);

  const Tensor& out() const { return out_; }
  const Tensor& integer_bias() const { return integer_bias_; }
  const Tensor& operand(int step) const { return operands_[step]; }
  bool scatters() const { return problem_.scatter_rows >= 0; }
  bool only_stores() const { return problem_.step_count == 0 && !problem_.quant.has_integer_bias && !scatters(); }

  // `sums` has a row for each of these pixels of an image of `size`, and a column for each of these channels.
  template <class T>
  void finish(const Matrix<T>& sums, Range pixels, Range channels, const int64_t* size) const;
  // The same for pixels of one row, from `corner` on. The columns may instead be the rows below, in one channel.
  template <class T>
  void finish_row(const Matrix<T>& sums, const Site& corner, Axis column_axis = kChannel) const;

 private:
  template <class T>
  void finish(Tile<T>& tile) const;

  const cp_problem& problem_;
  Tensor out_, integer_bias_;
  const Scatter scatter_;
  Tensor operands_[CP_MAX_STEPS];
};

}  // namespace convprim::CP_ISA
