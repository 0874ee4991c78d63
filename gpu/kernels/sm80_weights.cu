// cuda:sm80's backward-weights: rows are the pieces of a chunk, columns are channels of y, and depth is the pixels of a
// run of boxes. Each run, and each of its kDepthWarps, makes one part for weights_reduce. Also given by gpu/sources.py:
// kVectors and kYVectors.
#include "sm80_product.cuh"
#include "weights_reduce.cuh"

namespace convprim {

constexpr int kRows = 16 * kRowTiles * kRowWarps;

// Where a pixel of the box lies in the two patches. One beyond y's edge reads the stage's piece of zeros instead, since
// its window may hold an Inf.
struct alignas(8) PixelPlaces {
  unsigned short x, y;
  int exists;
};

// A row's weight within a filter, and its group within the bundle, which is -1 if the row stands for nothing.
struct alignas(8) RowWeight {
  int cell, group;
};

SM80_KERNEL sm80_gemm(const __grid_constant__ Sm80Params p) {
  const Warp warp;
  i64 split = blockIdx.x;
  const i64 first_column = peel(split, p.column_tiles) * kColumns;
  const int first_piece = peel(split, p.row_tiles) * (kRows / kPieceValues), chunk = peel(split, p.chunks);
  i64 first_bundle = first_column;
  const int y_chunk = peel(first_bundle, p.bundle_columns) / kColumns;
  const i64 first_box = split * p.box_count / p.splits;

  // A stage is the patch of x, then that of y.
  const PatchLoader<A, kVectors, true> x{p.a, p.plain, reinterpret_cast<Line*>(shared_pieces + p.tables)};
  const PatchLoader<B, kYVectors, false> y{p.y, p.plain, x.lines + p.a.lines};
  const int pixels = 16 * p.chunk_steps.divisor, y_start = kPlanes * p.a.plane_pitch;
  PixelPlaces* pixel_places = reinterpret_cast<PixelPlaces*>(y.lines + p.y.lines);
  // The last piece of each plane is zeros.
  if (threadIdx.x < kStages * kPlanes) {
    Piece* stage = shared_pieces + threadIdx.x / kPlanes * p.stage_pitch;
    const int planes = threadIdx.x % kPlanes + 1;
    stage[planes * p.a.plane_pitch - 1] = stage[y_start + planes * p.y.plane_pitch - 1] = Piece{};
  }

  int piece_places[kRowTiles];
  int* listed = reinterpret_cast<int*>(pixel_places + kStages * pixels);
#pragma unroll 1
  for (int index = threadIdx.x; index < kRows / kPieceValues; index += kThreads) {
    const DepthPiece piece(p, first_piece + index);
    listed[index] = piece.exists ? piece.place(p) : 0;
  }
  __syncthreads();
  UNROLL for (int i = 0; i < kRowTiles; ++i) {
    piece_places[i] = bundle_place(p, warp) + listed[(warp.row * kRowTiles + i) * 2 + warp.lane / 8 % 2];
  }

  float sums[kRowTiles][kColumnTiles][4] = {};
  run_pipeline((split + 1) * p.box_count / p.splits - first_box,
               [&](int step, int stage) {
                 const Position<int> origin = box_origin(p, first_box + step);
                 x.list_lines(origin);
                 y.list_lines(origin);
                 __syncthreads();
                 x.load(shared_pieces + stage * p.stage_pitch, origin.at[2], first_bundle, chunk);
                 y.load(shared_pieces + stage * p.stage_pitch + y_start, origin.at[2], first_bundle, y_chunk);
#pragma unroll 1
                 for (int index = threadIdx.x; index < pixels; index += kThreads) {
                   const Position<int> pixel = pixel_in_box(p, index);
                   bool exists = pixel.lead < p.box_samples && origin.lead + pixel.lead < p.plain.batch;
                   UNROLL for (int i = 0; i < 3; ++i) exists &= origin.at[i] + pixel.at[i] < p.bands[i].out_size;
                   const unsigned short in_x = exists ? place_in(p.a, pixel) : p.a.plane_pitch - 1;
                   const unsigned short in_y = exists ? place_in(p.y, pixel) : p.y.plane_pitch - 1;
                   pixel_places[stage * pixels + index] = {in_x, in_y, exists};
                 }
               },
               [&](int stage) {
                 const Piece* x_patch = shared_pieces + stage * p.stage_pitch;
#pragma unroll 1
                 for (int first = warp.depth * 16; first < pixels; first += kDepthWarps * 16) {
                   const PixelPlaces* places = pixel_places + stage * pixels + first;
                   const PixelPlaces of_x = places[warp.lane % 8 + warp.lane / 16 * 8], of_y = places[warp.lane % 16];
                   u32 b[kColumnTiles][kPlanes][2];
                   UNROLL for (int j = 0; j < kColumnTiles; ++j) {
                     const Piece* row = x_patch + y_start + of_y.y +
                                        of_y.exists * ((warp.column * kColumnTiles + j) * p.y.piece_pitch);
                     UNROLL for (int plane = 0; plane < kPlanes; ++plane)
                         load_transposed(b[j][plane], row + plane * p.y.plane_pitch);
                   }
                   UNROLL for (int i = 0; i < kRowTiles; ++i) {
                     const Piece* row = x_patch + of_x.x + of_x.exists * piece_places[i];
                     u32 a[kPlanes][4];
                     UNROLL for (int plane = 0; plane < kPlanes; ++plane)
                         load_transposed(a[plane], row + plane * p.a.plane_pitch);
                     UNROLL for (int j = 0; j < kColumnTiles; ++j) multiply_add(sums[i][j], a, b[j]);
                   }
                 }
               });

  __syncthreads();
  RowWeight* row_weights = reinterpret_cast<RowWeight*>(shared_pieces);
  const int channels = p.plain.x_channels, rows = p.plain.axes[1].taps, columns = p.plain.axes[2].taps;
#pragma unroll 1
  for (int row = threadIdx.x; row < kRows; row += kThreads) {
    const DepthValue depth(p, chunk, DepthPiece(p, first_piece + row / kPieceValues), row % kPieceValues);
    const int tap = (depth.tap[0] * rows + depth.tap[1]) * columns + depth.tap[2];
    row_weights[row] = {tap * channels + depth.channel % channels, depth.exists ? depth.channel / channels : -1};
  }
  __syncthreads();
  float* part = p.partials + (split * kDepthWarps + warp.depth) * p.part_pitch;
  UNROLL for (int j = 0; j < 2 * kColumnTiles; ++j) {
    const Column column(p, first_column + warp.column * kWarpColumns + j / 2 * 8 + warp.lane % 4 * 2 + j % 2);
    if (!column.exists) continue;
    i64 group = column.channel - column.bundle * p.bundle_outputs.divisor;
    peel(group, p.group_outputs);
    float* filter = part + column.channel * p.filter_size;
    UNROLL for (int i = 0; i < 2 * kRowTiles; ++i) {
      const RowWeight weight = row_weights[warp.row * kRowTiles * 16 + i * 8 + warp.lane / 4];
      if (weight.group == int(group)) filter[weight.cell] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
  }
}

}  // namespace convprim
