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

// The operand's values for the tile, in whole vectors: where they are, or in `buffer`.
template <class T>
__attribute__((noinline)) Matrix<const T> operand_for(const Tile<T>& tile, const Tensor& operand,
                                                      T (*buffer)[Tile<T>::kMaxLanes]) {
  const int lanes = tile.lanes;
  if (operand.dtype == kDtype<T> && operand.stride[tile.lane_axis] == 1 && lanes % kLanes<T> == 0)
    return tile.in(operand, reinterpret_cast<const T*>(operand.data));
  const auto fill = [=](T* row, T value) {
    for (int lane = 0; lane < lanes; lane += kLanes<T>) store(row + lane, broadcast(value));
  };
  Matrix<T> own{buffer[0], operand.data && operand.stride[tile.row_axis] ? tile.rows : 1, lanes, Tile<T>::kMaxLanes, 1};
  if (!operand.data) {
    fill(buffer[0], T(operand.value));
  } else {
    with_real_data(operand, [&](const auto* data) {
      const auto given = tile.in(operand, data);
      for (int row = 0; row < own.rows; ++row) {
        if (given.column_stride == 0) {
          fill(buffer[row], T(*given.at(row, 0)));
        } else {
          store(buffer[row] + (lanes - 1) / kLanes<T> * kLanes<T>, Vector<T>{});
          copy_run(given.at(row, 0), given.column_stride, buffer[row], 1, lanes);
        }
      }
    });
  }
  return {own.data, tile.rows, lanes, own.rows > 1 ? own.row_stride : 0, 1};
}

template <class T, class Function>
CP_INLINE void combine(Tile<T>& tile, const Tensor& operand, const Function& function) {
  alignas(64) T buffer[Tile<T>::kMaxRows][Tile<T>::kMaxLanes];
  const Matrix<const T> others = operand_for(tile, operand, buffer);
  for (int row = 0; row < others.rows; ++row) {
    T* values = tile.values[row];
    for (int lane = 0; lane < others.columns; lane += kLanes<T>)
      store(values + lane, function(load(values + lane), load(others.data + row * others.row_stride + lane)));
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
