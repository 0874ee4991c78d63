// Bias, post-ops and the store to the output, on tiles of finished sums.
#pragma once

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

constexpr int kTileValues = 2048;  // which stay in L1, beside those of an operand

// A rectangle of the output. Where one axis runs on into the next in every array, it may reach beyond the first's end.
template <class T>
struct Tile {
  Matrix<T> values;
  Site corner;
  Axis row_axis, lane_axis;
  int64_t row_step = 1;

  // The same rectangle of a tensor.
  template <class Value>
  Matrix<Value> in(const Tensor& tensor, Value* data) const {
    return {data + corner.offset_in(tensor), values.rows, values.columns, row_step * tensor.stride[row_axis],
            tensor.stride[lane_axis]};
  }
  // The same rectangle in a buffer, whose rows are whole vectors.
  template <class Value>
  Tile<Value> in(Value* buffer) const {
    const Matrix own{buffer, values.rows, values.columns, round_up(values.columns, kLanes<float>), 1};
    return {own, corner, row_axis, lane_axis, row_step};
  }
};

// These four work on whole vectors, so the lanes up to the next multiple of one must hold numbers too.
template <class T>
void apply_unary(const Matrix<T>& sums, const cp_step& step);
template <class T>
void apply_post_op(const Tile<T>& tile, const cp_step& step, const Tensor& operand);
void dequantise(const Tile<Integer>& sums, const Tensor& bias, float src_scale, const Tensor& weights_scales,
                const Matrix<float>& values);
// Beside it a float's last place is worth 1, so adding it rounds half to even and leaves the level in the low byte.
constexpr float kLevelAnchor = 3 << 22;
// To the bytes of an 8-bit output.
void quantise(const Matrix<float>& values, const cp_quant& quant, cp_dtype dtype, const Matrix<uint8_t>& levels);

// Fills the rest of each row's last vector with zeros.
template <class From, class T>
void read_whole_vectors(const Matrix<From>& from, T* to, int64_t pitch) {
  const int64_t last = (from.columns - 1) / kLanes<T> * kLanes<T>;
  const bool fills = from.columns % kLanes<T> == 0 || (kSame<const From, const T> && from.column_stride == 1);
  for (int64_t row = 0; !fills && row < from.rows; ++row) store(to + row * pitch + last, Vector<T>{});
  read_rows(from, to, pitch);
}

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
  bool only_stores() const { return first_step_ == problem_.step_count && !integer_bias_.data && !scatters(); }
  // Whether the output is also the operand of a step from this one on.
  bool reads_out(int step) const;
  // Whether a step on one axis is `count` on the other, in every array.
  bool runs_on(Axis outer, Axis inner, int64_t count) const;
  // Of the first steps, which the kernel applies itself.
  void skip(int count) { first_step_ = count; }
  // The sums' rows then have numbers up to a whole vector, which may be overwritten too.
  void expect_whole_vectors() { has_whole_vectors_ = true; }

  // `sums` has a row for each of these pixels of an image of `size`, and a column for each of these channels. It is
  // overwritten, and may be that part of the output itself.
  template <class T>
  void finish(const Matrix<T>& sums, Range pixels, Range channels, const int64_t* size) const;
  // The same for pixels of one row, from `corner` on. The columns may instead be rows below, in one channel.
  // Bytes are finished levels, which are only stored.
  template <class T>
  void finish_row(const Matrix<T>& sums, const Site& corner, Axis column_axis = kChannel,
                  int64_t column_step = 1) const;

 private:
  template <class T>
  void finish_in_tiles(Tile<T>& tile) const;
  template <class T>
  void finish(const Tile<T>& tile) const;
  template <class T>
  void write(const Tile<T>& tile) const;

  const cp_problem& problem_;
  int first_step_ = 0;
  bool has_whole_vectors_ = false;
  Tensor out_, integer_bias_, weights_scales_;
  const Scatter scatter_;
  Tensor operands_[CP_MAX_STEPS];
};

}  // namespace convprim::CP_ISA
