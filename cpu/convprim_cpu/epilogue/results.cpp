#include "convprim_cpu/epilogue/results.h"

namespace convprim::CP_ISA {
namespace {

// The last vector overlaps the one before, so as to read nothing beyond the end of a row of `others`.
template <class T, class From>
void add_to_rows(Matrix<T> sums, Matrix<From> others) {
  const int64_t last = sums.columns - kLanes<T>;
  if (!kSame<const From, const T> || last < 0 || others.column_stride != 1) return add_matrix(others, sums);
  for (int64_t row = 0; row < sums.rows; ++row) {
    T* values = sums.at(row, 0);
    const T* added = reinterpret_cast<const T*>(others.at(row, 0));
    const Vector<T> overlapping = load(values + last) + load(added + last);
    for (int64_t at = 0; at < last; at += kLanes<T>) store(values + at, load(values + at) + load(added + at));
    store(values + last, overlapping);
  }
}

}  // namespace

template <class T>
UsualChain<T> UsualChain<T>::of(const Call& call, T* table, const Epilogue& epilogue, const Sweep& sweep,
                                bool takes_addend) {
  const cp_problem& problem = call.problem;
  UsualChain chain;
  if (epilogue.scatters()) return chain;
  const int64_t* size = sweep.out_size;
  const int64_t shape[] = {sweep.batch, sweep.groups * sweep.outputs, size[0], size[1], size[2]};
  int next = 0;
  const auto take_operand_like = [&](const Tensor& like) -> const char* {
    if (next == problem.step_count) return nullptr;
    const cp_step& step = problem.epilogue[next];
    if (step.kind != CP_SUM && !(step.kind == CP_ADD && step.alpha == 1 && step.beta == 0)) return nullptr;
    const Tensor& operand = epilogue.operand(next);
    if (operand.dtype != like.dtype || !operand.data || !same_strides(operand, like, shape)) return nullptr;
    ++next;
    return operand.data;
  };
  Tensor by_channel{};
  by_channel.dtype = table ? call.tensor(CP_BIAS).dtype : kDtype<T>, by_channel.stride[kChannel] = 1;
  chain.bias = reinterpret_cast<const T*>(take_operand_like(by_channel));
  if (chain.bias && table) {
    with_typed_data<T>(epilogue.operand(0), [&](const auto* data) { copy_run(data, 1, table, 1, shape[kChannel]); });
    chain.bias = table;
  }
  if (takes_addend) chain.addend = take_operand_like(epilogue.out());
  if (next < problem.step_count && problem.epilogue[next].slot < 0) chain.activation = &problem.epilogue[next++];
  chain.is_whole = next == problem.step_count;
  return chain;
}

template <class T>
void UsualChain<T>::finish(const Matrix<T>& sums, const Tensor& out, int64_t offset, int64_t row_step,
                           int64_t column_step) const {
  with_typed_data<T>(out, [&](auto* data) {
    const auto like_out = [&](auto* origin) {
      return Matrix{origin + offset, sums.rows, sums.columns, row_step, column_step};
    };
    if (addend) add_to_rows(sums, like_out(decltype(data)(addend)));
    if (activation) apply_unary(sums, *activation);
    copy_matrix(sums, like_out(data));
  });
}

template <class T>
Results<T>::Results(const Call& call, const Sweep& sweep, const cp_boxed_conf& conf, bool may_fuse)
    : sweep_(sweep), epilogue_(call, sweep.out(call)), staged_pitch_(conf.staged_pitch) {
  const Tensor& out = epilogue_.out();
  may_fuse &= !epilogue_.scatters();
  if constexpr (kIsInteger<T>) {
    is_fused_ = may_fuse && requantiser_.prepare(call.problem, epilogue_, sweep.groups * sweep.outputs,
                                                 call.region<void>(conf.tables));
    if (is_fused_) fused_.requantiser = &requantiser_;
    is_fused_ |= may_fuse && epilogue_.only_stores() && out.dtype == CP_INT32 && out.stride[kChannel] == 1;
    are_staged_ = !is_fused_ || out.stride[kChannel] != 1;
  } else {
    const bool fills_vectors = (is_thin(conf.form) ? sweep.groups : 1) * sweep.outputs % kLanes<T> == 0;
    const bool has_channels_last = out.stride[kChannel] == 1;
    chain_ = UsualChain<T>::of(call, call.region<T>(conf.tables), epilogue_, sweep, has_channels_last);
    const auto bounds = Bounds<T>::of(chain_.activation);
    const bool fits_registers = chain_.is_whole && (!chain_.activation || bounds.clamps);
    may_fuse &= fills_vectors || !chain_.activation || bounds.clamps;  // any other works on whole vectors
    fused_.narrows = conf.may_narrow && has_channels_last && fits_registers;
    const bool is_plain_output = fused_.narrows || (has_channels_last && out.dtype == kDtype<T>);
    is_fused_ =
        epilogue_.only_stores() || (may_fuse && (is_plain_output ? chain_.is_whole : fits_registers && !chain_.addend));
    are_staged_ = !is_fused_ || !may_fuse || !is_plain_output;
    chain_.is_whole &= has_channels_last;
    if (!is_fused_) return;
    fused_.bias = chain_.bias, fused_.addend = reinterpret_cast<const T*>(chain_.addend), fused_.bounds = bounds;
    if (bounds.clamps) chain_.activation = nullptr;
  }
}

template <class T>
Target<T> Results<T>::target(const Box& box, Range channels, T* staged, int64_t first_staged) const {
  const int64_t channel = channels.first;
  const int64_t offset = box.corner(channel).offset_in(epilogue_.out());
  Target<T> own = fused_;
  char* const origin = are_staged_ ? reinterpret_cast<char*>(staged) : epilogue_.out().data;
  own.data = reinterpret_cast<T*>(origin + (are_staged_ ? channel - first_staged : offset) * own.value_bytes());
  own.channel = channel;
  if (!are_staged_ || own.bias) own.spare = spare_lanes<T>(channels.count);
  if (own.bias) own.bias += channel;
  if (own.addend) own.addend = reinterpret_cast<const T*>(chain_.addend + offset * own.value_bytes());
  return own;
}

template <class T>
void Results<T>::flush(const Box& box, Range channels, T* staged) const {
  if (!are_staged_ && !chain_.activation) return;
  const Tensor& out = epilogue_.out();
  const int64_t* size = sweep_.out_size;
  const int64_t width = box.at[2].count;
  const bool joins_rows = width == size[2] && out.stride[kHeight] == width * out.stride[kWidth];
  const int64_t rows_at_once = joins_rows ? box.at[1].count : 1, pixels = rows_at_once * width;
  char* next = reinterpret_cast<char*>(staged);
  const int64_t step = pixels * staged_pitch_ * fused_.value_bytes();
  for (int64_t n = box.samples.first; n < box.samples.end(); ++n) {
    for (int64_t d = box.at[0].first; d < box.at[0].end(); ++d) {
      for (int64_t h = box.at[1].first; h < box.at[1].end(); h += rows_at_once, next += step) {
        const Matrix<T> sums{reinterpret_cast<T*>(next), pixels, channels.count, staged_pitch_, 1};
        const Site first{{n, channels.first, d, h, box.at[2].first}};
        const int64_t offset = first.offset_in(out);
        if (fused_.requantises()) {
          const auto levels = [&](char* data, int64_t pixel_step, int64_t channel_step) {
            return Matrix{reinterpret_cast<uint8_t*>(data), pixels, channels.count, pixel_step, channel_step};
          };
          copy_matrix(levels(next, staged_pitch_, 1),
                      levels(out.data + offset, out.stride[kWidth], out.stride[kChannel]));
          continue;
        }
        if constexpr (!kIsInteger<T>) {
          if (!are_staged_) {
            T* stored = reinterpret_cast<T*>(out.data) + offset;
            apply_unary(Matrix{stored, pixels, channels.count, out.stride[kWidth], 1}, *chain_.activation);
            continue;
          }
          const bool finishes_here =
              !is_fused_ && chain_.is_whole && round_up(channels.count, kLanes<T>) <= staged_pitch_;
          if (finishes_here && chain_.bias)
            add_to_rows(sums, Matrix{chain_.bias + channels.first, pixels, channels.count, 0, 1});
          if (is_fused_ || finishes_here) {
            chain_.finish(sums, out, offset, out.stride[kWidth], out.stride[kChannel]);
            continue;
          }
        }
        epilogue_.finish(sums, {first.pixel(size), pixels}, channels, size);
      }
    }
  }
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE_CLASS, UsualChain)
CP_FOR_REAL_TYPES(CP_INSTANTIATE_CLASS, Results)

}  // namespace convprim::CP_ISA
