// out[pixels, channels] = im2col(in)[pixels, columns] * weights[columns, channels], block by block.
#include "convprim_cpu/epilogue/epilogue.h"
#include "convprim_cpu/gemm/gemm.h"
#include "convprim_cpu/runtime/thread_pool.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
class Forward {
 public:
  Forward(const cp_cpu_plan& plan, const Call& call)
      : plan_(plan),
        conf_(plan.gemm),
        geometry_(plan.problem.geometry),
        call_(call),
        reversed_(plan.problem.pass == CP_BACKWARD_DATA),
        in_(reversed_ ? call.y() : call.x()),
        window_(reversed_ ? pixel_window(geometry_.y_channels, geometry_.y_size) : conv_window(geometry_)),
        out_channels_(reversed_ ? geometry_.x_channels : geometry_.y_channels),
        team_(conf_.inner_threading ? plan.threads : 1),
        buffers_(plan.threads / team_),
        weights_(plan, call),
        epilogue_(call, reversed_ ? call.x() : call.y()) {}

  void run() const {
    const int64_t sample = volume(window_.grid);
    const int64_t spans = conf_.blocks_span_samples ? 1 : geometry_.batch;
    const int64_t span_pixels = conf_.blocks_span_samples ? geometry_.batch * sample : sample;
    const int64_t span_blocks = ceil_div(span_pixels, conf_.blocks.pixels);
    const Range channels{0, out_channels_};
    const int64_t channel_blocks = channels.blocks(conf_.blocks.y_channels);
    const int64_t blocks = spans * span_blocks * channel_blocks;
    parallel_for(buffers_, geometry_.groups * blocks, [&](int64_t index, int worker) {
      const GroupTask task(plan_, index, blocks);
      const int64_t pixel_block = task.block / channel_blocks;
      const Range span{pixel_block / span_blocks * span_pixels, span_pixels};
      run_block(task.group, span.block(pixel_block % span_blocks, conf_.blocks.pixels),
                channels.block(task.block % channel_blocks, conf_.blocks.y_channels), worker);
    });
  }

 private:
  // With inner threading, the threads share out each step of one block.
  template <class Body>
  void share(int64_t count, const Body& body) const {
    parallel_for(team_, team_, [&](int64_t member, int) {
      if (const Range part = Range{0, count}.part(member, team_); part.count) body(part, int(member));
    });
  }

  void run_block(int64_t group, Range pixels, Range channels, int worker) const {
    const Tensor in = from_index(in_, kChannel, group * window_.channels);
    const Tensor& out = epilogue_.out();
    const Range out_channels{group * out_channels_ + channels.first, channels.count};

    Matrix<T> sums{};
    if (epilogue_.only_stores()) sums = in_place<T>(out, pixel_window(0, window_.grid), pixels, out_channels);
    const bool buffered = !sums.data;
    if (buffered) {
      T* buffer = call_.region<T>(conf_.y_block, worker, buffers_);
      sums = Matrix<T>::dense(buffer, pixels.count, channels.count, runs_along_channels(out, channels.count));
    }

    const Range all_columns{0, volume(window_.taps) * window_.channels};
    for_each_block(all_columns, conf_.blocks.columns, [&](Range columns) {
      Matrix<T> cells = in_place<T>(in, window_, pixels, columns);
      if (!cells.data) {
        T* buffer = call_.region<T>(conf_.columns, worker, buffers_);
        cells = Matrix<T>::dense(buffer, pixels.count, columns.count, runs_along_channels(in, window_.channels));
        share(pixels.count, [&](Range part, int) {
          im2col(in, window_, {pixels.first + part.first, part.count}, columns,
                 cells.take_rows(part.first, part.count));
        });
      }
      share(channels.count, [&](Range part, int member) {
        T* buffer = call_.region<T>(conf_.weights_block, worker, buffers_);
        if (buffer) buffer += part.first * columns.count;
        const Matrix<T> own = sums.take_columns(part.first, part.count);
        multiplier_.multiply(worker + member, cells,
                             filters(group, columns, {channels.first + part.first, part.count}, buffer), own,
                             columns.first > 0);
        if (buffered && columns.end() == all_columns.end()) {
          epilogue_.finish(own, pixels, {out_channels.first + part.first, part.count}, window_.grid);
        }
      });
    });
  }

  Matrix<T> filters(int64_t group, Range columns, Range channels, T* buffer) const {
    const int64_t first_row = group * geometry_.y_channels;
    if (reversed_) return weights_.block({first_row + columns.first, columns.count}, channels, buffer);
    return weights_.block({first_row + channels.first, channels.count}, columns, buffer).transposed();
  }

  const cp_cpu_plan& plan_;
  const cp_gemm_conf& conf_;
  const cp_geometry& geometry_;
  const Call& call_;
  const bool reversed_;
  const Tensor in_;
  const Window window_;
  const int64_t out_channels_;
  const int team_, buffers_;
  const WeightsMatrix<T> weights_;
  const Epilogue epilogue_;
  const Multiplier multiplier_{plan_, call_};
};

}  // namespace

template <class T>
void gemm_forward(const cp_cpu_plan& plan, const Call& call) {
  Forward<T>(plan, call).run();
}

#define INSTANTIATE(T) template void gemm_forward<T>(const cp_cpu_plan&, const Call&);
CP_FOR_WIDE_TYPES(INSTANTIATE)

}  // namespace convprim::CP_ISA
