// Copies between any two views. NumPy's copy goes value by value, and between orders takes many times as long as a
// filter.
#include "convprim_conf/runtime/axes.h"
#include "convprim_cpu/runtime/library.h"
#include "convprim_cpu/runtime/thread_pool.h"

namespace convprim {
namespace {

constexpr int kMostAxes = sizeof cp_copy_job::shape / sizeof(int64_t), kMostValueBytes = 64, kLeastSide = 8;
constexpr int64_t kRunBytes = 256, kTileBytes = 16 << 10, kTaskBytes = 256 << 10;

struct CopiedAxis {
  int64_t size = 1, from_step = 0, to_step = 0;
  int64_t side = 1;  // of a tile
};

int64_t distance(int64_t step) { return step < 0 ? -step : step; }

template <int kBytes>
CP_INLINE void copy_rows(const char* from, char* to, CopiedAxis rows, CopiedAxis columns) {
  for (int64_t row = 0; row < rows.size; ++row, from += rows.from_step, to += rows.to_step) {
    if (columns.from_step == kBytes && columns.to_step == kBytes) {
      __builtin_memcpy(to, from, columns.size * kBytes);
      continue;
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < columns.size; ++i)
      __builtin_memcpy(to + i * columns.to_step, from + i * columns.from_step, kBytes);
  }
}

// A transposition goes through a buffer, since lines that are a power of two apart would evict one another.
template <int kBytes = kMostValueBytes>
void copy_tile(int64_t bytes, bool transposes, const char* from, char* to, CopiedAxis rows, CopiedAxis columns) {
  if constexpr (kBytes > 1) {
    if (bytes < kBytes) return copy_tile<kBytes / 2>(bytes, transposes, from, to, rows, columns);
  }
  if (!transposes) return copy_rows<kBytes>(from, to, rows, columns);
  alignas(64) char buffer[kTileBytes];
  const int64_t pitch = rows.size * kBytes;
  copy_rows<kBytes>(from, buffer, {columns.size, columns.from_step, pitch}, {rows.size, rows.from_step, kBytes});
  copy_rows<kBytes>(buffer, to, {rows.size, kBytes, rows.to_step}, {columns.size, pitch, columns.to_step});
}

// From the outermost of the target's memory inwards, and two at least. A short run of both becomes one value, and
// another short axis gives way to the next.
int list_axes(const cp_copy_job& job, CopiedAxis* axes, int64_t& bytes) {
  int count = 0;
  for (int i = 0; i < job.rank; ++i) {
    if (job.shape[i] > 1) axes[count++] = {job.shape[i], job.source_strides[i], job.target_strides[i]};
  }
  const auto join = [](CopiedAxis& outer, CopiedAxis inner) {
    const bool nests = outer.from_step == inner.size * inner.from_step && outer.to_step == inner.size * inner.to_step;
    if (nests) inner.size *= outer.size, outer = inner;
    return nests;
  };
  count = sort_and_join(axes, count, [](const CopiedAxis& axis) { return -distance(axis.to_step); }, join);
  if (const CopiedAxis last = axes[greater(count - 1, 0)]; last.from_step == bytes && last.to_step == bytes) {
    if (last.size * bytes <= kMostValueBytes && kMostValueBytes % last.size == 0) bytes *= last.size, --count;
  }
  for (; count < 2; ++count) axes[1] = count ? axes[0] : CopiedAxis{}, axes[0] = {};
  if (const CopiedAxis last = axes[count - 1]; last.size < lesser<int64_t>(axes[count - 2].size, kLeastSide))
    axes[count - 1] = axes[count - 2], axes[count - 2] = last;
  return count;
}

}  // namespace
}  // namespace convprim

void cp_cpu_copy(void* untyped_job, int threads) {
  using namespace convprim;
  const auto& job = *static_cast<const cp_copy_job*>(untyped_job);
  for (int i = 0; i < job.rank; ++i) {
    if (!job.shape[i]) return;
  }
  CopiedAxis axes[kMostAxes];
  int64_t bytes = job.value_bytes;
  const int count = list_axes(job, axes, bytes), along = count - 1;
  // A tile's columns are the target's nearest axis, and its rows the source's.
  int across = along - 1;
  bool transposes = false;
  for (int i = 0; i < along; ++i) {
    const bool is_nearer = distance(axes[i].from_step) < distance(axes[transposes ? across : along].from_step);
    if (is_nearer && axes[i].from_step && axes[i].size >= kLeastSide) across = i, transposes = true;
  }
  const int64_t values = kTileBytes / bytes, rows = axes[across].size;
  const int64_t most_rows = transposes || rows < kLeastSide ? lesser(rows, kRunBytes / bytes) : 1;
  axes[along].side = lesser(axes[along].size, values / most_rows);
  axes[across].side = lesser(rows, values / axes[along].side);

  int64_t tiles = 1;
  for (int i = 0; i < count; ++i) tiles *= ceil_div(axes[i].size, axes[i].side);
  const int64_t each = kTaskBytes / (axes[along].side * axes[across].side * bytes);
  parallel_for(threads, ceil_div(tiles, each), [&](int64_t task, int) {
    for (int64_t tile = task * each; tile < lesser(tiles, (task + 1) * each); ++tile) {
      const char* from = job.source;
      char* to = job.target;
      CopiedAxis own[kMostAxes];
      for (int64_t i = along, index = tile; i >= 0; --i) {
        const int64_t blocks = ceil_div(axes[i].size, axes[i].side), first = index % blocks * axes[i].side;
        from += first * axes[i].from_step, to += first * axes[i].to_step, index /= blocks;
        own[i] = axes[i], own[i].size = lesser(axes[i].side, axes[i].size - first);
      }
      copy_tile(bytes, transposes, from, to, own[across], own[along]);
    }
  });
}
