// Transposes a slab's sums in an outbox, so that each column's rows leave together: a channel's pixels with the
// channels first, or a filter's channels in backward-weights. A consumer's two outboxes must take turns.
#pragma once

#include "convprim_gpu/sm90/sm90_pipeline.cuh"

template <class Stored, int kColumns>
struct ColumnLines {
  static constexpr int kLineBytes = kSlabRows * sizeof(Stored);
  u32 buffer;

  __device__ u32 place_of(int column, int row) const {
    const int shift = sizeof(Stored) == 1 ? column / 2 % 4 : column % 8;  // spreads a warp over the banks
    return buffer + column * kLineBytes + (row * sizeof(Stored) ^ shift * kPieceBytes);
  }

  template <class T>
  __device__ void fill(const T* sums, int consumer) const {
    const int thread = threadIdx.x % kWarpgroup;
    UNROLL for (int i = 0; i < kColumns / 2; i += sizeof(Stored) == 2 ? 8 : 1) {
      if constexpr (sizeof(Stored) == 2) {
        u32 pairs[4];
        UNROLL for (int j = 0; j < 4; ++j) pairs[j] = round_pair(Stored{}, sums[i + 2 * j], sums[i + 2 * j + 1]);
        const int column = 2 * i + thread / 16 % 2 * 8 + thread % 8;
        store_matrices<true>(place_of(column, thread / 32 * 16 + thread / 8 % 2 * 8), pairs);
      } else {
        store_shared(place_of(i / 4 * 8 + column_in_block() + i % 2, row_in_slab() + i / 2 % 2 * 8), Stored(sums[i]));
      }
    }
    // One barrier serves, since a buffer's readers have passed the next one before it is filled again.
    sync_warpgroup(1 + consumer);
  }

  // Where each thread sends `run` adjacent rows, the first of its own.
  __device__ static int own_row(int run) { return threadIdx.x * run % kSlabRows; }

  // `to` is where the thread's own row of the first column goes.
  template <int kRun>
  __device__ void send(Stored* to, i64 pitch, int columns) const {
    using Run = Pack<Stored, kRun>;
    constexpr int kLanes = kSlabRows / kRun, kColumnsAtOnce = kWarpgroup / kLanes;
    const int own_column = threadIdx.x % kWarpgroup / kLanes;
    to += own_column * pitch;
    UNROLL for (int i = 0; i < kColumns; i += kColumnsAtOnce, to += kColumnsAtOnce * pitch) {
      const Run run = load_shared<Run>(place_of(own_column + i, own_row(kRun)));
      if (own_column + i < columns) *reinterpret_cast<Run*>(to) = run;
    }
  }

  // The same for any power of two up to kLongest.
  template <int kLongest = kPieceBytes / sizeof(Stored)>
  __device__ void send_runs_of(int run, Stored* to, i64 pitch, int columns) const {
    if constexpr (kLongest > 1) {
      if (run < kLongest) return send_runs_of<kLongest / 2>(run, to, pitch, columns);
    }
    send<kLongest>(to, pitch, columns);
  }
};
