// What the cuda:depthwise kernels share. A thread has kVector channels and one job of each box, and neighbouring lanes
// have neighbouring channels. Also given by builder.py: kVector, kTaps, kStride, kDilation, kLead and kResidentThreads.
#pragma once

#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/hopper/box_ring.cuh"

constexpr int kSliceChannels = kLineBytes / sizeof(A), kLanes = kSliceChannels / kVector;

// A job along one axis. Going backward, each of its rows has a result for every phase of the stride.
template <int kAxis>
struct Along {
  static constexpr int kTapCount = kTaps.at[kAxis], kStep = kStride.at[kAxis], kGap = kDilation.at[kAxis];
  static constexpr int kPhases = kBackward ? kStep : 1, kResults = kJob.at[kAxis] * kPhases, kShift = kLead.at[kAxis];

  // The entry of the job's window that a tap of a result reads, or -1.
  __device__ static constexpr int entry(int result, int tap) {
    if (!kBackward) return result * kStep + tap * kGap;
    const int place = result + kShift - tap * kGap;
    return place % kStep ? -1 : place / kStep;
  }
  // None of the result's taps reads beyond this.
  __device__ static constexpr int last_entry(int result) {
    return kBackward ? (result + kShift) / kStep : entry(result, kTapCount - 1);
  }
};
using Down = Along<1>;
using Across = Along<2>;
constexpr int kWindowHeight = Down::last_entry(Down::kResults - 1) + 1;
constexpr int kWindowWidth = Across::last_entry(Across::kResults - 1) + 1;

struct Thread {
  int job, in_slice, channel;
  Position<int> in_box;

  __device__ Thread(const BoxParams& p, const Slice& slice)
      : job(threadIdx.x / kLanes),
        in_slice(threadIdx.x % kLanes * kVector),
        channel(slice.index * kSliceChannels + in_slice),
        in_box(job_in_box(p, job)) {}
  __device__ u32 place(const BoxLoad& load) const { return place_in(load, in_box) + in_slice * sizeof(A); }
};

template <int kLength>
__device__ inline void read_pixels(u32 first, float (&pixels)[kLength][kVector]) {
  UNROLL for (int i = 0; i < kLength; ++i) {
    Channels<A, kVector> channels;
    channels.load(static_cast<const char*>(__cvta_shared_to_generic(first + i * kLineBytes)));
    UNROLL for (int j = 0; j < kVector; ++j) pixels[i][j] = channels[j];
  }
}

#define DEPTHWISE_KERNEL extern "C" __global__ void __launch_bounds__(kResidentThreads, 1)
