#include "convprim_cpu/epilogue/results.h"

namespace convprim::CP_ISA {

template <class T>
Results<T>::Results(const Call& call, const Sweep& sweep, const cp_boxed_conf& conf, bool may_fuse)
    : sweep_(sweep), epilogue_(call, sweep.out(call)), staged_pitch_(conf.staged_pitch) {
  const Tensor& out = epilogue_.out();
  may_fuse &= !epilogue_.scatters();
  if constexpr (kIsInteger<T>) {
    is_fused_ = may_fuse && requantiser_.prepare(call.problem, epilogue_, sweep.groups * sweep.outputs,
                                                 call.region<void>(conf.tables));
    if (is_fused_) fused_.requantiser = &requantiser_;
    are_staged_ = !is_fused_;
  } else {
    const bool can_store = may_fuse && out.dtype == kDtype<T> && out.stride[kChannel] == 1;
    is_fused_ = epilogue_.only_stores() || (may_fuse && fuse(call.problem, can_store));
    if (!is_fused_) fused_ = {};
    are_staged_ = !is_fused_ || !can_store;
  }
}

template <class T>
bool Results<T>::fuse(const cp_problem& problem, bool can_store) {
  const int64_t* size = sweep_.out_size;
  const int64_t shape[] = {sweep_.batch, sweep_.groups * sweep_.outputs, size[0], size[1], size[2]};
  int next = 0;
  const auto take_operand_like = [&](const Tensor& like) -> const T* {
    if (next == problem.step_count) return nullptr;
    const cp_step& step = problem.epilogue[next];
    if (step.kind != CP_SUM && !(step.kind == CP_ADD && step.alpha == 1 && step.beta == 0)) return nullptr;
    const Tensor& operand = epilogue_.operand(next);
    if (operand.dtype != kDtype<T> || !same_strides(operand, like, shape)) return nullptr;
    ++next;
    return reinterpret_cast<const T*>(operand.data);
  };
  Tensor by_channel{};
  by_channel.stride[kChannel] = 1;
  fused_.bias = take_operand_like(by_channel);
  if (can_store) fused_.addend = take_operand_like(epilogue_.out());
  if (next == problem.step_count) return true;
  const cp_step& last = problem.epilogue[next];
  fused_.clamps = true;
  if constexpr (!kIsInteger<T>) fused_.lowest = T(Clamp::of(last).lowest), fused_.highest = T(Clamp::of(last).highest);
  return next + 1 == problem.step_count && Clamp::does(last);
}

template <class T>
Target<T> Results<T>::target(const Box& box, int64_t channel, T* staged) const {
  const int64_t offset = box.corner(channel).offset_in(epilogue_.out());
  Target<T> own = fused_;
  own.data = are_staged_ ? staged : reinterpret_cast<T*>(epilogue_.out().data + offset * own.value_bytes());
  own.channel = channel;
  if (own.bias) own.bias += channel;
  if (own.addend) own.addend += offset;
  return own;
}

template <class T>
void Results<T>::flush(const Box& box, Range channels, const T* staged) const {
  if (!are_staged_) return;
  const Tensor& out = epilogue_.out();
  const int64_t* size = sweep_.out_size;
  const int64_t width = box.at[2].count;
  const bool joins_rows = width == size[2] && out.stride[kHeight] == width * out.stride[kWidth];
  const int64_t rows_at_once = joins_rows ? box.at[1].count : 1, pixels = rows_at_once * width;
  for (int64_t n = box.samples.first; n < box.samples.end(); ++n) {
    for (int64_t d = box.at[0].first; d < box.at[0].end(); ++d) {
      for (int64_t h = box.at[1].first; h < box.at[1].end(); h += rows_at_once, staged += pixels * staged_pitch_) {
        const Matrix<T> sums{const_cast<T*>(staged), pixels, channels.count, staged_pitch_, 1};
        const Site first{{n, channels.first, d, h, box.at[2].first}};
        if constexpr (!kIsInteger<T>) {
          if (is_fused_) {
            const int64_t offset = first.offset_in(out);
            with_typed_data<T>(out, [&](auto* data) {
              copy_matrix(sums,
                          matrix_at(data + offset, pixels, channels.count, out.stride[kWidth], out.stride[kChannel]));
            });
            continue;
          }
        }
        epilogue_.finish(sums, {first.pixel(size), pixels}, channels, size);
      }
    }
  }
}

#define INSTANTIATE(T) template class Results<T>;
CP_FOR_REAL_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
