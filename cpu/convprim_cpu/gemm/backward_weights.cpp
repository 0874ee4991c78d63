// weights = transposed(y) * im2col(x), by blocks of columns. Each cell of the balance's grid sums its share of the
// pixels into an accumulator of its own; then all threads add the accumulators up, always in the same order. Threads
// that outnumber the cells make several grids, each with its own block.
#include "convprim_cpu/gemm/gemm.h"
#include "convprim_cpu/tasks/long_sums.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
class BackwardWeights : public GemmPass {
 public:
  using GemmPass::GemmPass;

  void run() const {
    const Range all{0, volume(geometry_.taps) * geometry_.x_channels};
    for_each_block(all, conf_.threads / grid_cells_ * conf_.blocks.columns, [&](Range columns) {
      const int64_t cells = columns.blocks(conf_.blocks.columns) * grid_cells_;
      const auto own = [&](int64_t cell) { return columns.block(cell / grid_cells_, conf_.blocks.columns); };
      parallel_for(conf_.threads, cells, [&](int64_t cell, int worker) { accumulate(cell, own(cell), worker); });
      parallel_for(conf_.threads, cells, [&](int64_t cell, int) { reduce(cell, own(cell)); });
    });
  }

 private:
  T* buffer(cp_region region, int64_t index) const { return call_.region<T>(region, index); }
  Range groups_of(int64_t cell) const {
    return Range{0, geometry_.groups}.part(cell % grid_cells_ / reducers_, conf_.balance.group_threads);
  }

  // Calls body(pixels) for the blocks of the cell's share.
  template <class Body>
  void for_each_pixel_block(int64_t cell, const Body& body) const {
    const int64_t reducer = cell % reducers_, sample = volume(geometry_.y_size);
    const Range samples =
        Range{0, geometry_.batch}.part(reducer / conf_.balance.space_threads, conf_.balance.batch_threads);
    const Range space = Range{0, sample}.part(reducer % conf_.balance.space_threads, conf_.balance.space_threads);
    if (conf_.blocks_span_samples && space.count == sample) {
      return for_each_block({samples.first * sample, samples.count * sample}, conf_.blocks.pixels, body);
    }
    for (int64_t n = samples.first; n < samples.end(); ++n) {
      for_each_block({n * sample + space.first, space.count}, conf_.blocks.pixels, body);
    }
  }

  void accumulate(int64_t cell, Range columns, int worker) const {
    const Range groups = groups_of(cell);
    const int64_t filters = geometry_.y_channels;
    const auto sums = Matrix<T>::dense(buffer(conf_.accumulator, cell), groups.count * filters, columns.count, true);
    const Window x_window = Window{geometry_}, y_window = pixel_window(filters, geometry_.y_size);
    double* totals = call_.region<double>(conf_.totals, worker);
    LongSums<T> long_sums(sums.data, sums.rows * sums.columns, totals);
    int64_t summed = 0;
    for_each_pixel_block(cell, [&](Range pixels) {
      if (totals && summed + pixels.count > kCarriedPixels) long_sums.carry(), summed = 0;
      const bool started = summed > 0;
      for (int64_t group = groups.first; group < groups.end(); ++group) {
        const Tensor x = from_index(call_.x(), kChannel, group * geometry_.x_channels);
        const Tensor y = from_index(call_.y(), kChannel, group * filters);
        const Matrix<T> cells = gather(x, x_window, pixels, columns, buffer(conf_.columns, worker));
        for_each_block({0, filters}, conf_.blocks.y_channels, [&](Range channels) {
          multiply(worker, gather(y, y_window, pixels, channels, buffer(conf_.y_block, worker)).transposed(), cells,
                   sums.take_rows((group - groups.first) * filters + channels.first, channels.count), started);
        });
      }
      summed += pixels.count;
    });
    if (!summed) __builtin_memset(static_cast<void*>(sums.data), 0, sums.rows * sums.columns * sizeof(T));
    long_sums.finish();
  }

  // The cells that summed into the same groups each take a part of those groups' rows.
  void reduce(int64_t cell, Range columns) const {
    const Range groups = groups_of(cell);
    const int64_t first_cell = cell - cell % reducers_;
    const Range rows = Range{0, groups.count * geometry_.y_channels}.part(cell % reducers_, reducers_);
    const Tensor weights = call_.tensor(CP_WEIGHTS);
    with_typed_data<T>(weights, [&](auto* data) {
      for (int64_t row = rows.first; row < rows.end(); ++row) {
        T* __restrict total = buffer(conf_.accumulator, first_cell) + row * columns.count;
        for (int64_t reducer = 1; reducer < reducers_; ++reducer) {
          const T* __restrict part = buffer(conf_.accumulator, first_cell + reducer) + row * columns.count;
          for (int64_t i = 0; i < columns.count; ++i) total[i] += part[i];
        }
        auto* filter = data + (groups.first * geometry_.y_channels + row) * weights.stride[0];
        for_each_tap(columns, geometry_.x_channels, geometry_.taps, [&](const Site& tap, Range piece) {
          write_run(call_.problem.accumulate, total + (piece.first - columns.first), filter + tap.offset_in(weights),
                    weights.stride[kChannel], piece.count);
        });
      }
    });
  }

  const int64_t reducers_ = conf_.balance.batch_threads * conf_.balance.space_threads;
  const int64_t grid_cells_ = conf_.balance.group_threads * reducers_;
};

}  // namespace

CP_FOR_INEXACT_TYPES(CP_KERNEL, gemm_backward_weights, cp_gemm_conf, run_pass<BackwardWeights<T>>, no_packing)

}  // namespace convprim::CP_ISA
