// Copies between any two views. NumPy's copy goes value by value, and between orders takes many times as long as a
// filter.
#include "convprim_cpu/reordering/copy.h"

#include "convprim_conf/runtime/axes.h"
#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {
namespace {

constexpr int kMostAxes = sizeof cp_copy_job::shape / sizeof(int64_t);
constexpr int64_t kTileBytes = 16 << 10, kTaskBytes = 256 << 10, kCrowdingBytes = 2048;
// Of a tile that transposes.
template <class T>
constexpr int64_t kTileHeight = sizeof(T) == 1    ? 128
                                : sizeof(T) <= 4  ? 64
                                : sizeof(T) <= 16 ? 32
                                                  : 16;
template <class T>
constexpr int64_t kTileWidth = kTileBytes / sizeof(T) / kTileHeight<T>;

struct CopiedAxis {
  int64_t size = 1, from_step = 0, to_step = 0;
};

// A broadcast axis counts as the farthest.
uint64_t distance(int64_t step) { return uint64_t(step < 0 ? -step : step) - 1; }

// Into L2.
template <int kCount, class T>
CP_INLINE void fetch(const T* run) {
  CP_UNROLL for (int at = 0; at < kCount; at += kLineValues<T>) __builtin_prefetch(run + at, 0, 2);
}

// Axes that are counted as one, the innermost first.
struct JoinedAxes {
  CopiedAxis at[kMostAxes];
  int count = 0;
  int64_t size = 1;

  void add(CopiedAxis axis) { at[count++] = axis, size *= axis.size; }
  CopiedAxis take(int index) {
    const CopiedAxis axis = at[index];
    for (--count, size /= axis.size; index < count; ++index) at[index] = at[index + 1];
    return axis;
  }
  // Takes from `others` an axis that goes on where these end, by this step.
  bool extend(JoinedAxes& others, int64_t CopiedAxis::* step) {
    for (int i = 0; i < others.count; ++i) {
      if (others.at[i].*step == size * (at[0].*step)) return add(others.take(i)), true;
    }
    return false;
  }

  struct Cursor {
    const JoinedAxes& axes;
    int64_t from = 0, to = 0, place[kMostAxes];

    Cursor(const JoinedAxes& axes, int64_t index) : axes(axes) {
      for (int i = 0; i < axes.count; index /= axes.at[i++].size) move(i, place[i] = index % axes.at[i].size);
    }
    CP_INLINE void move(int i, int64_t steps) {
      from += steps * axes.at[i].from_step, to += steps * axes.at[i].to_step;
    }
    CP_INLINE void advance() {
      for (int i = 0; i < axes.count; ++i) {
        if (move(i, 1); ++place[i] < axes.at[i].size) return;
        move(i, -place[i]), place[i] = 0;
      }
    }
  };
};

// A tile's columns lie along the target's memory. If it transposes, its rows lie along the source's.
struct Tiling {
  JoinedAxes columns, rows, others;
  bool transposes = false;

  Tiling(const cp_copy_job& job, int64_t side) {
    CopiedAxis axes[kMostAxes];
    int count = 0;
    for (int i = 0; i < job.rank; ++i) {
      if (job.shape[i] > 1) axes[count++] = {job.shape[i], job.source_strides[i], job.target_strides[i]};
    }
    const auto join = [](CopiedAxis& inner, CopiedAxis outer) {
      const bool nests = outer.from_step == inner.size * inner.from_step && outer.to_step == inner.size * inner.to_step;
      if (nests) inner.size *= outer.size;
      return nests;
    };
    count = sort_and_join(axes, count, [](const CopiedAxis& axis) { return distance(axis.to_step); }, join);
    for (int i = 0; i < greater(count, 2); ++i) others.add(i < count ? axes[i] : CopiedAxis{});
    columns.add(others.take(0));
    int nearest = 0;
    for (int i = 1; i < others.count; ++i)
      nearest = distance(others.at[i].from_step) < distance(others.at[nearest].from_step) ? i : nearest;
    transposes = distance(others.at[nearest].from_step) < distance(columns.at[0].from_step);
    rows.add(others.take(transposes ? nearest : 0));
    // Short axes would use a little of each cache line. The shorter side goes first, as both may want the same axis.
    const auto extend_rows = [&] { return rows.size < side && rows.extend(others, &CopiedAxis::from_step); };
    const auto extend_columns = [&] { return columns.size < side && columns.extend(others, &CopiedAxis::to_step); };
    while (transposes && ((rows.size < columns.size && extend_rows()) || extend_columns() || extend_rows())) continue;
  }

  // If a side has several axes, or lines so far apart that they would evict one another.
  bool needs_buffers(int64_t value_bytes) const {
    const auto crowds = [=](int64_t step) { return step * value_bytes % kCrowdingBytes == 0; };
    const bool is_square =
        transposes && lesser(rows.size, columns.size) >= kTransposedSide && value_bytes < kLineBytes / 2;
    return rows.count + columns.count > 2 ||
           (is_square && (crowds(columns.at[0].from_step) || crowds(rows.at[0].to_step)));
  }

  template <class T>
  void copy_directly(T* from, T* to, Range own_rows, Range own_columns) const {
    const auto tile_of = [&](T* data, int64_t CopiedAxis::* step) {
      const Matrix all{data, rows.size, columns.size, rows.at[0].*step, columns.at[0].*step};
      return all.take_rows(own_rows.first, own_rows.count).take_columns(own_columns.first, own_columns.count);
    };
    copy_matrix(tile_of(from, &CopiedAxis::from_step), tile_of(to, &CopiedAxis::to_step));
  }

  template <class T>
  void copy_by_buffers(T* from, T* to, Range own_rows, Range own_columns) const {
    constexpr int64_t kHeight = kTileHeight<T>, kWidth = kTileWidth<T>;
    constexpr int64_t kBand = sizeof(T) <= 4 ? 2 * kTransposedSide : kTransposedSide;
    alignas(kLineBytes) Unset<T, kWidth * kHeight> by_column;
    alignas(kLineBytes) Unset<T, kBand * kWidth> band;
    JoinedAxes::Cursor row(rows, own_rows.first), column(columns, own_columns.first);
    from += row.from, to += column.to;
    // The runs are too short for the processor to learn to follow them, so those of the next tile are fetched.
    const bool is_last = own_columns.end() == columns.size;
    JoinedAxes::Cursor next(columns, is_last ? 0 : own_columns.end());
    for (int64_t i = 0; i < own_columns.count; ++i, column.advance(), next.advance()) {
      fetch<kHeight>(from + next.from + is_last * kHeight);
      copy_run(from + column.from, rows.at[0].from_step, by_column.at + i * kHeight, 1, own_rows.count);
    }
    for_each_block({0, own_rows.count}, kBand, [&](Range own) {
      copy_matrix(Matrix{by_column.at + own.first, own.count, own_columns.count, 1, kHeight},
                  Matrix{band.at, own.count, own_columns.count, kWidth, 1});
      for (int64_t i = 0; i < own.count; ++i, row.advance()) {
        copy_run(band.at + i * kWidth, 1, to + row.to, columns.at[0].to_step, own_columns.count);
        fetch<kWidth>(to + row.to + kWidth);
      }
    });
  }
};

template <class T>
void copy_as(const cp_copy_job& job, int threads) {
  constexpr int64_t kValues = kTileBytes / sizeof(T);
  const Tiling tiling(job, kTileHeight<T>);
  const Range rows{0, tiling.rows.size}, columns{0, tiling.columns.size};
  const bool needs_buffers = tiling.needs_buffers(sizeof(T));
  const int64_t least_rows = tiling.transposes ? lesser(rows.count, kTileHeight<T>) : 1;
  const int64_t width = lesser(columns.count, needs_buffers ? kTileWidth<T> : kValues / least_rows);
  const int64_t height = lesser(rows.count, needs_buffers ? kTileHeight<T> : kValues / width);
  const int64_t across = columns.blocks(width), in_plane = across * rows.blocks(height);
  const Range tiles{0, in_plane * tiling.others.size};
  const int64_t each = kTaskBytes / (width * height * sizeof(T));
  parallel_for(threads, tiles.blocks(each), [&](int64_t task, int) {
    const Range own = tiles.block(task, each);
    for (int64_t tile = own.first; tile < own.end(); ++tile) {
      const JoinedAxes::Cursor plane(tiling.others, tile / in_plane);
      (tiling.*(needs_buffers ? &Tiling::copy_by_buffers<T> : &Tiling::copy_directly<T>))(
          reinterpret_cast<T*>(job.source) + plane.from, reinterpret_cast<T*>(job.target) + plane.to,
          rows.block(tile % in_plane / across, height), columns.block(tile % across, width));
    }
  });
}

// A short run of both views becomes one value, as a block of channels does.
void widen_values(cp_copy_job& job) {
  for (int run = 0; run < job.rank; ++run) {
    const int64_t count = job.shape[run], bytes = count * job.value_bytes;
    if (job.source_strides[run] != 1 || job.target_strides[run] != 1 || kLineBytes % bytes) continue;
    bool fits = (uintptr_t(job.source) | uintptr_t(job.target)) % lesser<int64_t>(bytes, sizeof(double)) == 0;
    for (int i = 0; i < job.rank; ++i)
      fits &= i == run || job.shape[i] == 1 || (job.source_strides[i] | job.target_strides[i]) % count == 0;
    if (!fits) continue;
    for (int i = 0; i < job.rank; ++i) job.source_strides[i] /= count, job.target_strides[i] /= count;
    job.shape[run] = 1, job.value_bytes = bytes;
  }
}

template <int kBytes>
struct Value {
  char bytes[kBytes];
};

}  // namespace

// Values move as the type of their size that transposes quickest, which changes no bit.
void copy_view(cp_copy_job job, int threads) {
  for (int i = 0; i < job.rank; ++i) {
    if (!job.shape[i]) return;
  }
  widen_values(job);
  // clang-format off
  switch (job.value_bytes) {
    case 1:  return copy_as<uint8_t>(job, threads);
    case 2:  return copy_as<uint16_t>(job, threads);
    case 4:  return copy_as<float>(job, threads);
    case 8:  return copy_as<double>(job, threads);
    case 16: return copy_as<Value<16>>(job, threads);
    case 32: return copy_as<Value<32>>(job, threads);
    default: return copy_as<Value<64>>(job, threads);
  }
  // clang-format on
}

extern "C" CP_EXPORT void CP_KERNEL_SYMBOL(copy, view, CP_ISA)(void* job, int threads) {
  copy_view(*static_cast<const cp_copy_job*>(job), threads);
}

}  // namespace convprim::CP_ISA
