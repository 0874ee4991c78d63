// Fetching from memory while the microkernel works.
#pragma once

#include "convprim_cpu/micro/tiles.h"
#include "convprim_cpu/tasks/patch.h"

namespace convprim::CP_ISA {

// The patches that the next box will copy, one after the other.
class NextPatches {
 public:
  Ahead ahead{};

  // A patch that is nothing like one run of memory is left to the copy.
  void add(const Tensor& image, const Patch& patch, Range channels) {
    Site first{{patch.samples.first, channels.first}}, last{{patch.samples.end() - 1, channels.end() - 1}};
    for (int i = 0; i < 3; ++i)
      first.at[kDepth + i] = patch.axes[i].first, last.at[kDepth + i] = patch.axes[i].first + patch.axes[i].length - 1;
    const int64_t start = first.offset_in(image), size = size_of(image.dtype);
    const int64_t extent = last.offset_in(image) - start;
    if (extent <= 0 || extent > 2 * patch.pixels() * channels.count) return;
    runs_[count_++] = {reinterpret_cast<intptr_t>(image.data) + start * size, extent * size};
  }
  void pace_over(int64_t steps) { ahead = fetching(nullptr, runs_[0].count + runs_[1].count, steps), move_on(); }
  // After each tile.
  void move_on() {
    if (reinterpret_cast<intptr_t>(ahead.next) < end_) return;
    if (next_ == count_) return void(ahead = {reinterpret_cast<const char*>(this), 0});
    ahead.next = reinterpret_cast<const char*>(runs_[next_].first), end_ = runs_[next_++].end();
  }

 private:
  Range runs_[2] = {};
  int count_ = 0, next_ = 0;
  intptr_t end_ = 0;
};

constexpr int kMostInnerPanels = 64;  // that take turns

// Where a tile's panels take turns, memory is touched in too odd an order for the processor to follow. So each turn
// asks for a share of what a later tile will be the first to touch. Such a burst of requests holds the tile's loads up,
// so the microkernel's steps can fetch the longest stream instead.
class NextTiles {
 public:
  static constexpr int kRowsAhead = 2 * kTileRows;

  // A tile starts at `base` plus its first row's offset in the target or the source, in values of `value_bytes`.
  void add(const void* base, int64_t Row::* offset, int64_t value_bytes, int64_t tile_values, int64_t turns) {
    const int64_t lines = ceil_div(tile_values * value_bytes, kLineBytes * turns);
    const char* start = static_cast<const char*>(base);
    streams_[count_++] = {.base = start, .next = nullptr, .offset = offset, .value_bytes = value_bytes, .lines = lines};
  }
  // Leaves the longest stream to the `steps` of each turn.
  void pace_over(int64_t steps) {
    for (int i = 0; i < count_; ++i) paced_ = paced_ < 0 || streams_[i].lines > streams_[paced_].lines ? i : paced_;
    if (count_) pace_ = fetching(nullptr, streams_[paced_].lines * kLineBytes, steps).step;
  }
  void aim_at(const Row& row, Ahead& ahead) {
    for (Stream* own = streams_; own < streams_ + count_; ++own)
      own->next = own->base + row.*own->offset * own->value_bytes;
    if (paced_ >= 0) ahead = {streams_[paced_].next, pace_};
  }
  void take_turn() {
    constexpr int64_t kMostLines = 64;
    for (int i = 0; i < count_; ++i) {
      const char* next = streams_[i].next;
      for (int64_t left = i == paced_ ? 0 : lesser(streams_[i].lines, kMostLines); left > 0; --left, next += kLineBytes)
        __builtin_prefetch(next, 0, 2);
      streams_[i].next = next;
    }
  }

 private:
  struct Stream {
    const char *base, *next;
    int64_t Row::* offset;
    int64_t value_bytes, lines;
  };
  Stream streams_[4];
  int count_ = 0, paced_ = -1;
  int64_t pace_ = 0;
};

}  // namespace convprim::CP_ISA
