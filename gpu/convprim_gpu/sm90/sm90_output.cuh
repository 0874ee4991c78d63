// Where a tile of cuda:sm90's forward and backward-data lies in the output, and how it gets there.
#pragma once

#include "convprim_gpu/sm90/sm90_columns.cuh"

struct Tile {
  int first_pixel, group, first_channel;  // the channel counts within the group
  int phase[3] = {};

  __device__ Tile(const Sm90Params& p, int index) {
    UNROLL for (int i = 2; kHasPhases && i >= 0; --i) phase[i] = peel(index, p.axes[i].phases);
    first_channel = peel(index, p.column_tiles) * kTileColumns;
    group = peel(index, p.groups);
    first_pixel = index * p.tile_pixels;
  }
  __device__ const Sm90Taps& taps(const Sm90Params& p, int axis) const { return p.axes[axis].taps[phase[axis]]; }
  __device__ int steps(const Sm90Params& p) const {
    return taps(p, 0).number * taps(p, 1).number * (taps(p, 2).number / kSlidingTaps) * own_chunks(p).count;
  }
};

// Phases differ in length, so a block may take all those of a tile in one turn.
template <class Body>
__device__ inline void for_each_tile(const Sm90Params& p, const Body& body) {
  const u32 run = kHasPhases ? p.tiles_per_turn : 1;
  for (u32 first = first_tile() * run; first < p.tiles; first += tile_step() * run) {
#pragma unroll 1
    for (u32 index = first; index < first + run; ++index) body(Tile(p, index));
  }
}

// Where one row of a tile lies in the output. A row beyond the edge is moved onto it, so that it can still be read.
struct OutPixel : Position<int> {
  bool exists;

  __device__ OutPixel(const Sm90Params& p, const Tile& tile, int pixel)
      : exists(pixel < p.pixels && (!kSlides || pixel - tile.first_pixel < p.tile_pixels)) {
    pixel = lesser(pixel, p.pixels - 1);
    if constexpr (kPlanar) {
      const auto place = PlanePlace::of(p, pixel);
      exists &= place.pixel < p.plane_pixels;
      pixel = place.sample * p.plane_pixels + lesser(place.pixel, p.plane_pixels - 1);
    }
    static_cast<Position&>(*this) = pixel_at(p, pixel);
    UNROLL for (int i = kHasPhases ? 0 : kSlides ? 2 : 3; i < 3; ++i) {
      const int place = at[i] * p.axes[i].out_step + tile.phase[i];
      exists &= place < p.axes[i].out_size;
      at[i] = lesser(place, p.axes[i].out_size - 1);
    }
  }
};

constexpr int kChunkColumns = chunk_columns(sizeof(Out), kTileColumns);

// Of which the first `count` exist.
template <class T>
__device__ inline void store_pair(Out* first, i64 step, bool at_once, int count, const T* values) {
  const Pack<Out, 2> pair{Out(values[0]), Out(values[1])};
  if (at_once && count > 0) *reinterpret_cast<Pack<Out, 2>*>(first) = pair;
  UNROLL for (int i = 0; i < 2; ++i) {
    if (!at_once && i < count) first[i * step] = pair.at[i];
  }
}

// A thread's sums in some columns of one slab.
struct Chunk {
  static constexpr int kValues = kChunkColumns / 2, kBlocks = kChunkColumns / 8;
  const Sm90Params& p;
  const Tile& tile;
  int first_pixel, first_channel;

  __device__ OutPixel pixel(int half) const { return {p, tile, first_pixel + row_in_slab() + 8 * half}; }
  __device__ int channel(int block) const { return first_channel + column_in_block() + 8 * block; }

  template <class T>
  __device__ T* group_start(const DeviceTensor& tensor) const {
    return reinterpret_cast<T*>(tensor.data) + i64(tile.group) * p.columns * tensor.stride[1];
  }

  // Sums beyond the output's edge are given the last element's operand, and are never stored.
  template <class T, bool kByPixel, class Body>
  __device__ void for_each(const DeviceTensor& operand, const Body& body) const {
    UNROLL for (int half = 0; half < (kByPixel ? 2 : 1); ++half) {
      const T* values = group_start<const T>(operand) + (kByPixel ? pixel(half).offset_in(operand) : 0);
      Pack<T, 2> pairs[kBlocks];
      if (operand.takes_vectors && first_channel + kChunkColumns <= p.columns) {
        UNROLL for (int block = 0; block < kBlocks; ++block) {
          pairs[block] = *reinterpret_cast<const Pack<T, 2>*>(values + channel(0) + 8 * block);
        }
      } else {
        UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
          pairs[i / 2].at[i % 2] = values[lesser(channel(i / 2) + i % 2, p.columns - 1) * operand.stride[1]];
        }
      }
      UNROLL for (int i = 0; i < kValues; ++i) {
        if (!kByPixel || i / 2 % 2 == half) body(i, pairs[i / 4].at[i % 2]);
      }
    }
  }

  template <class T>
  __device__ void store_by_element(const Pack<T, kValues>& results) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const OutPixel place = pixel(half);
      Out* values = group_start<Out>(p.out) + place.offset_in(p.out);
      UNROLL for (int block = 0; block < kBlocks; ++block) {
        const int columns = place.exists ? p.columns - channel(block) : 0;
        store_pair(values + channel(block) * p.out.stride[1], p.out.stride[1], p.out.takes_vectors, columns,
                   results.at + block * 4 + half * 2);
      }
    }
  }
};

// Puts a chunk into shared memory, from where it leaves in whole lines.
template <class Stored>
struct Outbox {
  static constexpr int kLineBytes = kChunkColumns * sizeof(Stored), kLinePieces = kLineBytes / 16;
  static constexpr int kLinesPerLane = kLinePieces / 2;
  SharedLayout shared;
  int consumer, turn = 0;
  i64 line_offsets[kLinesPerLane];

  __device__ static int line(int i) {
    return threadIdx.x % kWarpgroup / 32 * 16 + i * (32 / kLinePieces) + threadIdx.x % 32 / kLinePieces;
  }

  template <class T>
  __device__ static void fill(u32 buffer, const Pack<T, Chunk::kValues>& results) {
    if constexpr (sizeof(Stored) == 2) {
      const int thread = threadIdx.x % kWarpgroup;
      UNROLL for (int square = 0; square < Chunk::kValues / 8; ++square) {
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          pairs[i] = round_pair(Stored{}, results.at[square * 8 + 2 * i], results.at[square * 8 + 2 * i + 1]);
        }
        store_matrices(swizzled<kLineBytes>(buffer, thread / 32 * 16 + thread % 16, square * 2 + thread % 32 / 16),
                       pairs);
      }
    } else {
      UNROLL for (int pair = 0; pair < Chunk::kValues / 2; ++pair) {
        const int byte = (pair / 2 * 8 + column_in_block()) * sizeof(Stored);
        store_shared(swizzled<kLineBytes>(buffer, row_in_slab() + pair % 2 * 8, byte / 16) + byte % 16,
                     reinterpret_cast<const Pack<T, 2>*>(results.at)[pair]);
      }
    }
  }

  // Two buffers alternate, so that one can be filled while TMA reads the other. A warp sends the lines that are its
  // own.
  template <class Results>
  __device__ void send_by_tma(const Results& results, const Chunk& chunk, const TensorMap& out) {
    const int first_line = threadIdx.x % kWarpgroup / 32 * 16;
    const u32 buffer = shared.outbox(consumer, turn ^= 1);
    if (sends()) tma::wait_for_store_reads<1>();
    __syncwarp();
    fill(buffer, results);
    fence_for_tma();
    __syncwarp();
    if (sends())
      tma::store(out, buffer + first_line * kLineBytes, chunk.first_channel, chunk.tile.group,
                 chunk.first_pixel + first_line);
  }
  __device__ static bool sends() { return threadIdx.x % 32 == 0; }

  // The pixels of a phase, or of sliding taps, are not evenly spaced, so each warp writes its own lines.
  template <class Results>
  __device__ void send_by_lines(const Results& results, const Chunk& chunk, bool starts_slab) {
    const Sm90Params& p = chunk.p;
    if (starts_slab) {
      const OutPixel place(p, chunk.tile, chunk.first_pixel + threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 16);
      const i64 offset = place.exists ? place.offset_in(p.out) : kNoOffset;
      UNROLL for (int i = 0; i < kLinesPerLane; ++i) line_offsets[i] = __shfl_sync(~0u, offset, line(i) % 16);
    }
    const u32 buffer = shared.outbox(consumer, 0);
    const int piece = threadIdx.x % kLinePieces, channel = chunk.first_channel + piece * (16 / sizeof(Stored));
    __syncwarp();
    fill(buffer, results);
    __syncwarp();
    UNROLL for (int i = 0; i < kLinesPerLane; ++i) {
      const Piece values = load_shared<Piece>(swizzled<kLineBytes>(buffer, line(i), piece));
      Stored* target = chunk.group_start<Stored>(p.out) + line_offsets[i] + channel;
      if (line_offsets[i] != kNoOffset && channel < p.columns) *reinterpret_cast<Piece*>(target) = values;
    }
  }

  // Puts a chunk among its pixels' other channels, with no gaps between the pixels.
  template <class T>
  __device__ static void fill_run(u32 buffer, const Pack<T, Chunk::kValues>& results, const Chunk& chunk) {
    const int columns = chunk.p.columns, lane = threadIdx.x % 32;
    if constexpr (sizeof(Stored) == 2) {
      if (columns % 8 == 0) {
        const u32 row = buffer + (threadIdx.x % kWarpgroup / 32 * 16 + lane % 16) * columns * sizeof(Stored);
        UNROLL for (int square = 0; square < Chunk::kValues / 8; ++square) {
          const int channel = chunk.first_channel + 16 * square;
          if (channel >= columns) return;
          const bool is_whole = channel + 8 < columns;  // or else its left half is stored twice
          u32 pairs[4];
          UNROLL for (int i = 0; i < 4; ++i) {
            pairs[i] = round_pair(Stored{}, results.at[square * 8 + 2 * i], results.at[square * 8 + 2 * i + 1]);
            if (i >= 2 && !is_whole) pairs[i] = pairs[i - 2];
          }
          store_matrices(row + (channel + is_whole * (lane / 16 * 8)) * sizeof(Stored), pairs);
        }
        return;
      }
    }
    const auto fill = [&](bool in_pairs) {
      UNROLL for (int pair = 0; pair < Chunk::kValues / 2; ++pair) {
        const int channel = chunk.channel(pair / 2), row = row_in_slab() + pair % 2 * 8;
        store_pair(static_cast<Stored*>(__cvta_shared_to_generic(buffer)) + row * columns + channel, 1, in_pairs,
                   columns - channel, results.at + 2 * pair);
      }
    };
    columns % 2 ? fill(false) : fill(true);
  }

  // A tile has all of its pixels' channels, so a warp's 16 pixels are one aligned run, however odd the channels are.
  template <class Results>
  __device__ void send_by_runs(const Results& results, const Chunk& chunk) const {
    const Sm90Params& p = chunk.p;
    const u32 buffer = shared.outbox(consumer, 0);
    if (chunk.first_channel == 0) {
      if (sends()) tma::wait_for_store_reads<0>();
      __syncwarp();
    }
    fill_run(buffer, results, chunk);
    if (chunk.first_channel + kChunkColumns < p.columns) return;

    const int first_row = threadIdx.x % kWarpgroup / 32 * 16, pixel_bytes = p.columns * sizeof(Stored);
    const int bytes = max(0, lesser(16, p.pixels - chunk.first_pixel - first_row)) * pixel_bytes, whole = bytes & -16;
    const u32 from = buffer + first_row * pixel_bytes;
    char* const to = p.out.data + i64(chunk.first_pixel + first_row) * pixel_bytes;
    fence_for_tma();
    __syncwarp();
    if (sends() && whole) tma::store_bytes(to, from, whole);
    if (const int last = whole + threadIdx.x % 32; last < bytes)
      to[last] = *static_cast<const char*>(__cvta_shared_to_generic(from + last));
  }

  // For channels first. A run of pixels exists as a whole or not at all.
  template <class Results>
  __device__ void send_by_planes(const Results& results, const Chunk& chunk, bool starts_slab) {
    const Sm90Params& p = chunk.p;
    const ColumnLines<Stored, kChunkColumns> lines{shared.outbox(consumer, turn ^= 1)};
    i64& offset = line_offsets[0];
    if (starts_slab) {
      const OutPixel place(p, chunk.tile, chunk.first_pixel + lines.own_row(p.out_run));
      offset = place.exists ? place.offset_in(p.out) : kNoOffset;
    }
    lines.fill(results.at, consumer);
    Stored* const to = chunk.group_start<Stored>(p.out) + chunk.first_channel * p.out.stride[1] + offset;
    lines.send_runs_of(p.out_run, to, p.out.stride[1], offset == kNoOffset ? 0 : p.columns - chunk.first_channel);
  }
};
