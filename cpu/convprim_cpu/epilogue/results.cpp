#include "convprim_cpu/epilogue/results.h"

namespace convprim::CP_ISA {

template <class T>
UsualChain<T> UsualChain<T>::of(const Call& call, T* table, const Epilogue& epilogue, const Sweep& sweep,
                                bool takes_addend) {
  const cp_problem& problem = call.problem;
  UsualChain chain;
  if (epilogue.scatters()) return chain;
  const int64_t* size = sweep.out_size;
  const int64_t shape[] = {sweep.batch, sweep.groups * sweep.outputs, size[0], size[1], size[2]};
  int next = 0;
  const auto take_operand_like = [&](const Tensor& like) -> const T* {
    if (next == problem.step_count) return nullptr;
    const cp_step& step = problem.epilogue[next];
    if (step.kind != CP_SUM && !(step.kind == CP_ADD && step.alpha == 1 && step.beta == 0)) return nullptr;
    const Tensor& operand = epilogue.operand(next);
    if (operand.dtype != like.dtype || !operand.data || !same_strides(operand, like, shape)) return nullptr;
    ++next;
    return reinterpret_cast<const T*>(operand.data);
  };
  Tensor by_channel{};
  by_channel.dtype = table ? call.tensor(CP_BIAS).dtype : kDtype<T>, by_channel.stride[kChannel] = 1;
  chain.bias = take_operand_like(by_channel);
  if (chain.bias && table) {
    with_typed_data<T>(epilogue.operand(0), [&](const auto* data) { copy_run(data, 1, table, 1, shape[kChannel]); });
    chain.bias = table;
  }
  if (takes_addend) chain.addend = take_operand_like(epilogue.out());
  if (next < problem.step_count && problem.epilogue[next].slot < 0) chain.activation = &problem.epilogue[next];
  return chain;
}

template <class T>
Results<T>::Results(const Call& call, const Sweep& sweep, const cp_boxed_conf& conf, bool may_fuse)
    : sweep_(sweep), epilogue_(call, sweep.out(call)), staged_pitch_(conf.staged_pitch) {
  const Tensor& out = epilogue_.out();
  may_fuse &= !epilogue_.scatters();
  const bool has_channels_last = out.stride[kChannel] == 1;
  are_staged_ = !may_fuse || !has_channels_last || out.dtype != kDtype<T>;
  if (!may_fuse) return;
  if constexpr (kIsInteger<T>) {
    if (requantiser_.prepare(call.problem, epilogue_, sweep.groups * sweep.outputs, call.region<void>(conf.tables)))
      fused_.requantiser = &requantiser_, are_staged_ = !has_channels_last;
  } else {
    const bool takes_addend = conf.sections == 1;  // since it would join the first, and round each later one
    auto chain = UsualChain<T>::of(call, call.region<T>(conf.tables), epilogue_, sweep, takes_addend).for_registers();
    fused_.narrows = conf.bfloat16_in_place && has_channels_last && chain.steps() == call.problem.step_count;
    are_staged_ = !fused_.narrows && (are_staged_ || epilogue_.reads_out(chain.steps()));
    if (are_staged_ && chain.addend) chain = {chain.bias};
    epilogue_.skip(chain.steps());
    fused_.bias = chain.bias, fused_.addend = chain.addend;
    fused_.bounds = Bounds<T>::of(chain.activation);
  }
}

template <class T>
Target<T> Results<T>::target(const Box& box, Range channels, T* staged, int64_t first_staged) const {
  const int64_t channel = channels.first;
  Target<T> own = fused_;
  own.data = are_staged_ ? staged : reinterpret_cast<T*>(epilogue_.out().data);
  own.move_by(are_staged_ ? channel - first_staged : box.corner(channel).offset_in(epilogue_.out()));
  own.channel = channel;
  if (!are_staged_ || own.bias) own.spare = spare_lanes<T>(channels.count);
  if (own.bias) own.bias += channel;
  return own;
}

template <class T>
void Results<T>::flush(const Box& box, Range channels, T* staged) const {
  if (!are_staged_ && (fused_.requantises() || epilogue_.only_stores())) return;
  const Tensor& out = epilogue_.out();
  const int64_t width = box.at[2].count;
  const bool joins_rows = width == sweep_.out_size[2] && epilogue_.runs_on(kHeight, kWidth, width);
  const int64_t rows_at_once = joins_rows ? box.at[1].count : 1, pixels = rows_at_once * width;
  char* next = reinterpret_cast<char*>(staged);
  const int64_t step = pixels * staged_pitch_ * fused_.value_bytes();
  for (int64_t n = box.samples.first; n < box.samples.end(); ++n) {
    for (int64_t d = box.at[0].first; d < box.at[0].end(); ++d) {
      for (int64_t h = box.at[1].first; h < box.at[1].end(); h += rows_at_once, next += step) {
        const Site first{{n, channels.first, d, h, box.at[2].first}};
        const auto finish = [&](auto* data, int64_t pitch) {
          epilogue_.finish_row(Matrix{data, pixels, channels.count, pitch, 1}, first);
        };
        if (!are_staged_) {
          finish(reinterpret_cast<T*>(out.data) + first.offset_in(out), out.stride[kWidth]);
        } else if (fused_.requantises()) {
          finish(reinterpret_cast<uint8_t*>(next), staged_pitch_);
        } else {
          finish(reinterpret_cast<T*>(next), staged_pitch_);
        }
      }
    }
  }
}

CP_FOR_FLOAT_TYPES(CP_INSTANTIATE_CLASS, UsualChain)
CP_FOR_REAL_TYPES(CP_INSTANTIATE_CLASS, Results)

}  // namespace convprim::CP_ISA
