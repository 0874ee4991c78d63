// What the cuda:direct kernels share. A thread owns a run of kRun pixels along one axis, and a small block of channels.
// It keeps the run's window in registers, so each value that it loads serves every tap of that axis.
//
// Given by builder.py: kBackward; the types A, B, Out and Wide; kTaps, kStride and kDilation; kRunAxis and kRun;
// kInVector and kOutVector; and kLanewise, under which output channel i of a block hears only from input channel i.
#pragma once

#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/common/epilogue.cuh"
#include "convprim_gpu/common/padding.cuh"
#include "convprim_gpu/direct/params.h"

constexpr int kCrossAxis = 3 - kRunAxis;  // with the depth, the axes that a thread loops over
constexpr int kRunTaps = kTaps.at[kRunAxis], kRunStride = kStride.at[kRunAxis], kRunDilation = kDilation.at[kRunAxis];
constexpr int kReach = (kRunTaps - 1) * kRunDilation;
// Going backward, runs start where the stride's phases do, so which taps reach a pixel is known when compiling.
constexpr int kWindowBefore = kBackward ? kReach / kRunStride : 0;
constexpr int kWindow = kBackward ? kWindowBefore + (kRun - 1) / kRunStride + 1 : (kRun - 1) * kRunStride + kReach + 1;
constexpr int kInputsPerOutput = kLanewise ? 1 : kInVector;

template <int kAxis>
constexpr int kTapsOn = kTaps.at[kAxis];

// The tap's number in the filter.
__device__ inline int tap_number(int depth_tap, int cross_tap, int run_tap) {
  const int h = kRunAxis == 1 ? run_tap : cross_tap, w = kRunAxis == 1 ? cross_tap : run_tap;
  return (depth_tap * kTapsOn<1> + h) * kTapsOn<2> + w;
}

constexpr bool kRepeatsPixels = kPaddingMode != PaddingMode::zeros;

// The pixel of x that one tap of an output reads. Under zero padding it may lie outside.
template <int kAxis>
__device__ inline int source_of(const DirectParams& p, int pixel, int tap) {
  constexpr int kStep = kStride.at[kAxis], kGap = kDilation.at[kAxis];
  const int place = pixel * kStep - p.pad[kAxis] + tap * kGap;
  return nearby_pixel_for(place, p.kept_first[kAxis], p.kept_size[kAxis]);
}

// Loads kLength pixels from `first` along the run's axis. Beyond `size` they are zeros, or what the mode repeats.
template <class T, int kLength, int kVector, bool kRepeats = kRepeatsPixels>
struct Line {
  Channels<T, kVector> pixels[kLength] = {};

  __device__ Line(const DirectParams& p, const DeviceTensor& tensor, const Position<int>& first, i64 channel,
                  int size) {
    const char* start = tensor.data + (first.offset_in(tensor) + channel * tensor.stride[1]) * i64(sizeof(T));
    const i64 step = tensor.stride[2 + kRunAxis] * i64(sizeof(T));
    int along = first.at[kRunAxis];
    const int kept_first = kRepeats ? p.kept_first[kRunAxis] : 0, kept_size = kRepeats ? p.kept_size[kRunAxis] : size;
    const auto for_each_inside = [&](const auto& body) {
      // Or the compiler would keep the place of every pixel in registers, for the whole of the caller's loop.
      if constexpr (kRepeats) asm volatile("" : "+r"(along));
      UNROLL for (int i = 0; i < kLength; ++i, start += step) {
        if constexpr (kRepeats) {
          body(pixels[i], start + (nearby_pixel_for(along + i, kept_first, kept_size) - (along + i)) * step);
        } else if (u32(along + i) < u32(size)) {
          body(pixels[i], start);
        }
      }
    };
    if ((kVector == 1 || tensor.takes_vectors) && along >= kept_first && along + kLength <= kept_first + kept_size) {
      UNROLL for (int i = 0; i < kLength; ++i, start += step) pixels[i].load(start);
    } else if (kVector == 1 || tensor.takes_vectors) {
      for_each_inside([&](auto& pixel, const char* from) { pixel.load(from); });
    } else {
      for_each_inside([&](auto& pixel, const char* from) {
        UNROLL for (int j = 0; j < kVector; ++j) pixel.load_one(j, from + j * tensor.stride[1] * i64(sizeof(T)));
      });
    }
  }
  __device__ Wide operator()(int pixel, int channel) const { return pixels[pixel][channel]; }
};

// Takes the run's place in one sample off `index`.
__device__ inline Position<int> peel_run(const DirectParams& p, i64& index) {
  Position<int> first{};
  UNROLL for (int i = 2; i >= 0; --i) first.at[i] = peel(index, p.runs[i]);
  first.at[kRunAxis] *= kRun;
  return first;
}

// The first input channel of the group that an output block belongs to.
__device__ inline i64 first_input_channel(const DirectParams& p, i64 block) {
  if (kLanewise) return block * kOutVector;
  peel(block, p.group_blocks);
  return block * p.a_channels;
}
