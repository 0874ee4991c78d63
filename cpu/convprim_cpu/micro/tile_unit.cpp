// The microkernel on a tile unit, for words of two bfloat16 values or of four bytes. It takes the same panels.
#include "convprim_cpu/isa/amx.h"
#include "convprim_cpu/micro/tiles.h"

namespace convprim::CP_ISA {
namespace {

// Rows that lie a whole number of pitches apart, and so share a tile. Its other lines give sums that are dropped, and
// may lie beyond the last row.
struct EvenRows {
  const Row* rows;
  int count = 0, lines[kUnitRows];

  EvenRows(const Row* first, const Row* end, int64_t pitch) : rows(first) {
    for (int line = 0; line < kUnitRows && rows + count < end; ++line) {
      if (rows[count].in == first->in + line * pitch) lines[count++] = line;
    }
  }
};

template <class T>
using TileSums = T[kUnitRows][kPanelWidth<T>];

// One or two tiles of rows by one or two vectors of the panel.
template <bool kHasTwoTiles, bool kHasTwoVectors, class Unit, class T>
void multiply(Unit& unit, const T* const (&starts)[2], int64_t pitch, const T* panel, const Loops& loops, int depth,
              T* sums) {
  constexpr int kRows = kFirstRowsTile, kSteps = kFirstStepsTile;
  const Loop& each = loops.at[3];
  const Loop blocks{each.count / depth, each.row_step * depth, each.panel_step * depth};
  const int64_t row_bytes = pitch * sizeof(T), step_bytes = each.panel_step * sizeof(T);
  unit.template zero<0>(), unit.template zero<1>(), unit.template zero<2>(), unit.template zero<3>();
  for (Walk<T> outer{loops.at[0], 0, panel}; outer.goes_on(); outer.step()) {
    for (Walk<T> middle = outer.inside(loops.at[1]); middle.goes_on(); middle.step()) {
      for (Walk<T> inner = middle.inside(loops.at[2]); inner.goes_on(); inner.step()) {
        for (Walk<T> block = inner.inside(blocks); block.goes_on(); block.step()) {
          unit.template load<kRows>(starts[0] + block.at, row_bytes);
          unit.template load<kSteps>(block.panel, step_bytes);
          unit.template add_products<T, 0, kRows, kSteps>();
          if (kHasTwoVectors) unit.template load<kSteps + 1>(block.panel + kLanes<T>, step_bytes);
          if (kHasTwoVectors) unit.template add_products<T, 1, kRows, kSteps + 1>();
          if (kHasTwoTiles) unit.template load<kRows + 1>(starts[1] + block.at, row_bytes);
          if (kHasTwoTiles) unit.template add_products<T, 2, kRows + 1, kSteps>();
          if (kHasTwoTiles && kHasTwoVectors) unit.template add_products<T, 3, kRows + 1, kSteps + 1>();
        }
      }
    }
  }
  constexpr int64_t kPitchBytes = kPanelWidth<T> * sizeof(T), kSecondTile = kUnitRows * kPanelWidth<T>;
  unit.template store<0>(sums, kPitchBytes);
  if (kHasTwoVectors) unit.template store<1>(sums + kLanes<T>, kPitchBytes);
  if (kHasTwoTiles) unit.template store<2>(sums + kSecondTile, kPitchBytes);
  if (kHasTwoTiles && kHasTwoVectors) unit.template store<3>(sums + kSecondTile + kLanes<T>, kPitchBytes);
}

template <class T, int kVectors = kTileVectors>
void finish_rows(const EvenRows& own, const TileSums<T>& sums, int vectors, const Target<T>& target) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return finish_rows<T, kVectors - 1>(own, sums, vectors, target);
  }
  const Target<T> to = target;
  for (int i = 0, count = own.count; i < count; ++i) {
    Vector<T> row[1][kVectors];
    CP_UNROLL for (int v = 0; v < kVectors; ++v) row[0][v] = load(sums[own.lines[i]] + v * kLanes<T>);
    finish<CP_BROADCAST>(row, own.rows + i, to);
  }
}

template <class Unit, class T>
void run_on(const UnitWork& work, const T* source, const Row* rows, const Row* end, const T* panel, const Loops& loops,
            const Target<T>& target) {
  int depth = loops.at[3].row_step == 1 ? kUnitDepth : 1;
  while (loops.at[3].count % depth) --depth;
  Unit unit(depth);
  while (rows < end) {
    const EvenRows first(rows, end, work.row_pitch), second(rows + first.count, end, work.row_pitch);
    const T* const starts[] = {source + rows->in, second.count ? source + second.rows->in : nullptr};
    alignas(64) TileSums<T> sums[2];
    for (int v = 0; v < work.vectors; v += 2) {
      const bool has_two = v + 1 < work.vectors;
      const auto function = second.count ? has_two ? multiply<true, true, Unit, T> : multiply<true, false, Unit, T>
                            : has_two    ? multiply<false, true, Unit, T>
                                         : multiply<false, false, Unit, T>;
      function(unit, starts, work.row_pitch, panel + v * kLanes<T>, loops, depth, sums[0][0] + v * kLanes<T>);
    }
    finish_rows(first, sums[0], work.vectors, target), finish_rows(second, sums[1], work.vectors, target);
    rows += first.count + second.count;
  }
}

}  // namespace

template <class T>
void run_on_unit(const UnitWork& work, const T* source, const Row* rows, int count, const T* panel, const Loops& loops,
                 const Target<T>& target) {
#ifdef CP_HAS_AMX
  if (work.unit == CP_AMX) return run_on<AmxUnit>(work, source, rows, rows + count, panel, loops, target);
#endif
  run_on<StandInUnit>(work, source, rows, rows + count, panel, loops, target);
}

CP_INSTANTIATE(float, run_on_unit)
CP_INSTANTIATE(Integer, run_on_unit)

}  // namespace convprim::CP_ISA
