// Backward-data with a padding mode: the gradient of the padded image, whose padding is then folded back.
#include "convprim_cpu/epilogue/epilogue.h"
#include "convprim_cpu/recast/inner.h"
#include "convprim_cpu/tasks/padding.h"

namespace convprim::CP_ISA {
namespace {

constexpr int64_t kMostFoldedBytes = 16384;  // of the small planes of a task

// One axis after the other, so that the corners arrive too. `image` starts at x's first pixel.
template <class T>
void fold(const cp_geometry& g, const int64_t* padded_size, Tensor image, int64_t channels) {
  int64_t size[3];
  for (int i = 0; i < 3; ++i)
    size[i] = padded_size[i], image = from_index(image, Axis(kDepth + i), -greater<int64_t>(g.pad[i], 0));
  for (int i = 0; i < 3; ++i) {
    const int64_t before = greater<int64_t>(g.pad[i], 0), step = image.stride[kDepth + i];
    T* const first = reinterpret_cast<T*>(image.data) + before * step;
    // A slice across the axis is lines along the last of the other two.
    const int outer = i == 0 ? 1 : 0, along = i == 2 ? 1 : 2;
    const auto add = [&](int64_t place) {
      const int64_t pixel = pixel_for(place, g.padding_mode, {g.kept_first[i], g.kept_size[i]});
      checkpoint();
      for (int64_t index = 0; index < size[outer]; ++index) {
        const auto line_at = [&](int64_t at) {
          return Matrix{first + at * step + index * image.stride[kDepth + outer], size[along], channels,
                        image.stride[kDepth + along], image.stride[kChannel]};
        };
        add_matrix(line_at(place), line_at(pixel));
      }
    };
    for (int64_t place = -before; place < 0; ++place) add(place);
    for (int64_t place = g.x_size[i]; place < padded_size[i] - before; ++place) add(place);
    size[i] = g.x_size[i], image.data = reinterpret_cast<char*>(first);
  }
}

// `sums` has these samples of x, and their padding.
template <class T>
void fold_and_store(const cp_recast_conf& conf, const Call& call, const Tensor& sums, Range samples) {
  const cp_geometry& g = call.problem.geometry;
  const int64_t* const padded_size = conf.plan->problem.geometry.x_size;
  const Epilogue epilogue(call, call.x());
  const ImageShape x{samples.count, g.groups * g.x_channels, g.x_size};
  const auto store = [&](Site first, int64_t pixels, Axis column_axis, int64_t columns) {
    const Matrix own{reinterpret_cast<T*>(sums.data) + first.offset_in(sums), pixels, columns, sums.stride[kWidth],
                     sums.stride[column_axis]};
    first.at[kSample] += samples.first;
    epilogue.finish_row(own, first, column_axis);
  };

  // Planes go a few at a time, or they would crowd L1. Small ones are stored while they are still there.
  const bool has_planes = sums.stride[kChannel] != 1;
  const int64_t fitting = kMostFoldedBytes / int64_t(sizeof(T)) / greater<int64_t>(volume(padded_size), 1);
  const bool are_small = has_planes && lesser(fitting, x.channels) >= greater<int64_t>(kTransposedSide, x.size[1]);
  const Range channels{0, x.channels};
  const int64_t most = are_small ? fitting : has_planes ? kTransposedSide : x.channels, blocks = channels.blocks(most);
  parallel_for(conf.threads, x.batch * blocks, [&](int64_t task, int) {
    const Range own = channels.block(task % blocks, most);
    fold<T>(g, padded_size, from_index(from_index(sums, kSample, task / blocks), kChannel, own.first), own.count);
    if (!are_small) return;
    for_each_row({0, volume(x.size)}, x.size, [&](Site first, Range pixels) {
      first.at[kSample] = task / blocks, first.at[kChannel] = own.first;
      store(first, pixels.count, kChannel, own.count);
    });
  });
  if (are_small) return;

  if (!has_planes || x.size[1] == 1)
    return x.for_each_piece(conf.threads,
                            [&](Site first, Range pixels) { store(first, pixels.count, kChannel, x.channels); });
  // Planes go as an image whose pixels are their rows.
  const int64_t rows[] = {x.channels, x.size[0], x.size[1]};
  ImageShape{x.batch, x.size[2], rows}.for_each_piece(conf.threads, [&](const Site& first, Range own) {
    const auto [sample, unused, channel, depth, row] = first.at;
    store({{sample, channel, depth, row, 0}}, x.size[2], kHeight, own.count);
  });
}

template <class T>
void folded(const cp_recast_conf& conf, const Call& call) {
  const cp_problem& inner = conf.plan->problem;
  const cp_geometry& g = call.problem.geometry;
  void* const weights = call.packed ? call.data[CP_WEIGHTS] : call.region<void>(conf.weights);
  if (!call.packed) pack_for_inner(conf, call.tensor(CP_WEIGHTS), weights);
  for_each_turn(conf, call, [&](int64_t first, int64_t finished) {
    const ImageShape y{inner.geometry.batch, g.groups * g.y_channels, g.y_size};
    const Tensor given = from_index(call.y(), kSample, first);
    void* data[] = {call.region<T>(conf.x), weights, given.data};
    const auto dense = [&](int slot) { return make_tensor(inner, slot, data[slot], inner.slots[slot].dense); };
    if (!y.has_same_strides(given, dense(CP_DST))) {
      data[CP_DST] = call.region<void>(conf.y);
      y.copy(conf.threads, given, dense(CP_DST));
    }
    run_inner(conf, call, data);

    Tensor sums = from_index(dense(CP_SRC), kSample, finished);
    for (int i = 0; i < 3; ++i) sums = from_index(sums, Axis(kDepth + i), greater<int64_t>(g.pad[i], 0));
    fold_and_store<T>(conf, call, sums, {first + finished, y.batch - finished});
  });
}

template <class T>
void pack_folded(const cp_recast_conf& conf, const cp_problem&, const Tensor& weights, T* packed) {
  pack_for_inner(conf, weights, packed);
}

}  // namespace

CP_FOR_FLOAT_TYPES(CP_KERNEL, folded, cp_recast_conf, folded<T>, pack_folded<T>)

}  // namespace convprim::CP_ISA
