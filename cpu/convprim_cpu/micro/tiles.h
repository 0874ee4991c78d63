// The microkernel in every size, under up to four loops.
#pragma once

#include "convprim_cpu/micro/microkernel.h"
#include "convprim_cpu/runtime/signals.h"
#include "convprim_cpu/tasks/long_sums.h"

namespace convprim::CP_ISA {

struct Loops {
  Loop at[4];  // the innermost comes last

  // Joins the loops that run on from one another, and drops those of one step.
  Loops simplified() const;
  int64_t steps() const { return at[0].count * at[1].count * at[2].count * at[3].count; }
};

// Tiles share a call up to so many steps: in any case, and where none of them fetches ahead.
constexpr int kShallowSteps = 64, kDeepSteps = 256;
constexpr int kMostTakenRows = 64;  // by a tile unit, which must be set up for each run

// What `run_shallow` fetches for each row, at these distances from its start in the target and in the source.
struct RowsAhead {
  int64_t out_bytes = 0, in_bytes = 0, in_lines = 0;
};

constexpr cp_boxed_conf kPlainConf{};  // for callers that have none: no tile unit, and no prefetch of the panel

struct UnitWork {
  cp_unit unit;
  int vectors;
  int64_t row_pitch;  // between most neighbours in the source, which must have 15 more to spare
};

template <class T>
void run_on_unit(const UnitWork& work, const T* source, const Row* rows, int count, const T* panel, const Loops& loops,
                 const Target<T>& target);

template <class T>
class Tiles {
 public:
  // `word_values` is how many values a step takes from a row: bytes, bfloat16, or for CP_REPEATED_WEIGHTS floats.
  Tiles(const cp_boxed_conf& conf, cp_form form, int vectors, int word_values = 1, int64_t row_pitch = 0);

  int next_rows(int64_t left) const { return int(next_share(left, most_rows_)); }
  void run(const T* source, const Row* rows, int count, const T* panel, const Loops& loops, const Target<T>& target,
           Ahead& ahead) const {
    if constexpr (sizeof(T) == 4) {
      if (work_.unit != CP_VECTORS) return run_on_unit(work_, source, rows, count, panel, loops, target);
    }
    functions_->by_rows[count - 1](source, rows, panel, loops, target, ahead, fetches_panel_);
  }
  void run_all(const T* source, const Row* rows, int64_t count, const T* panel, const Loops& loops,
               const Target<T>& target, Ahead& ahead) const {
    for (int taken; count > 0; count -= taken, rows += taken)
      run(source, rows, taken = next_rows(count), panel, loops, target, ahead);
  }

  // As `run`, but a long sum leaves the registers for the target now and then. See long_sums.h.
  void run_long(const T* source, const Row* rows, int count, const T* panel, const Loops& loops,
                const Target<T>& target, Ahead& ahead) const {
    if (loops.steps() <= 2 * kLongestRun) return run(source, rows, count, panel, loops, target, ahead);
    run_in_pieces(source, rows, count, panel, loops, target, ahead);
  }

  // How many of `left` rows `run_shallow` can take.
  int64_t shallow_rows(const Loops& loops, int64_t left, int64_t most_steps = kShallowSteps) const {
    const bool is_shallow = loops.at[0].count == 1 && loops.at[1].count == 1 && loops.steps() <= most_steps;
    return is_shallow && functions_->shallow && work_.unit == CP_VECTORS ? left / most_rows_ * most_rows_ : 0;
  }
  void run_shallow(const T* source, const Row* rows, int64_t count, const T* panel, const Loops& loops,
                   const Target<T>& target, const RowsAhead& ahead) const {
    functions_->shallow(source, rows, rows + count, panel, loops, target, ahead);
  }

  struct Functions {
    void (*by_rows[kTileRows])(const T*, const Row*, const T*, const Loops&, const Target<T>&, Ahead&, bool);
    void (*shallow)(const T*, const Row*, const Row*, const T*, const Loops&, const Target<T>&, const RowsAhead&);
  };

 private:
  void run_in_pieces(const T* source, const Row* rows, int count, const T* panel, Loops loops, Target<T> target,
                     Ahead& ahead) const;

  const Functions* functions_;
  int most_rows_;
  bool fetches_panel_;
  UnitWork work_;
};

// Paces the fetching of `bytes` over `steps`.
CP_INLINE Ahead fetching(const void* start, int64_t bytes, int64_t steps) {
  return {static_cast<const char*>(start), lesser<int64_t>(kVectorBytes, ceil_div(bytes, greater<int64_t>(steps, 1)))};
}

}  // namespace convprim::CP_ISA
