// cuda:narrow's forward and backward-data. The slice's weights stay in shared memory, and wgmma reads every tap
// straight from the patch: a job is 8 x 8 rows, and a descriptor steps from one line of the image to the next.
// Also given by builder.py: Chain; kBundles in a slice, each with kBundleSteps of 16 inputs and kBundleColumns; and
// kOutVector, the channels that a thread stores at once.
#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/common/plain_sums.cuh"
#include "convprim_gpu/hopper/box_ring.cuh"
#include "convprim_gpu/narrow/params.h"

constexpr int kStepBytes = 32, kTapBytes = kBundleColumns * kLineBytes;
// The columns are shuffled so that a thread's neighbouring sums are a run of neighbouring channels.
constexpr int kRun = kOutVector > 2 ? kOutVector : 2, kOwnColumns = kBundleColumns / 4;
using Sums = float[kBundles][2 * kOwnColumns];

// Lane l % 4 holds two of every eight columns, for two rows.
__device__ constexpr int output_of(int lane, int own) { return own / kRun * 4 * kRun + lane % 4 * kRun + own % kRun; }
__device__ constexpr int sum_of(int row, int own) { return own / 2 * 4 + row * 2 + own % 2; }

__device__ inline u32 weights_start(const BoxParams& p) { return first_stage() + p.teams * p.stages * p.stage_bytes; }

__device__ inline void multiply(const BoxParams& p, const TapTable& taps, int phase, u32 window, Sums& sums) {
  const u64 a = wgmma::descriptor<kLineBytes>(window, 0, p.image.row_pitch[1]);
  const u64 b = wgmma::descriptor<kLineBytes>(weights_start(p), 0);
  UNROLL for (auto& bundle : sums) { UNROLL for (float& sum : bundle) wgmma::pin(sum = 0); }
#pragma unroll 1
  for (int tap = taps.phase_starts[phase]; tap < taps.phase_starts[phase + 1]; ++tap) {
    wgmma::fence();
    UNROLL for (int i = 0; i < kBundles * kBundleSteps; ++i) {
      const int along = (i % kBundles * kBundleSteps + i / kBundles) * kStepBytes / 16;
      multiply_add(sums[i % kBundles], a + taps.places[tap] / 16 + along, b + tap * (kTapBytes / 16) + along, true);
    }
    wgmma::commit();
  }
  wgmma::wait<0>();
  UNROLL for (auto& bundle : sums) { UNROLL for (float& sum : bundle) wgmma::pin(sum); }
}

// One of a thread's two pixels.
template <int kRow>
struct Results {
  const BoxParams& p;
  const Position<int>& pixel;
  int first_channel;

  // Or -1.
  __device__ int channel_of(int bundle, int own) const {
    const int output = output_of(threadIdx.x, own), channel = first_channel + bundle * p.bundle_outputs + output;
    return output < p.bundle_outputs && channel < p.out_channels ? channel : -1;
  }

  __device__ static float& sum_at(Sums& sums, int i) { return sums[i / kOwnColumns][sum_of(kRow, i % kOwnColumns)]; }

  __device__ void correct_all(Sums& sums) const {
    u32 doubts = 0;
    UNROLL for (int i = 0; i < kBundles * kOwnColumns; ++i) doubts |= u32(is_nan(sum_at(sums, i))) << i;
#pragma unroll 1
    for (; doubts; doubts &= doubts - 1) {
      const int which = __ffs(doubts) - 1;
      i64 group = channel_of(which / kOwnColumns, which % kOwnColumns);
      if (group < 0) continue;
      const i64 output = peel(group, p.group_outputs);
      float sum;
      correct(p.plain, pixel, group, output, true, sum);
      UNROLL for (int i = 0; i < kBundles * kOwnColumns; ++i) {
        if (i == which) sum_at(sums, i) = sum;
      }
    }
  }

  __device__ void store(const Chain::Params& chain, Sums& sums) const {
    float total = 0;
    UNROLL for (int i = 0; i < kBundles * kOwnColumns; ++i) total += sum_at(sums, i);
    if (is_nan(total)) correct_all(sums);
    Out* out = reinterpret_cast<Out*>(p.out.data) + pixel.offset_in(p.out);
    UNROLL for (int first = 0; first < kBundles * kOwnColumns; first += kOutVector) {
      const int bundle = first / kOwnColumns, own = first % kOwnColumns, channel = channel_of(bundle, own);
      if (channel < 0) continue;
      float run[kOutVector];
      UNROLL for (int i = 0; i < kOutVector; ++i) run[i] = sums[bundle][sum_of(kRow, own + i)];
      store_vector(out + channel, finish<Out, Chain>(run, chain, PixelChannels<int, kOutVector>{pixel, channel}));
    }
  }
};

extern "C" __global__ void __launch_bounds__(kMostTeams* kWarpgroup, 1)
    box_sums(const __grid_constant__ TensorMap image, const __grid_constant__ BoxParams p,
             const __grid_constant__ TapTable taps, const __grid_constant__ Chain::Params chain) {
  const Slice slice(p);
  const Barrier has_weights = barrier(kMostBarriers - 1);
  if (threadIdx.x == 0) {
    const int bytes = taps.count * kTapBytes;
    has_weights.init(1);
    fence_for_tma();
    has_weights.arrive_expecting(bytes);
    tma::load_bytes(weights_start(p), static_cast<const char*>(p.weights) + i64(slice.index) * bytes, bytes,
                    has_weights);
  }
  const BoxRing<true> ring(p, image, image, slice);
  __syncthreads();
  has_weights.wait(0);

  const int first_channel = slice.index * kBundles * p.bundle_outputs;
  const int down = threadIdx.x % kWarpgroup / 32 * 2, across = threadIdx.x % 32 / 4;
  ring.for_each_box([&](const Position<int>& origin, u32 stage) {
#pragma unroll 1
    for (int job = 0; job < p.job_count; ++job) {
      const Position<int> in_box = job_in_box(p, job);
      const PerAxis left = rows_left(p, origin, in_box);
      if (!has_rows(left)) continue;
#pragma unroll 1
      for (int phase = 0; phase < taps.phase_count; ++phase) {
        Sums sums;
        multiply(p, taps, phase, stage + place_in(p.image, in_box), sums);
        const int own[3] = {0, down, across};
        Position<int> pixel{origin.lead + in_box.lead};
        int rest = phase;
        UNROLL for (int i = 2; i >= 0; --i) {
          pixel.at[i] = (origin.at[i] + in_box.at[i] + own[i]) * taps.phases[i].divisor + peel(rest, taps.phases[i]);
        }
        if (across >= left.at[2] || pixel.at[0] >= p.out_size[0] || pixel.at[2] >= p.out_size[2]) continue;
        if (down < left.at[1] && pixel.at[1] < p.out_size[1]) Results<0>{p, pixel, first_channel}.store(chain, sums);
        pixel.at[1] += taps.phases[1].divisor;
        if (down + 1 < left.at[1] && pixel.at[1] < p.out_size[1])
          Results<1>{p, pixel, first_channel}.store(chain, sums);
      }
    }
  });
}

// Writes each slice's weights as they lie in shared memory, [tap][column][input], a piece to each thread. Links between
// groups get zeros.
extern "C" __global__ void derive_weights(const __grid_constant__ BoxParams p, const __grid_constant__ TapTable taps) {
  constexpr int kLinePieces = kLineBytes / 16, kBundlePieces = 2 * kBundleSteps;
  const int slice = blockIdx.x / taps.count, tap = blockIdx.x % taps.count;
  const int column = threadIdx.x / kLinePieces, piece = threadIdx.x % kLinePieces, bundle = piece / kBundlePieces;
  const int output = output_of(column % 8 / 2, column / 8 * 2 + column % 2);
  const int inputs = kBackward ? p.plain.y_channels : p.plain.x_channels;
  i64 group = i64(slice * kBundles + bundle) * p.bundle_outputs + output;
  const bool exists = bundle < kBundles && output < p.bundle_outputs && group < p.out_channels;
  const i64 in_group = peel(group, p.group_outputs);
  const DeviceTensor& weights = p.plain.weights;
  const auto& at = taps.filter_taps[tap];
  const i64 first = Position<int>{group * p.plain.y_channels, {at[0], at[1], at[2]}}.offset_in(weights) +
                    in_group * weights.stride[kBackward];
  Pack<B, kPieceValues> values;
  UNROLL for (int i = 0; i < kPieceValues; ++i) {
    const i64 input = i64(slice) * p.image.slice_channels + piece * kPieceValues + i - group * inputs;
    const bool linked = exists && u64(input) < inputs;
    values.at[i] = linked ? reinterpret_cast<const B*>(weights.data)[first + input * weights.stride[!kBackward]] : B{};
  }
  char* tile = static_cast<char*>(p.weights) + i64(blockIdx.x) * kTapBytes;
  *reinterpret_cast<Pack<B, kPieceValues>*>(tile + swizzled<kLineBytes>(0, column, piece)) = values;
}
