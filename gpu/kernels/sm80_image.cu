// cuda:sm80's forward and backward-data: rows are the pixels of a box, read straight from its patch, and the weights
// come from global memory in the order that the lanes hold them. Also given by gpu/sources.py: Sum and Chain;
// kVectors; kHasOneChunk; kFolds; kChannelsLast; kStagedTiles; and kOutVector, the channels that a thread stores at
// once.
#include "epilogue.cuh"
#include "plain_sums.cuh"
#include "sm80_product.cuh"

namespace convprim {

constexpr int kRows = 16 * kRowTiles * kRowWarps, kStagedRows = 16 * kStagedTiles * kRowWarps;
using Sums = Sum[kRowTiles][kColumnTiles][4];

// A lane's weights for one step are [plane][column tile][2 words], cut into loads that each coalesce over the warp.
constexpr int kLoadTiles = kColumnTiles > 1 ? 2 : 1, kLoadsPerPlane = kColumnTiles / kLoadTiles;
constexpr int kStepLoads = kPlanes * kLoadsPerPlane * 32;
using WeightLoad = Pack<u32, 2 * kLoadTiles>;

struct Weights {
  u32 tiles[kColumnTiles][kPlanes][2];

  __device__ explicit Weights(const WeightLoad* lane) {
    UNROLL for (int i = 0; i < kPlanes * kLoadsPerPlane; ++i) {
      const WeightLoad words = load_global(lane + i * 32);
      UNROLL for (int j = 0; j < 2 * kLoadTiles; ++j)
          tiles[i % kLoadsPerPlane * kLoadTiles + j / 2][i / kLoadsPerPlane][j % 2] = words.at[j];
    }
  }
};

// The filter's tap that links a place of the fold to a tap of the band, or -1.
__device__ inline int filter_tap(const Band& band, const WindowAxis& axis, int fold, int tap) {
  const int reach = band.first_reach + fold * band.reach_per_fold + tap * band.reach_per_tap, dilation = axis.dilation;
  return reach >= 0 && reach % dilation == 0 && reach / dilation < axis.taps ? reach / dilation : -1;
}

// Writes [warp's columns][chunk][step][load][lane], a piece of one column to each thread. Links that the problem
// lacks, between groups or beyond the filter, get zeros.
extern "C" __global__ void derive_weights(const __grid_constant__ Sm80Params p,
                                          const __grid_constant__ QuantParams quant) {
  constexpr bool kBackward = kPass == Pass::backward_data;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread >= p.weight_steps * 2 * kWarpColumns) return;
  const i64 step = thread / (2 * kWarpColumns);
  const int own_column = thread % kWarpColumns, half = thread / kWarpColumns % 2;
  i64 warp_columns = step;
  const DepthPiece piece(p, peel(warp_columns, p.chunk_steps) * 2 + half);
  const int chunk = peel(warp_columns, p.chunks);
  const Column column(p, warp_columns * kWarpColumns + own_column);
  const int inputs = kBackward ? p.plain.y_channels : p.plain.x_channels;
  i64 group = column.channel;
  const i64 output = peel(group, p.group_outputs);

  const int zero_point = kIsQuantised && column.exists ? weights_zero_point(quant, column.channel) : 0;
  Pack<B, kPieceValues> values;
  UNROLL for (int i = 0; i < kPieceValues; ++i) {
    const DepthValue depth(p, chunk, piece, i);
    const i64 input = column.bundle * p.a.bundle_channels + depth.channel - group * inputs;
    Position<int> tap{group * p.plain.y_channels + (kBackward ? input : output)};
    UNROLL for (int j = 0; j < 3; ++j) tap.at[j] =
        filter_tap(p.bands[j], p.plain.axes[j], column.fold[j], depth.tap[j]);
    const bool linked =
        column.exists && depth.exists && u64(input) < inputs && (tap.at[0] | tap.at[1] | tap.at[2]) >= 0;
    const i64 offset = tap.offset_in(p.plain.weights) + (kBackward ? output : input) * p.plain.weights.stride[1];
    values.at[i] = linked ? reinterpret_cast<const B*>(p.plain.weights.data)[offset] : padding_value<B>(zero_point);
  }
  const Operands operands(values, zero_point);
  const int tile = own_column / 8;
  WeightLoad* lanes =
      static_cast<WeightLoad*>(p.weights) + step * kStepLoads + tile / kLoadTiles * 32 + own_column % 8 * 4;
  UNROLL for (int i = 0; i < kPlanes * 4; ++i) {
    lanes[i / 4 * kLoadsPerPlane * 32 + i % 4].at[tile % kLoadTiles * 2 + half] = operands.planes[i / 4].at[i % 4];
  }
}

// The first output pixel of a row's fold. The sample is -1 for a row that is not stored.
struct alignas(16) Row {
  int sample, at[3];
};

// Finished sums pass through shared memory, so that the lanes can follow the output. The first and the last four of
// every eight columns are kept apart, which spares both sides bank conflicts.
struct Stage {
  static constexpr int kRowPitch = kColumns / 2 + 4, kHalfPitch = kStagedRows * kRowPitch + 16;

  __device__ static Sum* at(int row, int column) {
    return reinterpret_cast<Sum*>(shared_pieces) + column / 4 % 2 * kHalfPitch + row * kRowPitch + column / 8 * 4 +
           column % 4;
  }
};

template <class Wide>
__device__ __noinline__ void correct_staged(const Sm80Params& p, Row place, i64 channel, int row, int column) {
#pragma unroll 1
  for (int i = 0; i < kOutVector; ++i) {
    Wide& staged = *Stage::at(row, column + i);
    i64 group = channel + i;
    const i64 output = peel(group, p.group_outputs);
    const Position<int> pixel{place.sample, {place.at[0], place.at[1], place.at[2]}};
    correct(p.plain, pixel, group, output, is_doubtful(staged), staged);
  }
}

__device__ inline void store_staged(const Sm80Params& p, const Chain::Params& chain, const Row* rows,
                                    i64 first_column) {
  constexpr int kVectorsPerRow = kColumns / kOutVector, kRun = kOutVector < 4 ? kOutVector : 4;
  constexpr int kRowLanes = !kChannelsLast              ? (kStagedRows < 32 ? kStagedRows : 32)
                            : kThreads > kVectorsPerRow ? kThreads / kVectorsPerRow
                                                        : 1;
  constexpr int kColumnLanes = kThreads / kRowLanes;
  const int first_row = kChannelsLast ? threadIdx.x / kColumnLanes : threadIdx.x % kRowLanes;
#pragma unroll 1
  for (int vector = kChannelsLast ? threadIdx.x % kColumnLanes : threadIdx.x / kRowLanes; vector < kVectorsPerRow;
       vector += kColumnLanes) {
    const Column column(p, first_column + vector * kOutVector);
    if (!column.exists) continue;
#pragma unroll 1
    for (int row = first_row; row < kStagedRows; row += kRowLanes) {
      Row place = rows[row];
      bool exists = place.sample >= 0;
      UNROLL for (int i = 0; kFolds && i < 3; ++i) exists &=
          u32(place.at[i] += column.fold[i]) < u32(p.bands[i].out_size);
      if (!exists) continue;
      const Position<int> pixel{place.sample, {place.at[0], place.at[1], place.at[2]}};
      Sum sums[kOutVector];
      const auto read = [&] {
        UNROLL for (int i = 0; i < kOutVector; i += kRun) {
          const auto run = *reinterpret_cast<const Pack<Sum, kRun>*>(Stage::at(row, vector * kOutVector + i));
          UNROLL for (int j = 0; j < kRun; ++j) sums[i + j] = run.at[j];
        }
      };
      read();
      if constexpr (!kIsQuantised) {
        bool needs_correcting = collects_copies(p.plain, pixel);
        UNROLL for (const float sum : sums) needs_correcting |= is_doubtful(sum);
        if (needs_correcting) correct_staged<Sum>(p, place, column.channel, row, vector * kOutVector), read();
      }
      const PixelChannels<int, kOutVector> channels{pixel, column.channel};
      channels.store<Out>(p.out, finish<Out, Chain>(sums, chain, channels));
    }
  }
}

SM80_KERNEL sm80_gemm(const __grid_constant__ Sm80Params p, const __grid_constant__ Chain::Params chain) {
  __shared__ Row rows[kRows];
  __shared__ unsigned short row_places[kRows];
  const Warp warp;
  i64 box = blockIdx.x;
  const i64 column_tile = peel(box, p.column_tiles);
  const Position<int> origin = box_origin(p, box);
  i64 first_bundle = column_tile * kColumns;
  peel(first_bundle, p.bundle_columns);

  const int chunks = kHasOneChunk ? 1 : p.chunks.divisor, chunk_steps = p.chunk_steps.divisor;
  const WeightLoad* lane_weights = static_cast<const WeightLoad*>(p.weights) + warp.lane +
                                   (column_tile * kColumnWarps + warp.column) * chunks * chunk_steps * kStepLoads;
  Weights next(lane_weights);

  const PatchLoader<A, kVectors, kPass == Pass::forward> loader{p.a, p.plain,
                                                                reinterpret_cast<Line*>(shared_pieces + p.tables)};
  int* piece_places = reinterpret_cast<int*>(loader.lines + p.a.lines);
  loader.list_lines(origin);
  __syncthreads();

  // These tables are needed only after the pipeline's first barrier, so they are filled while the patch is on its way.
  const auto fill_tables = [&] {
#pragma unroll 1
    for (int index = threadIdx.x; index < 2 * chunk_steps; index += kThreads) {
      const DepthPiece piece(p, index);
      piece_places[index] = piece.exists ? piece.place(p) : 0;
    }
#pragma unroll 1
    for (int row = threadIdx.x; row < kRows; row += kThreads) {
      const Position<int> pixel = pixel_in_box(p, row);
      row_places[row] = pixel.lead < p.box_samples ? place_in(p.a, pixel) : 0;
      bool exists = pixel.lead < p.box_samples && origin.lead + pixel.lead < p.plain.batch;
      Row place;
      UNROLL for (int i = 0; i < 3; ++i) {
        place.at[i] = (origin.at[i] + pixel.at[i]) * p.bands[i].fold.divisor - p.bands[i].shift;
        exists &= place.at[i] < p.bands[i].out_size;
      }
      place.sample = exists ? origin.lead + pixel.lead : -1;
      rows[row] = place;
    }
  };

  Sums sums = {};
  run_pipeline(
      chunks,
      [&](int chunk, int stage) {
        loader.load(shared_pieces + stage * p.stage_pitch, origin.at[2], first_bundle, chunk,
                    chain.quant.src_zero_point);
        if (chunk == 0) fill_tables();
      },
      [&](int stage) {
        const Piece* windows[kRowTiles];
        UNROLL for (int i = 0; i < kRowTiles; ++i) {
          const int row = (i * kRowWarps + warp.row) * 16 + warp.lane % 16;
          windows[i] = shared_pieces + stage * p.stage_pitch + bundle_place(p, warp) + row_places[row];
        }
#pragma unroll 2
        for (int step = 0; step < chunk_steps; ++step) {
          const int place = piece_places[2 * step + warp.lane / 16];
          const Weights b = next;
          next = Weights(lane_weights += kStepLoads);
          UNROLL for (int i = 0; i < kRowTiles; ++i) {
            u32 a[kPlanes][4];
            UNROLL for (int plane = 0; plane < kPlanes; ++plane)
                load_matrices(a[plane], windows[i] + place + plane * p.a.plane_pitch);
            UNROLL for (int j = 0; j < kColumnTiles; ++j) multiply_add(sums[i][j], a, b.tiles[j]);
          }
        }
      });

#pragma unroll 1
  for (int round = 0; round < kRowTiles / kStagedTiles; ++round) {
    __syncthreads();
    Sum* first = Stage::at(warp.row * 16 + warp.lane / 4, warp.column * kWarpColumns + warp.lane % 4 * 2);
    UNROLL for (int i = 0; i < kRowTiles; ++i) {
      if (i / kStagedTiles != round) continue;
      UNROLL for (int j = 0; j < 2 * kColumnTiles; ++j) {
        Pack<Sum, 2> pair{{sums[i][j / 2][j % 2 * 2], sums[i][j / 2][j % 2 * 2 + 1]}};
        UNROLL for (Sum& sum : pair.at) if constexpr (kLimbs > 0) sum = without_lift(sum);
        const int row = i % kStagedTiles * kRowWarps * 16 + j % 2 * 8;
        *reinterpret_cast<Pack<Sum, 2>*>(first + row * Stage::kRowPitch + j / 2 * 4) = pair;
      }
    }
    __syncthreads();
    store_staged(p, chain, rows + round * kStagedRows, column_tile * kColumns);
  }
}

}  // namespace convprim
