// x = col2im(y * weights). A task owns a box of x and sums into a wide copy of it, so threads never meet, and each
// value is rounded and passes the epilogue once.
#include "convprim_cpu/epilogue/epilogue.h"
#include "convprim_cpu/gemm/weights.h"
#include "convprim_cpu/tasks/box.h"
#include "convprim_cpu/tasks/padding.h"

namespace convprim::CP_ISA {
namespace {

// The planner cuts only one axis, and keeps those inside it whole. So a box's pixels are consecutive in x.
struct ChannelBox : Box {
  Range channels;
};

template <class T>
class BackwardData : public GemmPass {
 public:
  using GemmPass::GemmPass;

  void run() const {
    const BoxGrid boxes{geometry_.batch, geometry_.x_size, conf_.blocks.x_box};
    const Range channels{0, geometry_.x_channels};
    const int64_t channel_block = conf_.blocks.x_channels, blocks = channels.blocks(channel_block);
    for_each_task(conf_.threads, boxes.count() * blocks, [&](int64_t group, int64_t task, int worker) {
      run_box(group, {boxes[task / blocks], channels.block(task % blocks, channel_block)}, worker);
    });
  }

 private:
  T* buffer(cp_region region, int worker) const { return call_.region<T>(region, worker); }

  void run_box(int64_t group, const ChannelBox& box, int worker) const {
    const int64_t size[] = {box.at[0].count, box.at[1].count, box.at[2].count};
    const int64_t pixels = box.pixels();
    const Matrix<T> sums = Matrix<T>::dense(buffer(conf_.accumulator, worker), pixels, box.channels.count,
                                            runs_along_channels(epilogue_.out(), box.channels.count));
    __builtin_memset(static_cast<void*>(sums.data), 0, pixels * box.channels.count * sizeof(T));
    Tensor image = channels_last(sums.data, kDtype<T>, sums.row_stride, size);
    image.stride[kChannel] = sums.column_stride;

    add_repeats(group, box, image, 0, worker);

    const Range channels{group * geometry_.x_channels + box.channels.first, box.channels.count};
    epilogue_.finish(sums, {box.corner(0).pixel(geometry_.x_size), pixels}, channels, geometry_.x_size);
  }

  // Sums into `image` from each box of the padded x that stands for its pixels: the box itself, and with a padding mode
  // the copies of it in the padding. The axes before `axis` are settled.
  void add_repeats(int64_t group, const ChannelBox& box, const Tensor& image, int axis, int worker) const {
    const cp_geometry& g = geometry_;
    if (axis == 3 || g.padding_mode == CP_ZEROS) {
      return for_each_block({0, volume(g.taps)}, conf_.blocks.columns / conf_.blocks.x_channels,
                            [&](Range taps) { add_taps(group, box, taps, image, worker); });
    }
    const Range own = box.at[axis];
    const int64_t end = (g.y_size[axis] - 1) * g.stride[axis] + (g.taps[axis] - 1) * g.dilation[axis] + 1 - g.pad[axis];
    for (int64_t place = -g.pad[axis]; place < end;) {
      const Stretch stretch = stretch_from(place, g.padding_mode, {g.kept_first[axis], g.kept_size[axis]});
      const Range all{0, lesser(stretch.length, end - place)};
      const int64_t first = stretch.index - own.first;  // in the box
      Range steps = first >= 0 && first < own.count ? all : Range{0, 0};
      if (stretch.slope) steps = reaching(all, 1, stretch.slope > 0 ? first : own.count - 1 - first, own.count);
      if (steps.count) {
        ChannelBox repeat = box;
        repeat.at[axis] = {place + steps.first, steps.count};
        Tensor target = from_index(image, Axis(kDepth + axis), first + steps.first * stretch.slope);
        target.stride[kDepth + axis] *= stretch.slope;
        add_repeats(group, repeat, target, axis + 1, worker);
      }
      place += all.count;
    }
  }

  void add_taps(int64_t group, const ChannelBox& box, Range taps, const Tensor& image, int worker) const {
    // Narrow y to the pixels from which these taps reach the box.
    Tensor y = from_index(from_index(call_.y(), kSample, box.samples.first), kChannel, group * geometry_.y_channels);
    Window window{geometry_};
    window.x_channels = box.channels.count;
    window.padding_mode = CP_ZEROS;
    const Site first = Site::of_pixel(taps.first, window.taps), last = Site::of_pixel(taps.end() - 1, window.taps);
    bool wraps = false;
    for (int i = 0; i < 3; ++i) {
      const int64_t low = wraps ? 0 : first.at[kDepth + i], high = wraps ? window.taps[i] - 1 : last.at[kDepth + i];
      wraps = wraps || low != high;
      const int64_t shift = high * window.dilation[i] - window.pad[i] - box.at[i].first;
      const int64_t halo = (high - low) * window.dilation[i];
      const Range reach = reaching({0, window.y_size[i]}, window.stride[i], shift, box.at[i].count + halo);
      if (reach.count == 0) return;
      y = from_index(y, Axis(kDepth + i), reach.first);
      window.y_size[i] = reach.count;
      window.kept_first[i] = 0, window.kept_size[i] = box.at[i].count;
      window.pad[i] += box.at[i].first - reach.first * window.stride[i];
    }

    // Several taps come together only when the box has all the channels, so these are adjacent in the weights.
    const Range columns{taps.first * window.x_channels, taps.count * window.x_channels};
    const Range weight_columns{taps.first * geometry_.x_channels + box.channels.first, columns.count};
    const Window y_window = pixel_window(geometry_.y_channels, window.y_size);
    for_each_block({0, box.samples.count * volume(window.y_size)}, conf_.blocks.pixels, [&](Range pixels) {
      const Matrix<T> cells = Matrix<T>::dense(buffer(conf_.columns, worker), pixels.count, columns.count,
                                               runs_along_channels(epilogue_.out(), window.x_channels));
      for_each_block({0, geometry_.y_channels}, conf_.blocks.y_channels, [&](Range channels) {
        const Range rows{group * geometry_.y_channels + channels.first, channels.count};
        multiply(worker, gather(y, y_window, pixels, channels, buffer(conf_.y_block, worker)),
                 weights_.block(rows, weight_columns, buffer(conf_.weights_block, worker)), cells, channels.first > 0);
      });
      col2im(cells, window, pixels, columns, image);
    });
  }

  const WeightsMatrix<T> weights_{conf_, call_};
  const Epilogue epilogue_{call_, call_.x()};
};

}  // namespace

CP_FOR_WIDE_TYPES(CP_KERNEL, gemm_backward_data, cp_gemm_conf, run_pass<BackwardData<T>>, pack_matrix<T>)

}  // namespace convprim::CP_ISA
