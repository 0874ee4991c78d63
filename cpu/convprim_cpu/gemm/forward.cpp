// out[pixels, channels] = im2col(in)[pixels, columns] * weights[columns, channels], block by block. It is also the
// backward-data of a plain 1x1, which is the same product with the weights transposed.
#include "convprim_cpu/gemm/weights.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
class Forward : public GemmPass {
 public:
  using GemmPass::GemmPass;

  void run() const {
    const int64_t sample = volume(window_.y_size);
    const int64_t segments = conf_.blocks_span_samples ? 1 : geometry_.batch;
    const int64_t segment_pixels = conf_.blocks_span_samples ? geometry_.batch * sample : sample;
    const int64_t segment_blocks = ceil_div(segment_pixels, conf_.blocks.pixels);
    const Range channels{0, out_channels_};
    const int64_t channel_blocks = channels.blocks(conf_.blocks.y_channels);
    for_each_task(buffers_, segments * segment_blocks * channel_blocks, [&](int64_t group, int64_t block, int worker) {
      const int64_t pixel_block = block / channel_blocks;
      const Range segment{pixel_block / segment_blocks * segment_pixels, segment_pixels};
      run_block(group, segment.block(pixel_block % segment_blocks, conf_.blocks.pixels),
                channels.block(block % channel_blocks, conf_.blocks.y_channels), worker);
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
    const Tensor in = from_index(in_, kChannel, group * window_.x_channels);
    const Tensor& out = epilogue_.out();
    const Range out_channels{group * out_channels_ + channels.first, channels.count};

    Matrix<T> sums{};
    const bool fuses = chain_.steps() > 0;
    if (epilogue_.only_stores() || fuses)
      sums = in_place<T>(out, pixel_window(0, window_.y_size), pixels, out_channels);
    if (fuses && sums.row_stride != 1) sums = {};
    const bool buffered = !sums.data;
    if (buffered) {
      T* buffer = call_.region<T>(conf_.y_block, worker);
      sums = Matrix<T>::dense(buffer, pixels.count, channels.count, runs_along_channels(out, channels.count));
    }

    const Range all_columns{0, volume(window_.taps) * window_.x_channels};
    for_each_block(all_columns, conf_.blocks.columns, [&](Range columns) {
      Matrix<T> cells = in_place<T>(in, window_, pixels, columns);
      if (!cells.data) {
        T* buffer = call_.region<T>(conf_.columns, worker);
        cells = Matrix<T>::dense(buffer, pixels.count, columns.count, runs_along_channels(in, window_.x_channels));
        share(pixels.count, [&](Range part, int) {
          im2col(in, window_, {pixels.first + part.first, part.count}, columns,
                 cells.take_rows(part.first, part.count));
        });
      }
      share(channels.count, [&](Range part, int member) {
        T* buffer = call_.region<T>(conf_.weights_block, worker);
        if (buffer) buffer += part.first * columns.count;
        const Matrix<T> own = sums.take_columns(part.first, part.count);
        const Matrix<T> weights = filters(group, columns, {channels.first + part.first, part.count}, buffer);
        if (fuses && !buffered) {
          const auto chain = chain_.from(out_channels.first + part.first, own.data - reinterpret_cast<T*>(out.data));
          return multiply(worker + member, weights.transposed(), cells.transposed(), own.transposed(),
                          chain.for_terms(own, columns, all_columns.count));
        }
        multiply(worker + member, cells, weights, own, columns.first > 0);
        if (buffered && columns.end() == all_columns.end()) {
          epilogue_.finish(own, pixels, {out_channels.first + part.first, part.count}, window_.y_size);
        }
      });
    });
  }

  // Empty unless the microkernel can apply the whole epilogue to planes of the output.
  RowChain<T> fused_chain() const {
    if constexpr (!kIsInteger<T> && !kIsComplex<T>) {
      const auto chain = UsualChain<T>::of(call_, nullptr, epilogue_, Sweep(call_.problem), true);
      if (!conf_.uses_blas && chain.steps() == call_.problem.step_count) return {chain};
    }
    return {};
  }

  Matrix<T> filters(int64_t group, Range columns, Range channels, T* buffer) const {
    const int64_t first_row = group * geometry_.y_channels;
    if (reversed_) return weights_.block({first_row + columns.first, columns.count}, channels, buffer);
    return weights_.block({first_row + channels.first, channels.count}, columns, buffer).transposed();
  }

  const bool reversed_ = call_.problem.pass == CP_BACKWARD_DATA;
  const Tensor in_ = reversed_ ? call_.y() : call_.x();
  const Window window_ = reversed_ ? pixel_window(geometry_.y_channels, geometry_.y_size) : Window{geometry_};
  const int64_t out_channels_ = reversed_ ? geometry_.x_channels : geometry_.y_channels;
  const int team_ = conf_.inner_threading ? conf_.threads : 1, buffers_ = conf_.threads / team_;
  const WeightsMatrix<T> weights_{conf_, call_};
  const Epilogue epilogue_{call_, reversed_ ? call_.x() : call_.y()};
  const RowChain<T> chain_ = fused_chain();
};

}  // namespace

CP_FOR_WIDE_TYPES(CP_KERNEL, gemm_forward, cp_gemm_conf, run_pass<Forward<T>>, pack_matrix<T>)

}  // namespace convprim::CP_ISA
