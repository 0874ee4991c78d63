// Runs the inner problem, on dense images.
#pragma once

#include "convprim_cpu/isa/matrix.h"
#include "convprim_cpu/recast/conf.h"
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

  // Both have one type, of those that are summed in T.
  template <class T>
  void copy(int threads, const Tensor& source, const Tensor& target) const {
    const auto has_plane_in_one_run = [&](const Tensor& image) {
      return image.stride[kHeight] == size[2] * image.stride[kWidth];
    };
    const int64_t as_one_row[] = {size[0], 1, size[1] * size[2]};
    const ImageShape joined{batch, channels,
                            has_plane_in_one_run(source) && has_plane_in_one_run(target) ? as_one_row : size};
    with_typed_data<T>(source, [&](auto* from) {
      joined.for_each_piece(threads, [&](const Site& first, Range pixels) {
        const auto piece_of = [&](const Tensor& image) {
          return Matrix{reinterpret_cast<decltype(from)>(image.data) + first.offset_in(image), pixels.count, channels,
                        image.stride[kWidth], image.stride[kChannel]};
        };
        copy_matrix(piece_of(source), piece_of(target));
      });
    });
  }
};

}  // namespace convprim::CP_ISA
