// Strided copies on the device.
#include "convprim_gpu/runtime/reorder.h"

#include <algorithm>
#include <cstdlib>

#include "convprim_conf/runtime/axes.h"
#include "convprim_gpu/runtime/launch.h"

namespace convprim {
namespace {

constexpr int64_t kMaxBlocks = 1 << 20;

struct CopyAxis {
  int64_t size, from, to, source_size;
};

// Puts the target's fastest axis first and joins those that nest on both sides. Returns how many are left.
int simplify(CopyAxis* axes, int count) {
  count = std::remove_if(axes, axes + count, [](const CopyAxis& axis) { return axis.size == 1; }) - axes;
  const auto join = [](CopyAxis& inner, const CopyAxis& outer) {
    const bool is_whole = inner.source_size == inner.size;
    const bool nests = is_whole && outer.from == inner.from * inner.size && outer.to == inner.to * inner.size;
    if (nests) inner.source_size *= outer.source_size, inner.size *= outer.size;
    return nests;
  };
  return sort_and_join(axes, count, [](const CopyAxis& axis) { return std::abs(axis.to); }, join);
}

}  // namespace

void copy_strided(const cp_reorder_kernels& kernels, int rank, const int64_t* shape, int64_t element_bytes,
                  const void* source, const int64_t* source_strides, void* target, const int64_t* target_strides,
                  cp_stream stream, const int64_t* padded_shape) {
  if (std::count(shape, shape + rank, 0)) return;
  CopyAxis axes[kReorderAxes] = {{element_bytes, 1, 1, element_bytes}};
  for (int i = 0; i < rank; ++i) {
    axes[i + 1] = {(padded_shape ? padded_shape : shape)[i], source_strides[i], target_strides[i], shape[i]};
  }
  rank = simplify(axes, rank + 1);
  // Bytes that are adjacent on both sides move in the largest unit that is aligned everywhere.
  const bool has_runs = rank && axes[0].from == 1 && axes[0].to == 1;
  uintptr_t misalignment = 8 | (has_runs ? axes[0].size | axes[0].source_size : 1);
  misalignment |= reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target);
  for (int i = 1; i < rank; ++i) misalignment |= axes[i].from | axes[i].to;
  const int unit_log2 = __builtin_ctzll(misalignment);
  axes[0].size >>= unit_log2, axes[0].source_size >>= unit_log2;
  for (int i = 1; i < rank; ++i) axes[i].from >>= unit_log2, axes[i].to >>= unit_log2;
  ReorderParams params{};
  params.source = source;
  params.target = target;
  params.rank = simplify(axes, rank);

  const auto read_faster = [](const CopyAxis& a, const CopyAxis& b) { return std::abs(a.from) < std::abs(b.from); };
  CopyAxis* source_fastest = std::min_element(axes, axes + params.rank, read_faster);
  // A short axis would leave most of a tile empty, and L1 absorbs its strided reads.
  const auto is_short = [](const CopyAxis& axis) { return axis.size <= kReorderTile / 4; };
  params.transposing = source_fastest > axes + is_short(axes[0]) && !is_short(*source_fastest);
  if (params.transposing) std::swap(axes[1], *source_fastest);

  params.total = 1;
  for (int i = 0; i < params.rank; ++i) {
    params.size[i] = axes[i].size;
    params.source_size[i] = axes[i].source_size;
    params.source_stride[i] = axes[i].from;
    params.target_stride[i] = axes[i].to;
    params.count[i] = divisor(params.transposing && i < 2 ? ceil_div(axes[i].size, kReorderTile) : axes[i].size);
    params.total *= params.count[i].divisor;
  }
  const int64_t blocks = params.transposing ? params.total : ceil_div(params.total, kReorderThreads * kUnitsInFlight);
  launch(kernels.by_unit[unit_log2], {lesser(blocks, kMaxBlocks), kReorderThreads}, stream, params);
}

}  // namespace convprim
