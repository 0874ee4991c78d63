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

// An operand's values for a tile, in whole vectors: where they are, or in a buffer.
template <class T>
class Operand {
 public:
  template <class Value>
  __attribute__((noinline)) Operand(const Tile<Value>& tile, const Tensor& operand) {
    if (!operand.data) {
      store(buffer_, broadcast(T(operand.value)));
      return;
    }
    with_real_data(operand, [&](const auto* data) {
      auto given = tile.in(operand, data);
      given.rows = given.row_stride ? given.rows : 1;
      values_.column_stride = given.column_stride != 0;
      if (operand.dtype == kDtype<T> && given.column_stride == 1 && given.columns % kLanes<T> == 0) {
        values_.data = reinterpret_cast<const T*>(given.data), values_.row_stride = given.row_stride;
        return;
      }
      const int64_t pitch = given.column_stride ? round_up(given.columns, kLanes<T>) : kLanes<T>;
      values_.row_stride = given.rows > 1 ? pitch : 0;
      if (given.column_stride) return read_whole_vectors(given, buffer_, pitch);
      for (int64_t row = 0; row < given.rows; ++row) store(buffer_ + row * pitch, broadcast(T(*given.at(row, 0))));
    });
  }
  // Only its data and strides count. A stride is 0 where one vector serves the whole axis.
  Matrix<const T> values() const { return values_; }

 private:
  Matrix<const T> values_{buffer_, 0, 0, 0, 0};
  alignas(kLineBytes) T buffer_[kTileValues];
};

// Calls body(row, first lane).
template <class T, class Body>
CP_INLINE void for_each_vector(Matrix<T> values, const Body& body) {
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t lane = 0; lane < values.columns; lane += kLanes<T>) body(row, lane);
  }
}

template <class T, class Function>
CP_INLINE void combine(const Tile<T>& tile, const Tensor& operand, const Function& function) {
  const Operand<T> own(tile, operand);
  for_each_vector(tile.values, [&, sums = tile.values, others = own.values()](int64_t row, int64_t lane) {
    T* const values = sums.at(row, 0) + lane;
    store(values, function(load(values), load(others.at(row, lane))));
  });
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
void apply_post_op(const Tile<T>& tile, const cp_step& step, const Tensor& operand) {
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
    default:             return apply_unary(tile.values, step);
  }
  // clang-format on
}

void dequantise(const Tile<Integer>& sums, const Tensor& bias, float src_scale, const Tensor& weights_scales,
                const Matrix<float>& values) {
  const Operand<Integer> own_bias(sums, bias);
  const Operand<float> own_scales(sums, weights_scales);
  const Matrix<const Integer> offsets = own_bias.values();
  const Matrix<const float> scales = own_scales.values();
  for_each_vector(values, [=, from = sums.values](int64_t row, int64_t lane) {
    const auto whole = Vector<int32_t>(load(from.at(row, 0) + lane) + load(offsets.at(row, lane)));
    store(values.at(row, 0) + lane,
          __builtin_convertvector(whole, Vector<float>) * src_scale * load(scales.at(row, lane)));
  });
}

void quantise(const Matrix<float>& values, const cp_quant& quant, cp_dtype dtype, const Matrix<uint8_t>& levels) {
  const float scale = quant.dst_scale, anchor = kLevelAnchor + quant.dst_zero_point;
  const float lowest = float(lowest_byte(dtype) - quant.dst_zero_point);
  for_each_vector(values, [=](int64_t row, int64_t lane) {
    const Vector<float> level = Math<float>::clamp(load(values.at(row, 0) + lane) / scale, lowest, lowest + 255);
    store_low_bytes(levels.at(row, 0) + lane, Vector<Integer>((level == level ? level : 0) + anchor));
  });
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, apply_unary)
CP_FOR_FLOAT_TYPES(CP_INSTANTIATE, apply_post_op)

}  // namespace convprim::CP_ISA
