// Runs the inner problem, on dense images.
#pragma once

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/recast/conf.h"
#include "convprim_cpu/reordering/copy.h"
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/tasks/index.h"

namespace convprim::CP_ISA {

inline const Kernel& inner_kernel(const cp_recast_conf& conf) { return *static_cast<const Kernel*>(conf.plan->kernel); }

inline void pack_for_inner(const cp_recast_conf& conf, const Tensor& weights, void* packed) {
  inner_kernel(conf).pack(conf.plan->kernel_conf, conf.plan->problem, weights, packed);
}

// By default on dense images, and on packed weights unless it writes them.
inline void run_inner(const cp_recast_conf& conf, const Call& call, void* const* data,
                      const cp_access* access = nullptr) {
  const cp_problem& inner = conf.plan->problem;
  const bool is_packed = inner.pass != CP_BACKWARD_WEIGHTS;
  inner_kernel(conf).run(conf.plan->kernel_conf, {inner, data, access, is_packed, call.region<void>(conf.inner)});
}

// The inner problem takes a few samples at a time, so that their copies stay in the cache. The last turn ends with the
// batch. Calls body(its first sample, how many an earlier turn has finished).
template <class Body>
void for_each_turn(const cp_recast_conf& conf, const Call& call, const Body& body) {
  const int64_t batch = call.problem.geometry.batch, each = conf.plan->problem.geometry.batch;
  int64_t next = 0;
  do {
    const int64_t first = lesser(next, batch - each);
    body(first, next - first);
  } while ((next += each) < batch);
}

struct ImageShape {
  int64_t batch, channels;
  const int64_t* size;

  bool has_same_strides(const Tensor& a, const Tensor& b) const {
    return same_strides(a, b, {batch, channels, size[0], size[1], size[2]});
  }

  // Calls body(first site, pixels) on the threads, for pieces of rows.
  template <class Body>
  void for_each_piece(int threads, const Body& body) const {
    const Range all{0, batch * volume(size)};
    const int64_t most = ceil_div(1 << 16, channels);
    parallel_for(threads, all.blocks(most),
                 [&](int64_t task, int) { for_each_row(all.block(task, most), size, body); });
  }

  // Both have one type.
  void copy(int threads, const Tensor& source, const Tensor& target) const {
    cp_copy_job job{source.data, target.data, size_of(source.dtype), 5, {batch, channels, size[0], size[1], size[2]},
                    {},          {}};
    for (int i = 0; i < job.rank; ++i)
      job.source_strides[i] = source.stride[i], job.target_strides[i] = target.stride[i];
    copy_view(job, threads);
  }
};

}  // namespace convprim::CP_ISA
