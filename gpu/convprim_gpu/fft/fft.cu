// cuda:fft: the steps around cuFFT's transforms. They fill the blocks, multiply spectra, and store what is kept.
//
// Given by builder.py: the types A, B, Out, Wide, Frequency and Chain; kInputs and kOutputs, which count a group's
// channels.
#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/common/epilogue.cuh"
#include "convprim_gpu/common/padding.cuh"
#include "convprim_gpu/fft/params.h"

using Real = decltype(Frequency::real);

__device__ inline int point_at(int part, int turn) { return (part * kFftValues + turn) * kFftThreads + threadIdx.x; }

// Calls body(turn, place) for this thread's share of a box.
template <class Body>
__device__ inline void for_each_point(int part, const Divisor (&box)[3], const Body& body) {
  UNROLL for (int turn = 0; turn < kFftValues; ++turn) {
    int rest = point_at(part, turn), place[3];
    UNROLL for (int axis = 2; axis >= 0; --axis) place[axis] = peel(rest, box[axis]);
    if (rest == 0) body(turn, place);
  }
}

struct Unit {
  int sample, group, corner[3];  // the last is in the result

  __device__ Unit(const FftParams& p, int index) {
    UNROLL for (int axis = 2; axis >= 0; --axis) corner[axis] = peel(index, p.tiles[axis]) * int(p.kept[axis].divisor);
    group = peel(index, p.groups), sample = index;
  }
};

template <class T>
__device__ inline T* block_at(const FftParams& p, char* blocks, i64 index) {
  return reinterpret_cast<T*>(reinterpret_cast<Frequency*>(blocks) + index * p.spectrum);
}

// Reversed around the block's ends, since the sums are correlations.
extern "C" __global__ void fft_fill_filters(const __grid_constant__ FftParams p) {
  int filter = blockIdx.x;
  const int part = peel(filter, p.room_parts);
  const DeviceTensor& weights = p.plain.weights;
  const B* const first = reinterpret_cast<const B*>(weights.data) + filter / kInputs * weights.stride[0] +
                         filter % kInputs * weights.stride[1];
  for_each_point(part, p.room, [&](int turn, const int (&at)[3]) {
    Position<int> tap{};
    bool exists = true;
    UNROLL for (int axis = 0; axis < 3; ++axis) {
      tap.at[axis] = at[axis] ? p.length[axis] - at[axis] : 0;
      exists &= at[axis] < p.length[axis] && tap.at[axis] < p.plain.axes[axis].taps;
    }
    block_at<Wide>(p, p.filters, filter)[point_at(part, turn)] =
        exists ? Wide(first[tap.spatial_offset_in(weights)]) : Wide(0);
  });
}

extern "C" __global__ void fft_fill_blocks(const __grid_constant__ FftParams p) {
  int index = blockIdx.x;
  const int part = peel(index, p.room_parts), own = index / kInputs;
  const int channel = index % kInputs;
  const Unit unit(p, p.first_unit + own);
  const DeviceTensor& x = p.plain.x;
  const A* const image = reinterpret_cast<const A*>(x.data) + (unit.group * kInputs + channel) * x.stride[1];
  Wide values[kFftValues];  // all are loaded before any is stored
  for_each_point(part, p.room, [&](int turn, const int (&at)[3]) {
    Position<int> pixel{unit.sample};
    bool exists = p.first_unit + own < p.units;
    UNROLL for (int i = 0; i < 3; ++i) {
      const WindowAxis& axis = p.plain.axes[i];
      const int place = unit.corner[i] + at[i] - int(axis.pad);
      pixel.at[i] = pixel_for(place, axis);
      exists &= place < int(axis.padded_end) && pixel.at[i] >= 0 && pixel.at[i] < int(axis.x_size);
    }
    values[turn] = exists ? Wide(image[pixel.offset_in(x)]) : Wide(0);
  });
  Wide* const block = block_at<Wide>(p, p.values, channel * p.chunk + own);
  for_each_point(part, p.room, [&](int turn, const int (&)[3]) { block[point_at(part, turn)] = values[turn]; });
}

extern "C" __global__ void fft_multiply(const __grid_constant__ FftParams p) {
  int own = blockIdx.x;
  const int point = peel(own, p.spectrum_parts) * kFftThreads + threadIdx.x;
  if (point >= p.spectrum) return;
  const int first_filter = Unit(p, p.first_unit + own).group * kOutputs * kInputs;
  const auto value = [&](int channel) -> Frequency& {
    return block_at<Frequency>(p, p.values, channel * p.chunk + own)[point];
  };
  Frequency inputs[kInputs];
  UNROLL for (int i = 0; i < kInputs; ++i)
      inputs[i] = {value(i).real * Real(p.scale), value(i).imaginary * Real(p.scale)};
  UNROLL for (int output = 0; output < kOutputs; ++output) {
    Frequency sum = 0;
    UNROLL for (int i = 0; i < kInputs; ++i) sum +=
        inputs[i] * block_at<Frequency>(p, p.filters, first_filter + output * kInputs + i)[point];
    value(output) = sum;
  }
}

extern "C" __global__ void fft_finish(const __grid_constant__ FftParams p,
                                      const __grid_constant__ Chain::Params chain) {
  int index = blockIdx.x;
  const int part = peel(index, p.kept_parts), own = index / kOutputs;
  const Unit unit(p, p.first_unit + own);
  const i64 channel = i64(unit.group) * kOutputs + index % kOutputs;
  const Wide* __restrict__ const block = block_at<Wide>(p, p.values, index % kOutputs * p.chunk + own);
  Out* const image = reinterpret_cast<Out*>(p.plain.y.data) + channel * p.plain.y.stride[1];
  for_each_point(part, p.kept, [&](int, const int (&at)[3]) {
    Position<int> pixel{unit.sample};
    UNROLL for (int i = 0; i < 3; ++i) {
      pixel.at[i] = unit.corner[i] + at[i];
      if (pixel.at[i] >= int(p.plain.axes[i].y_size)) return;
    }
    Wide sums[] = {block[(at[0] * int(p.room[1].divisor) + at[1]) * int(p.room[2].divisor) + at[2]]};
    store_vector(image + pixel.offset_in(p.plain.y),
                 finish<Out, Chain>(sums, chain, PixelChannels<int, 1>{pixel, channel}));
  });
}
