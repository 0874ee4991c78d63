// cuda:sm80's forward and backward-data: rows are the pixels of a box, read straight from its patch, and the weights
// come from global memory. Also given by builder.py: Chain; Sum, and Running and Staged, its types in registers and
// in shared memory; kHasOneChunk, kFolds and kChannelsLast; and kOutVector, the channels that a thread stores at once.
#include "convprim_gpu/common/channels.cuh"
#include "convprim_gpu/common/plain_sums.cuh"
#include "convprim_gpu/sm80/sm80_fragments.cuh"

constexpr int kVectorsPerRow = kColumns / kOutVector;
// Where nothing is left to do to a sum but round it, it is staged as Out.
constexpr bool kStagesRounded = sizeof(Staged) == 2;
using Sums = Running[kRowTiles][kColumnTiles][4];

// The first output pixel of a row's fold.
struct alignas(16) Row {
  int sample, at[3];
};

struct Tables {
  Row rows[kRows];
  i64 row_offsets[kRows];  // in the output, or kNoOffset
  int row_places[kRows];   // in the patch
  Column columns[kVectorsPerRow];
};
static_assert(sizeof(Tables) == kRows * kRowEntryBytes + kVectorsPerRow * kColumnEntryBytes);

// Returns whether the output has the pixel.
__device__ inline bool locate(const Sm80Params& p, const Tables& tables, int row, const Column& column,
                              Position<int>& pixel) {
  const Row first = tables.rows[row];
  bool exists = tables.row_offsets[row] != kNoOffset;
  pixel.lead = first.sample;
  UNROLL for (int i = 0; i < 3; ++i) {
    pixel.at[i] = first.at[i] + (kFolds ? column.fold[i] : 0);
    exists &= !kFolds || u32(pixel.at[i]) < u32(p.bands[i].out_size);
  }
  return exists;
}

// Finished sums pass through shared memory, so that the lanes can follow the output. The first and the last four of
// every eight columns are kept apart, which spares both sides bank conflicts.
struct StagedSums {
  static constexpr int kRowPitch = kColumns / 2 + 4, kHalfPitch = kRows * kRowPitch + 16;
  u32 start;

  __device__ u32 at(int row, int column) const {
    if (kStagesRounded) return start + row * kRowPitch * sizeof(Sum) + column * sizeof(Out);
    return start + (column / 4 % 2 * kHalfPitch + row * kRowPitch + column / 8 * 4 + column % 4) * sizeof(Sum);
  }

  // Returns whether any sum is doubtful.
  __device__ bool fill(const Warp& warp, const Sums& sums) const {
    const u32 first = at(warp.row * 16 + warp.lane / 4, warp.column * kWarpColumns + warp.lane % 4 * 2);
    bool has_doubts = false;
    UNROLL for (int i = 0; i < kRowTiles; ++i) {
      UNROLL for (int j = 0; j < 2 * kColumnTiles; ++j) {
        Pack<Sum, 2> pair;
        UNROLL for (int k = 0; k < 2; ++k) {
          const Running sum = sums[i][j / 2][j % 2 * 2 + k];
          if constexpr (kIsQuantised) {
            pair.at[k] = int(sum);
          } else {
            has_doubts |= is_doubtful(pair.at[k] = without_lift(sum));
          }
        }
        const u32 place = first + ((i * kRowWarps * 16 + j % 2 * 8) * kRowPitch + j / 2 * 4) * sizeof(Sum);
        if constexpr (kStagesRounded) {
          store_shared(place, round_pair(Half{}, pair.at[0], pair.at[1]));
        } else {
          store_shared(place, pair);
        }
      }
    }
    return has_doubts;
  }

  __device__ void correct_all(const Sm80Params& p, const Tables& tables) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < kRows * kColumns; index += kThreads) {
      const int row = index / kColumns, own = index % kColumns;
      const Column& column = tables.columns[own / kOutVector];
      Position<int> pixel;
      if (!column.exists || !locate(p, tables, row, column, pixel)) continue;
      i64 group = column.channel + own % kOutVector;
      const i64 output = peel(group, p.group_outputs);
      float sum = load_shared<Staged>(at(row, own));
      correct(p.plain, pixel, group, output, is_doubtful(sum), sum);
      store_shared(at(row, own), Staged(sum));
    }
  }

  __device__ void store(const Sm80Params& p, const Chain::Params& chain, const Tables& tables) const {
    constexpr int kRun = lesser<int>(kOutVector, sizeof(Piece) / sizeof(Staged));
    constexpr int kRowLanes = !kChannelsLast ? 32 : kThreads > kVectorsPerRow ? kThreads / kVectorsPerRow : 1;
    constexpr int kColumnLanes = kThreads / kRowLanes, kUnrolled = Chain::kLength > 3 ? 1 : 4;
    const int first_row = kChannelsLast ? threadIdx.x / kColumnLanes : threadIdx.x % kRowLanes;
    const int first_vector = kChannelsLast ? threadIdx.x % kColumnLanes : threadIdx.x / kRowLanes;
#pragma unroll 1
    for (int vector = first_vector; vector < kVectorsPerRow; vector += kColumnLanes) {
      const Column column = tables.columns[vector];
      if (!column.exists) continue;
      Out* out = reinterpret_cast<Out*>(p.out.data) + column.channel * p.out.stride[1];
      UNROLL for (int i = 0; kFolds && i < 3; ++i) out += column.fold[i] * p.out.stride[2 + i];
#pragma unroll kUnrolled
      for (int turn = 0; turn < (kRows + kRowLanes - 1) / kRowLanes; ++turn) {
        const int row = first_row + turn * kRowLanes;
        if (kRows % kRowLanes && row >= kRows) break;
        Pack<Staged, kOutVector> sums;
        UNROLL for (int i = 0; i < kOutVector; i += kRun) {
          reinterpret_cast<Pack<Staged, kRun>&>(sums.at[i]) =
              load_shared<Pack<Staged, kRun>>(at(row, vector * kOutVector + i));
        }
        Position<int> pixel;
        if (!locate(p, tables, row, column, pixel)) continue;
        const auto results = finish<Out, Chain>(sums.at, chain, PixelChannels<int, kOutVector>{pixel, column.channel});
        store_channels(p.out, out + tables.row_offsets[row], results);
      }
    }
  }
};

__device__ inline void list_rows(const Sm80Params& p, const Position<int>& origin, Tables& tables) {
#pragma unroll 1
  for (int row = threadIdx.x; row < kRows; row += kThreads) {
    Position<int> pixel = pixel_in_box(p, row);
    bool exists = pixel.lead < p.box_samples && origin.lead + pixel.lead < p.plain.batch;
    pixel.lead += origin.lead;
    UNROLL for (int i = 0; i < 3; ++i) {
      pixel.at[i] += origin.at[i];
      if (kFolds) pixel.at[i] = pixel.at[i] * p.bands[i].fold.divisor - p.bands[i].shift;
      exists &= pixel.at[i] < p.bands[i].out_size;
    }
    tables.rows[row] = {int(pixel.lead), {pixel.at[0], pixel.at[1], pixel.at[2]}};
    tables.row_offsets[row] = exists ? pixel.offset_in(p.out) : kNoOffset;
  }
}

SM80_KERNEL sm80_gemm(const __grid_constant__ Sm80Params p, const __grid_constant__ Chain::Params chain) {
  __shared__ Tables tables;
  const Warp warp;
  i64 split = blockIdx.x;
  const i64 column_tile = peel(split, p.column_tiles);
  i64 first_bundle = column_tile * kColumns;
  peel(first_bundle, p.bundle_columns);
  const int chunks = kHasOneChunk ? 1 : p.chunks.divisor, chunk_steps = p.chunk_steps.divisor;
  const WeightLoad* own_weights = static_cast<const WeightLoad*>(p.weights) +
                                  (column_tile * kColumnWarps + warp.column) * chunks * chunk_steps * kStepLoads;
  // The first box would otherwise wait for memory at every step. Each block of these columns asks for a share.
  constexpr int kLineLoads = 128 / sizeof(WeightLoad);
  const i64 sharers = i64(p.splits) * kRowWarps * 32;
#pragma unroll 1
  for (i64 line = (split * kRowWarps + warp.row) * 32 + warp.lane;
       line * kLineLoads < i64(chunks) * chunk_steps * kStepLoads; line += sharers) {
    prefetch_to_l2(own_weights + line * kLineLoads);
  }
  const u32 piece_places = shared_start() + p.tables + 2 * p.a.lines * sizeof(Line);

#pragma unroll 1
  for (int index = threadIdx.x; index < 2 * chunk_steps; index += kThreads) {
    const DepthPiece piece(p, index);
    store_shared<int>(piece_places + 4 * index, piece.exists ? piece.place(p) : 0);
  }
#pragma unroll 1
  for (int row = threadIdx.x; row < kRows; row += kThreads) {
    const Position<int> pixel = pixel_in_box(p, row);
    tables.row_places[row] = pixel.lead < p.box_samples ? place_in(p.a, pixel) : 0;
  }
#pragma unroll 1
  for (int vector = kThreads - 1 - threadIdx.x; vector < kVectorsPerRow; vector += kThreads) {
    tables.columns[vector] = Column(p, column_tile * kColumns + vector * kOutVector);
  }

  const PatchLoader<A, kGather, kPass == Pass::forward> loader{p.a, p.plain, shared_start() + p.tables, first_bundle,
                                                               chain.quant.src_zero_point};

  const u32 own_bundle = shared_start() + bundle_place(p, warp);
  BoxWalk loading(p, split), finishing = loading;

  const auto multiply = [&](int stage, WeightStream& weights, Sums& sums) {
    u32 windows[kRowTiles];
    UNROLL for (int i = 0; i < kRowTiles; ++i) {
      windows[i] =
          own_bundle + stage * p.stage_pitch + tables.row_places[(i * kRowWarps + warp.row) * 16 + warp.lane % 16];
    }
#pragma unroll(WeightStream::kAhead + 1)
    for (int step = 0; step < chunk_steps; ++step) {
      const int place = load_shared<int>(piece_places + 8 * step + warp.lane / 16 * 4);
      const Weights b = weights.next();
      UNROLL for (int i = 0; i < kRowTiles; ++i) {
        u32 a[kPlanes][4];
        UNROLL for (int plane = 0; plane < kPlanes; ++plane)
            load_matrices(a[plane], windows[i] + place + plane * p.a.plane_pitch);
        UNROLL for (int j = 0; j < kColumnTiles; ++j) multiply_add(sums[i][j], a, b.tiles[j]);
      }
    }
  };
  const auto write = [&](int stage, const Sums& sums) {
    const StagedSums staged{shared_start() + stage * p.stage_pitch};
    list_rows(p, finishing.origin(p), tables);
    finishing.advance(p);
    __syncthreads();
    constexpr bool kCollectsCopies = kPass == Pass::backward_data && kPaddingMode != PaddingMode::zeros;
    if (__syncthreads_or(staged.fill(warp, sums)) || kCollectsCopies) {
      if constexpr (!kIsQuantised) staged.correct_all(p, tables);
      __syncthreads();
    }
    staged.store(p, chain, tables);
  };

  if constexpr (kHasOneChunk) {
    // The pipeline runs over the boxes.
    run_pipeline(
        boxes_of(p, split),
        [&](int box) {
          if (box > 0) loading.advance(p);
          loader.list_lines(box, loading.origin(p), kThreads - 1 - threadIdx.x);
        },
        [&](int box, int stage) {
          loader.load(shared_start() + stage * p.stage_pitch, box, loading.origin(p).at[2], 0);
        },
        [&](int stage) {
          WeightStream weights(own_weights + warp.lane);
          Sums sums = {};
          multiply(stage, weights, sums);
          write(stage, sums);
        });
  } else {
#pragma unroll 1
    for (int boxes = boxes_of(p, split); boxes > 0; --boxes) {
      WeightStream weights(own_weights + warp.lane);
      Sums sums = {};
      loader.list_lines(0, finishing.origin(p), threadIdx.x);
      run_pipeline(
          chunks, [](int) {},
          [&](int chunk, int stage) {
            loader.load(shared_start() + stage * p.stage_pitch, 0, finishing.origin(p).at[2], chunk);
          },
          [&](int stage) { multiply(stage, weights, sums); });
      write(0, sums);
    }
  }
}
