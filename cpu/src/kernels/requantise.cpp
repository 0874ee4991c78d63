#include "cpu/src/kernels/requantise.h"

#include "cpu/src/kernels/simd.h"

namespace convprim::CP_ISA {
namespace {

using Floats = Vector<float>;
constexpr int kFloatLanes = kLanes<float>;
typedef uint8_t Bytes __attribute__((vector_size(kFloatLanes), aligned(1)));

// Within this, no product overflows or loses bits, so no NaN arises.
bool is_moderate(float scale) { return __builtin_fabsf(scale) > 0x1p-40f && __builtin_fabsf(scale) < 0x1p40f; }

CP_INLINE Bytes low_bytes(Vector<int32_t> words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i quarters = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  return Bytes(_mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(quarters), _mm256_extracti128_si256(quarters, 1))));
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

}  // namespace

bool requantise(const cp_problem& problem, const Epilogue& epilogue, const Matrix<Integer>& sums, const Site& first) {
  constexpr int64_t kMostChannels = 1024;
  const cp_quant& quant = problem.quant;
  const Tensor& out = epilogue.out();
  const int64_t channels = sums.columns, channel = first.at[kChannel];
  if (size_of(out.dtype) != 1 || out.stride[kChannel] != 1 || channels % kFloatLanes || channels > kMostChannels) return false;
  if (!is_moderate(quant.src_scale) || !is_moderate(quant.dst_scale) || quant.dst_scale < 0) return false;

  const cp_step *step = problem.epilogue, *end = step + problem.step_count;
  const Tensor* bias = step < end && step->kind == CP_SUM ? &epilogue.operand(0) : nullptr;
  step += bias != nullptr;
  const float lowest_level = (out.dtype == CP_INT8 ? -128.f : 0.f) - quant.dst_zero_point;
  float lowest = lowest_level * quant.dst_scale, highest = (lowest_level + 255) * quant.dst_scale;
  if (step < end && (step->kind == CP_RELU || step->kind == CP_CLIP)) {
    const auto in_range = [low = lowest, high = highest](float value) { return lesser(greater(value, low), high); };
    if (step->kind == CP_CLIP) highest = in_range(float(step->beta));
    lowest = in_range(step->kind == CP_CLIP ? float(step->alpha) : 0);
    ++step;
  }
  if (step < end || (bias && bias->dtype != CP_FLOAT32)) return false;

  float scales[kMostChannels], shifts[kMostChannels];
  Integer offsets[kMostChannels];
  const auto* table = static_cast<const float*>(quant.weights_scales);
  const Tensor& integers = epilogue.integer_bias();
  bool is_sound = true;
  for (int64_t i = 0; i < channels; ++i) {
    scales[i] = quant.src_scale * (table ? table[channel + i] : quant.weights_scale);
    shifts[i] = bias ? reinterpret_cast<const float*>(bias->data)[(channel + i) * bias->stride[kChannel]] : 0;
    offsets[i] = quant.has_integer_bias ? reinterpret_cast<const Integer*>(integers.data)[(channel + i) * integers.stride[kChannel]] : 0;
    is_sound &= is_moderate(scales[i]) & (shifts[i] == shifts[i]);
  }
  if (!is_sound) return false;

  // Two terms make the inverse good enough to find exact ties. Beside the anchor, a float's last place is worth 1, so
  // that addition rounds half to even and leaves the level in the low byte.
  const double inverse = 1 / double(quant.dst_scale);
  const Floats leading = broadcast(float(inverse)), trailing = broadcast(float(inverse - float(inverse)));
  const Floats anchor = broadcast(float(3 << 22) + quant.dst_zero_point), low = broadcast(lowest), high = broadcast(highest);
  char* pixel = out.data + first.offset_in(out);
  const Integer* row = sums.data;
  for (int64_t left = sums.rows, row_pitch = sums.row_stride, pitch = out.stride[kWidth]; left > 0; --left, row += row_pitch, pixel += pitch) {
    for (int64_t i = 0; i < channels; i += kFloatLanes) {
      const Floats whole = __builtin_convertvector(Vector<int32_t>(load(row + i) + load(offsets + i)), Floats);
      const Floats value = clamp(multiply_add(whole, load(scales + i), load(shifts + i)), low, high);
#if defined(__AVX2__)
      const Floats quotient = multiply_add(value, leading, value * trailing);
#else
      const Floats quotient = value / quant.dst_scale;
      (void)leading, (void)trailing;
#endif
      *reinterpret_cast<Bytes*>(pixel + i) = low_bytes(Vector<int32_t>(quotient + anchor));
    }
  }
  return true;
}

}  // namespace convprim::CP_ISA
