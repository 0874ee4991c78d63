#include "convprim_cpu/epilogue/epilogue.h"
#include "convprim_cpu/isa/vector_math.h"

namespace convprim::CP_ISA {
namespace {

// Each step of a series waits for the last, so the costly functions take several vectors side by side.
constexpr int kSideBySide = 4;

// Where the vectors run out, the last one is taken again.
template <int kCount = 1, class T, class Function>
CP_INLINE void map(Matrix<T> sums, const Function& function) {
  for (int64_t row = 0, lane = 0; row < sums.rows;) {
    T* places[kCount];
    Vector<T> results[kCount];
    CP_UNROLL for (int i = 0; i < kCount; ++i) {
      places[i] = i && row == sums.rows ? places[i - 1] : sums.data + row * sums.row_stride + lane;
      if ((lane += kLanes<T>) >= sums.columns) lane = 0, row = lesser(row + 1, sums.rows);
    }
    CP_UNROLL for (int i = 0; i < kCount; ++i) results[i] = function(load(places[i]));
    CP_UNROLL for (int i = 0; i < kCount; ++i) store(places[i], results[i]);
  }
}

template <class T>
__attribute__((noinline)) void convert_operand(const Tensor& operand, int64_t offset, int64_t step, int lanes,
                                               T* buffer) {
  if (step == 0) {
    T value = T(operand.value);
    if (operand.data) with_real_data(operand, [&](const auto* data) { value = T(data[offset]); });
    for (int lane = 0; lane < lanes; lane += kLanes<T>) store(buffer + lane, broadcast(value));
  } else {
    store(buffer + (lanes - 1) / kLanes<T> * kLanes<T>, Vector<T>{});
    with_real_data(operand, [&](const auto* data) { copy_run(data + offset, step, buffer, 1, lanes); });
  }
}

template <class T, class Function>
CP_INLINE void combine(Tile<T>& tile, const Tensor& operand, const Function& function) {
  const int64_t step = operand.stride[tile.lane_axis];
  const bool in_place = operand.dtype == kDtype<T> && step == 1 && tile.lanes % kLanes<T> == 0;
  alignas(64) T buffer[Tile<T>::kMaxLanes];
  for (int row = 0; row < tile.rows; ++row) {
    const int64_t offset = tile.sites[row].offset_in(operand);
    if (!in_place) convert_operand(operand, offset, step, tile.lanes, buffer);
    const T* others = in_place ? reinterpret_cast<const T*>(operand.data) + offset : buffer;
    T* values = tile.values[row];
    for (int lane = 0; lane < tile.lanes; lane += kLanes<T>) {
      store(values + lane, function(load(values + lane), load(others + lane)));
    }
  }
}

}  // namespace

// Each comparison is false for NaN, which therefore passes through.
template <class T>
void apply_unary(const Matrix<T>& sums, const cp_step& step) {
  using V = Vector<T>;
  using M = Math<T>;
  const T alpha = T(step.alpha), beta = T(step.beta);
  const auto hardsigmoid = [](V x) { return M::clamp(x + 3, 0, 6) / 6; };
  // clang-format off
  switch (step.kind) {
    case CP_RELU:        return map(sums, [&](V x) { return x < 0 ? V{} : x; });
    case CP_LEAKY_RELU:  return map(sums, [&](V x) { return x > 0 ? x : alpha * x; });
    case CP_CLIP:        return map(sums, [&](V x) { return M::clamp(x, alpha, beta); });
    case CP_LINEAR:      return map(sums, [&](V x) { return alpha * x + beta; });
    case CP_SIGMOID:     return map<kSideBySide>(sums, [&](V x) { return M::sigmoid(x); });
    case CP_TANH:        return map<kSideBySide>(sums, [&](V x) { return M::tanh(x); });
    case CP_GELU:        return map<kSideBySide>(sums, [&](V x) { return x / 2 * M::erfc(x * T(-0.70710678118654752)); });
    // (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 sqrt(2 / pi).
    case CP_GELU_TANH:   return map<kSideBySide>(sums, [&](V x) {
                           return x / M::sigmoid_divisor(T(1.5957691216057308) * (x + T(0.044715) * x * x * x)); });
    case CP_SILU:        return map<kSideBySide>(sums, [&](V x) { return x / M::sigmoid_divisor(x); });
    case CP_ELU:         return map<kSideBySide>(sums, [&](V x) { return x > 0 ? x : alpha * M::expm1(x); });
    case CP_SOFTPLUS:    return map<kSideBySide>(sums, [&](V x) { return M::softplus(x); });
    case CP_MISH:        return map<kSideBySide>(sums, [&](V x) { return M::mish(x); });
    case CP_HARDSWISH:   return map(sums, [&](V x) { return x * hardsigmoid(x); });
    case CP_HARDSIGMOID: return map(sums, hardsigmoid);
    case CP_ABS:         return map(sums, [&](V x) { return M::abs(x); });
    case CP_EXP:         return map<kSideBySide>(sums, [&](V x) { return M::exp(x); });
    case CP_LOG:         return map(sums, [&](V x) { return M::log(x); });
    case CP_SQRT:        return map(sums, [&](V x) { return M::sqrt(x); });
    case CP_SQUARE:      return map(sums, [&](V x) { return x * x; });
    case CP_POW:         return map(sums, [&](V x) { return M::pow(x, alpha); });
    case CP_ROUND:       return map(sums, [&](V x) { return M::round(x); });
    default:             return;
  }
  // clang-format on
}

template <class T>
void apply_post_op(Tile<T>& tile, const cp_step& step, const Tensor& operand) {
  using V = Vector<T>;
  const T alpha = T(step.alpha), beta = T(step.beta);
  const auto binary = [&](const auto& function) {
    combine(tile, operand, [&](V x, V other) { return function(x, alpha * (other - beta)); });
  };
  // clang-format off
  switch (step.kind) {
    case CP_ADD:         return binary([](V x, V y) { return x + y; });
    case CP_SUB:         return binary([](V x, V y) { return x - y; });
    case CP_MUL:         return binary([](V x, V y) { return x * y; });
    case CP_DIV:         return binary([](V x, V y) { return x / y; });
    case CP_MAXIMUM:     return binary([](V x, V y) { return (x < y) | (y != y) ? y : x; });
    case CP_MINIMUM:     return binary([](V x, V y) { return (x > y) | (y != y) ? y : x; });
    case CP_PRELU:       return binary([](V x, V y) { return x > 0 ? x : x * y; });
    case CP_SUM:         return combine(tile, operand, [](V x, V y) { return x + y; });
    default:             return apply_unary(tile.matrix(), step);
  }
  // clang-format on
}

void quantise(const Tile<float>& tile, const cp_quant& quant, cp_dtype dtype,
              uint8_t (*levels)[Tile<float>::kMaxLanes]) {
  using M = Math<float>;
  const float zero_point = float(quant.dst_zero_point), lowest = float(lowest_byte(dtype));
  // Only the zero point's last bit bears on a tie. Adding the rest first would cost the quotient its low bits.
  const float odd = float(quant.dst_zero_point & 1);
  const float scale = quant.dst_scale;
  for (int row = 0, rows = tile.rows, lanes = tile.lanes; row < rows; ++row) {
    for (int lane = 0; lane < lanes; lane += kLanes<float>) {
      const M::V rounded = M::round(load(tile.values[row] + lane) / scale + odd);
      const M::V level = M::clamp(rounded + (zero_point - odd), lowest, lowest + 255);
      const auto whole = __builtin_convertvector(level == level ? level : M::all(zero_point), Vector<int32_t>);
      store_low_bytes(levels[row] + lane, Vector<Integer>(whole));
    }
  }
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, apply_unary)
CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, apply_post_op)

}  // namespace convprim::CP_ISA
