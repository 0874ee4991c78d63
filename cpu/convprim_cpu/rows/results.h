// Where cpu:rows puts its sums: straight from the registers into the output, or through a buffer.
#pragma once

#include "convprim_cpu/epilogue/results.h"
#include "convprim_cpu/tasks/streams.h"

namespace convprim::CP_ISA {

// Rows of adjacent results.
template <class T>
struct RowsOut {
  T* data;
  int64_t row_pitch, columns;
  const T* bias = nullptr;  // one for all
  Bounds<T> bounds{};
  Streams* next = nullptr;  // of the next task

  template <int kRows, int kVectors>
  CP_INLINE void expect(int64_t, int64_t) const {
    if (next) next->fetch(kRows * kVectors);
  }

  template <int kRows, int kVectors>
  CP_INLINE void put(Vector<T> (&sums)[kRows][kVectors], int64_t row, int64_t vector) const {
    if (bias) {
      CP_UNROLL for (auto& own : sums) { CP_UNROLL for (auto& sum : own) sum += *bias; }
    }
    bounds.apply(sums);
    const int64_t wanted = columns - vector * kLanes<T>, pitch = row_pitch;
    T* to = data + row * pitch + vector * kLanes<T>;
    CP_UNROLL for (int r = 0; r < kRows; ++r, to += pitch) {
      CP_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (const int64_t spare = (v + 1) * kLanes<T> - wanted; v < kVectors - kShortRun || spare <= 0) {
          store(to + v * kLanes<T>, sums[r][v]);
        } else if (spare < kLanes<T>) {
          store_part(to + v * kLanes<T>, sums[r][v], int(spare));
        }
      }
    }
  }
};

// The same columns of some rows, which are `row_step` apart, in adjacent channels.
struct RowSpan {
  Site first;
  int64_t channels, rows, row_step, columns;
};

// The buffer is [row][channel][column].
template <class T>
class RowResults {
 public:
  RowResults(const Call& call, const Sweep& sweep, const cp_boxed_conf& conf)
      : epilogue_(call, sweep.out(call)), pitch_(conf.staged_pitch) {
    if constexpr (kIsInteger<T>) {
      requantises_ =
          !epilogue_.scatters() &&
          requantiser_.prepare(call.problem, epilogue_, sweep.groups * sweep.outputs, call.region<void>(conf.tables));
    } else {
      const auto chain = UsualChain<T>::of(call, call.region<T>(conf.tables), epilogue_, sweep, false).for_registers();
      bias_ = chain.bias, bounds_ = Bounds<T>::of(chain.activation);
      epilogue_.skip(chain.steps());
    }
    epilogue_.expect_whole_vectors();
    are_staged_ = !epilogue_.only_stores() || out_.dtype != kDtype<T> || out_.stride[kWidth] != 1;
  }

  bool are_staged() const { return are_staged_; }

  // For one of the span's channels. The buffer takes whole vectors.
  RowsOut<T> out_for(const RowSpan& span, int64_t index, T* staged) const {
    const T* bias = bias_ ? bias_ + span.first.at[kChannel] + index : nullptr;
    if (are_staged_)
      return {staged + index * pitch_, span.channels * pitch_, round_up(span.columns, kLanes<T>), bias, bounds_};
    T* data = reinterpret_cast<T*>(out_.data) + span.first.offset_in(out_) + index * out_.stride[kChannel];
    return {data, span.row_step * out_.stride[kHeight], span.columns, bias, bounds_};
  }

  void flush(const RowSpan& span, T* staged) const {
    if constexpr (kIsInteger<T>) {
      if (requantises_) return finish(span, requantise(span, staged));
    }
    finish(span, staged);
  }

 private:
  // One channel's rows at a time, or one row's channels.
  template <class Value>
  void finish(RowSpan span, Value* staged) const {
    if (span.channels == 1)
      return epilogue_.finish_row(Matrix{staged, span.columns, span.rows, 1, pitch_}, span.first, kHeight,
                                  span.row_step);
    for (int64_t row = 0; row < span.rows; ++row, span.first.at[kHeight] += span.row_step)
      epilogue_.finish_row(Matrix{staged + row * span.channels * pitch_, span.columns, span.channels, 1, pitch_},
                           span.first);
  }

  // The levels take the front of the buffer.
  uint8_t* requantise(const RowSpan& span, Integer* staged) const {
    const Requantiser own = requantiser_;  // which no store can change
    uint8_t* const levels = reinterpret_cast<uint8_t*>(staged);
    const int64_t pitch = pitch_, columns = span.columns;
    for (int64_t row = 0, start = 0; row < span.rows; ++row) {
      for (int64_t i = 0; i < span.channels; ++i, start += pitch) {
        for (int64_t at = start, channel = span.first.at[kChannel] + i; at < start + columns; at += kLanes<Integer>) {
          Vector<Integer> sums[1][1] = {{load(staged + at)}};
          own.apply<false>(sums, 0, channel, nullptr);
          store_low_bytes(levels + at, sums[0][0]);
        }
      }
    }
    return levels;
  }

  Epilogue epilogue_;
  const Tensor& out_ = epilogue_.out();
  const int64_t pitch_;
  const T* bias_ = nullptr;
  Bounds<T> bounds_;
  Requantiser requantiser_;
  bool are_staged_, requantises_ = false;
};

}  // namespace convprim::CP_ISA
