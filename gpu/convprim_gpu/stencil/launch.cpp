// Launches a filter's passes.
#include <algorithm>
#include <cstdlib>

#include "convprim_conf/runtime/axes.h"
#include "convprim_gpu/runtime/guards.h"
#include "convprim_gpu/runtime/launch.h"
#include "convprim_gpu/stencil/params.h"

using namespace convprim;

namespace {

constexpr int kWarps = kStencilThreads / 32;
constexpr int64_t kLeastAcross = 128;  // shorter rows would leave many of a warp's lanes idle

struct Strided {
  uintptr_t address;
  const int64_t* strides;
};

// The fastest in src comes first, and unfiltered ones that nest on both sides are joined. The counts are not set.
int list_axes(const StencilPass& pass, int rank, const int64_t* shape, const Strided& src, const Strided& dst,
              ThreadAxis* axes) {
  int count = 0;
  for (int i = 0; i < rank; ++i) {
    const int* const end = pass.column_axes + pass.column_count;
    const int* const found = std::find(pass.column_axes, end, i);
    if (shape[i] == 1) continue;
    axes[count] = {{}, src.strides[i], dst.strides[i], found == end ? -1 : int(found - pass.column_axes)};
    axes[count++].count.divisor = shape[i];
  }
  const auto pace = [](const ThreadAxis& axis) {
    return std::abs(axis.src_stride ? axis.src_stride : axis.dst_stride);
  };
  int kept = sort_and_join(axes, count, pace, [](ThreadAxis& inner, const ThreadAxis& outer) {
    i64& size = inner.count.divisor;
    const bool nests = inner.column < 0 && outer.column < 0 && outer.src_stride == inner.src_stride * size &&
                       outer.dst_stride == inner.dst_stride * size;
    if (nests) size *= outer.count.divisor;
    return nests;
  });
  while (kept < 2) axes[kept++] = {{0, 1, 0}, 0, 0, -1};
  return kept;
}

// Longer runs get larger teams, and so do few.
int running_block_runs(const StencilParams& p) {
  constexpr int kLeast = 8, kEnoughBlocks = 512;
  int runs = kLeast;
  while (!p.runs_are_adjacent && runs < 32 && p.runs >= 2 * runs * kEnoughBlocks) runs *= 2;
  while (runs < kStencilThreads && kStencilThreads / (2 * runs) * kMemberSteps >= p.taps + p.run) runs *= 2;
  return runs;
}

StencilParams params_for(const StencilPass& pass, int rank, const int64_t* shape, const uintptr_t* arrays,
                         const int64_t* strides, const void* table) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(table);
  const Strided src{arrays[pass.from], strides + pass.from * rank}, dst{arrays[pass.to], strides + pass.to * rank};
  StencilParams p = pass.params;
  p.segments = reinterpret_cast<const int*>(start + pass.segments_offset);
  p.weights =
      reinterpret_cast<const void*>(pass.given_weights ? arrays[pass.given_weights] : start + pass.weights_offset);
  p.has_rounded = reinterpret_cast<bool*>(start + pass.rounded_offset);
  p.src = reinterpret_cast<const char*>(src.address), p.dst = reinterpret_cast<char*>(dst.address);
  p.columns[0] = {1, 0};  // for a stencil that reaches nowhere
  for (int column = 0; column < pass.column_count; ++column) {
    const int axis = pass.column_axes[column];
    p.columns[column] = {shape[axis], shape[axis] > 1 ? src.strides[axis] : 0}, p.run_stride = dst.strides[axis];
  }
  p.rank = list_axes(pass, rank, shape, src, dst, p.axes), p.runs = 1;
  for (ThreadAxis* axis = p.axes; axis < p.axes + p.rank; ++axis) {
    if (axis->column >= 0) {
      axis->src_stride = 0;  // the kernel adds a column's share for each term
      if (!p.across && p.runs >= kLeastAcross) p.across = p.runs;
    }
    const bool has_runs = axis->column >= 0 && axis->column == pass.column_count - 1;
    axis->count = divisor(ceil_div(axis->count.divisor, has_runs ? pass.run : 1));
    p.runs *= axis->count.divisor;
  }
  p.runs_are_adjacent = p.axes[0].column >= 0 && p.axes[0].column == pass.column_count - 1;
  return p;
}

void launch_sums(const StencilPass& pass, StencilParams p, cp_stream stream) {
  if (pass.is_running) {
    p.run = lesser(pass.run, p.columns[0].size), p.block_runs = running_block_runs(p);
    return launch(pass.kernel, {ceil_div(p.runs, p.block_runs), kStencilThreads}, stream, p);
  }
  if (p.runs < p.across * kWarps / 2) p.across = 0;
  p.strips = divisor(ceil_div(p.across, 32));
  const int64_t blocks =
      p.across ? p.strips.divisor * ceil_div(p.runs / p.across, kWarps) : ceil_div(p.runs, kStencilThreads);
  launch(pass.kernel, {blocks, kStencilThreads}, stream, p, *const_cast<char*>(pass.listed_weights));
}

}  // namespace

cp_status cp_cuda_stencils(void* context, const void* passes, int count, int rank, const int64_t* shape,
                           const int64_t* strides, const uintptr_t* arrays, const void* table, cp_stream stream) {
  return guarded(context, [&] {
    for (int i = 0; i < count; ++i) {
      const StencilPass& pass = static_cast<const StencilPass*>(passes)[i];
      launch_sums(pass, params_for(pass, rank, shape, arrays, strides, table), stream);
    }
  });
}
