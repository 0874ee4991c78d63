// cuda:sm90's backward-weights. Rows are boxes of x's channels at one tap, columns are channels of y, and
// depth is pixels. Splits of the depth go to scratch for weights_reduce. Also given by builder.py: kIsSplit.
#include "convprim_gpu/common/epilogue.cuh"
#include "convprim_gpu/reductions/weights_reduce.cuh"
#include "convprim_gpu/sm90/sm90_columns.cuh"
#include "convprim_gpu/sm90/sm90_copies.cuh"

constexpr int kBoxChannels = kWholeLineBytes / sizeof(A), kSlabBoxes = kSlabRows / kBoxChannels;
constexpr int kColumnBoxes = kTileColumns / kBoxChannels;
// A stage takes several loads, so they are shared out: a producer has a slab of x, as many boxes of y, or both.
constexpr int kColumnSlabs = (kColumnBoxes + kSlabBoxes - 1) / kSlabBoxes;
constexpr int kLoadedSlabs = kTileSlabs / kSlidingTaps, kXBoxBytes = kSlides ? kConsumerBytes : kBoxBytes;
constexpr int kProducers = kLoadedSlabs > kColumnSlabs ? kLoadedSlabs : kColumnSlabs;
constexpr bool kLoadsLimbs = kLimbs > 0 && !kSplitsB;  // which split_ahead has made of y
static_assert(kProducers <= kWarpgroup / 32);
static_assert(kCopiedBoxBytes == kBoxBytes);
static_assert(!kPaired || !(kLimbs || kPlanar || kCopies));

struct Tile {
  int first_box, first_column, group, split;
  Span steps;

  __device__ Tile(const Sm90Params& p, int index) {
    // The tiles that would leave most of the last wave idle are split further.
    int piece = index - p.first_tail_tile;
    const bool is_tail = piece >= 0;
    if (is_tail) index = p.first_tail_tile + peel(piece, p.tail_tiles);
    // Neighbouring blocks share more of their loads if the shorter side runs fastest.
    const bool by_column = p.column_tiles.divisor <= p.row_tiles.divisor;
    const int near = peel(index, by_column ? p.column_tiles : p.row_tiles);
    const int far = peel(index, by_column ? p.row_tiles : p.column_tiles);
    first_column = (by_column ? near : far) * kTileColumns;
    first_box = ((by_column ? far : near) * kPairBlocks + own_half()) * kLoadedSlabs * kSlabBoxes;
    group = peel(index, p.groups);
    split = index;
    steps = Span{0, (p.pixels + kStageDepth - 1) / kStageDepth}.share(own_share(), kShares);
    if (kIsSplit) steps = steps.share(split, p.splits);
    if (kIsSplit && is_tail) steps = steps.share(piece, p.tail_splits), split += piece;
  }
};

__device__ inline u32 y_boxes_of(const Ring& ring) {
  return kSplitsB ? ring.shared.unsplit_b(ring.stage) : ring.shared.b(ring.stage);
}

__device__ inline void produce(const Sm90Params& p, const TensorMap& x, const TensorMap& y, Ring& ring, int producer) {
  const int first_box = producer * kSlabBoxes, x_boxes = producer < kLoadedSlabs ? kSlabBoxes : 0;
  const int y_boxes = producer < kColumnSlabs ? lesser(kSlabBoxes, kColumnBoxes) : 0;
  const bool loads_y = producer % kPairBlocks == own_half();  // or else the other block of the pair does
  for (int index = first_tile(); index < p.tiles; index += tile_step()) {
    const Tile tile(p, index);
    int x_channels[kSlabBoxes], y_channels[kSlabBoxes];
    unsigned short offsets[kSlabBoxes][3];
    UNROLL for (int box = 0; box < kSlabBoxes; ++box) {
      // A box past the last is a copy of it, and is never stored.
      const int y_box = lesser(tile.first_column / kBoxChannels + first_box + box, (p.columns - 1) / kBoxChannels);
      y_channels[box] = tile.group * p.columns + y_box * kBoxChannels;
      i64 tap_index =
          lesser<int>(tile.first_box + first_box + box, p.tap_count / kSlidingTaps * p.channel_chunks.divisor - 1);
      x_channels[box] = tile.group * p.a_channels + peel(tap_index, p.channel_chunks) * kBoxChannels;
      const Position<int> tap = tap_at(p, tap_index * kSlidingTaps);
      UNROLL for (int i = 0; i < 3; ++i) offsets[box][i] = tap.at[i] * p.axes[i].offset_step;
    }
#pragma unroll 1
    for (int step = tile.steps.first; step < tile.steps.first + tile.steps.count; ++step, ring.advance()) {
      const Position<int> pixel = pixel_at(p, step * kStageDepth);
      int corner[3];
      UNROLL for (int i = 0; i < 3; ++i) corner[i] = corner_of(p.axes[i], pixel.at[i]);
      const Barrier filled =
          ring.claim(x_boxes * kXBoxBytes + (kLoadsLimbs && y_boxes ? kPlanes : y_boxes) * kBoxBytes);
      const u32 a = ring.shared.a(ring.stage), b = y_boxes_of(ring);
      const auto load = [&](u32 box, const TensorMap& image, bool is_matrix, int channel, const int (&window)[3],
                            const unsigned short (&tap)[3], auto multicasts) {
        if constexpr (kPlanar) {
          const auto place = PlanePlace::of(p, step * kStageDepth);
          tma::load(box, image, filled, place.pixel, channel, place.sample);
        } else if (is_matrix) {
          tma::load<multicasts.kAt>(box, image, filled, channel, 0, step * kStageDepth);
        } else {
          tma::load_im2col<kSpatialAxes, multicasts.kAt>(box, image, filled, channel, pixel.lead, window, tap);
        }
      };
      UNROLL for (int box = 0; box < kSlabBoxes; ++box) {
        if (box < x_boxes)
          load(a + (first_box + box) * kXBoxBytes, x, p.a_is_matrix, x_channels[box], corner, offsets[box], Index<0>{});
        if (box < y_boxes && loads_y && !kLoadsLimbs) {
          load(b + (first_box + box) * kBoxBytes, y, p.b_is_matrix, y_channels[box], pixel.at, {0, 0, 0},
               Index<kPaired>{});
        }
      }
      UNROLL for (int plane = 0; kLoadsLimbs && y_boxes && plane < kPlanes; ++plane) {
        tma::load(ring.shared.b(ring.stage, plane) + producer * kBoxBytes, y, filled, y_channels[0], plane,
                  step * kStageDepth);
      }
    }
  }
}

__device__ inline void produce_by_copies(const Sm90Params& p, Ring& ring) {
  for (int index = first_tile(); index < p.tiles; index += tile_step()) {
    const Tile tile(p, index);
#pragma unroll 1
    for (int step = tile.steps.first; step < tile.steps.first + tile.steps.count; ++step, ring.advance()) {
      const auto copy = [&](u32 first_box, int boxes, const DeviceTensor& image, int first_channel, int channels) {
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          const int channel = first_channel + box * kBoxChannels;
          if (channel < channels)
            copy_box(p, first_box + box * kBoxBytes, image, step * kStageDepth, channel, channels);
        }
      };
      ring.wait_until_free();
      copy(ring.shared.a(ring.stage), kTileSlabs * kSlabBoxes, p.plain.x, tile.first_box * kBoxChannels, p.a_channels);
      copy(y_boxes_of(ring), kColumnBoxes, p.plain.y, tile.first_column, p.columns);
      ring.shared.filled(ring.stage).arrive_after_copies();
    }
  }
}

using Octet = Pack<float, kPieceValues>;

// Writes [pixel][limb][channel], eight channels to each thread. It pays where many tiles read the same y.
extern "C" __global__ void split_ahead(const __grid_constant__ Sm90Params p) {
  i64 pixel = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int octet = peel(pixel, p.y_octets);
  if (!kLoadsLimbs || pixel >= p.pixels) return;
  Octet values;
  const auto keep = [&](int i, float value) { values.at[i] = value; };
  PixelChannels<int, kPieceValues>{pixel_at(p, pixel), octet * kPieceValues}.for_each<float, true>(p.plain.y, keep);
  const Operands limbs(values);
  UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
    static_cast<Piece*>(p.y_limbs)[(pixel * kPlanes + plane) * p.y_octets.divisor + octet] = limbs.planes[plane];
  }
}

// A lane takes one line of each box, and a warp eight values along it.
__device__ inline void split_y(const Sm90Params& p, Ring& ring) {
  const int line = threadIdx.x % 32, octet = threadIdx.x % kWarpgroup / 32;
  for (int index = first_tile(); index < p.tiles; index += tile_step()) {
#pragma unroll 1
    for (int steps = Tile(p, index).steps.count; steps > 0; --steps, ring.advance()) {
      ring.shared.filled(ring.stage).wait(ring.parity);
      Pack<float, 4> values[kColumnBoxes][2];
      UNROLL for (int i = 0; i < 2 * kColumnBoxes; ++i) {
        const u32 box = ring.shared.unsplit_b(ring.stage) + i / 2 * kBoxBytes;
        values[i / 2][i % 2] = load_shared<Pack<float, 4>>(swizzled<128>(box, line, 2 * octet + i % 2));
      }
      UNROLL for (int box = 0; box < kColumnBoxes; ++box) {
        const Operands limbs(reinterpret_cast<const Octet&>(values[box]));
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          const u32 tile = ring.shared.b(ring.stage, plane);
          store_shared(kPlanar ? swizzled<kBLineBytes>(tile, box * kBoxChannels + line, octet)
                               : swizzled<kBLineBytes>(tile + box / 2 * kBoxBytes, line, box % 2 * 4 + octet),
                       limbs.planes[plane]);
        }
      }
      fence_for_tma();
      __syncwarp();
      if (line == 0) ring.shared.split(ring.stage).arrive();
    }
  }
}

// With limbs, a thread's two rows are adjacent channels, which lets it read pairs without bank conflicts.
constexpr int kRowGap = kLimbs ? 1 : 8;
__device__ inline int first_row() { return kLimbs ? threadIdx.x % kWarpgroup / 4 * 2 : row_in_slab(); }

__device__ inline Pack<float, 8> read_pairs(u32 slab, int instruction) {
  const int channel = first_row() % kBoxChannels;
  const u32 box = slab + first_row() / kBoxChannels * kBoxBytes + channel % 4 * 4;
  Pack<float, 8> pairs;
  UNROLL for (int i = 0; i < 4; ++i) {
    const int pixel = instruction * kInstructionDepth + column_in_block() + i / 2 * 8;
    const u32 two_pixels = swizzled<128>(slab, first_row() + i % 2, pixel / 4) + pixel % 4 * sizeof(float);
    const u32 two_channels = swizzled<128>(box, pixel + i % 2, channel / 4);
    const auto two = load_shared<Pack<float, 2>>(kPlanar ? two_pixels : two_channels);
    UNROLL for (int j = 0; j < 2; ++j) pairs.at[kPlanar ? 2 * i + j : i / 2 * 4 + j * 2 + i % 2] = two.at[j];
  }
  return pairs;
}

// Each filter's channels leave in whole lines.
template <class Stored>
__device__ inline void store_by_lines(const SharedLayout& shared, int consumer, int& turn, Stored* first, i64 pitch,
                                      int channels, int filters, const float (&sums)[kTileColumns / 2]) {
  constexpr int kRun = kPieceBytes / sizeof(Stored), kFilters = kWholeLineBytes / sizeof(Stored);
  UNROLL for (int chunk = 0; chunk < kTileColumns; chunk += kFilters, first += kFilters * pitch) {
    if (chunk >= filters) break;
    const ColumnLines<Stored, kFilters> lines{shared.outbox(consumer, turn ^= 1)};
    const int channel = lines.own_row(kRun);
    lines.fill(sums + chunk / 2, consumer);
    lines.template send<kRun>(first + channel, pitch, channel < channels ? filters - chunk : 0);
  }
}

// In a cluster a warp finishes alone. It transposes its 16 channels of each filter, and four lanes write that sector.
template <class Stored = Out>
__device__ inline void store_by_sectors(const Sm90Params& p, i64 corner, int first_channel, int columns,
                                        const float (&sums)[kTileColumns / 2]) {
  if constexpr (sizeof(Stored) == 2) {
    const DeviceTensor& out = p.plain.weights;
    const bool takes_lower = threadIdx.x % 2;
    const int column = threadIdx.x % 32 / 4, channel = first_channel + takes_lower * 8 + threadIdx.x % 4 / 2 * 4;
    Stored* to = reinterpret_cast<Stored*>(out.data) + corner + column * out.stride[0] + channel;
    UNROLL for (int block = 0; block < kTileColumns / 8; ++block, to += 8 * out.stride[0]) {
      if (block % 4 == 0 && block * 8 >= columns) return;
      const u32 upper = transposed(round_pair(Stored{}, sums[4 * block], sums[4 * block + 1]));
      const u32 lower = transposed(round_pair(Stored{}, sums[4 * block + 2], sums[4 * block + 3]));
      const u32 other = __shfl_xor_sync(~0u, takes_lower ? upper : lower, 1);
      if (block * 8 + column < columns && channel < p.a_channels)
        *reinterpret_cast<Pack<u32, 2>*>(to) = {takes_lower ? other : upper, takes_lower ? lower : other};
    }
  }
}

template <class Sums>
__device__ inline void consume(const Sm90Params& p, Ring& ring, int consumer) {
  const DeviceTensor& out = p.plain.weights;
  const i64 filter_size = i64(p.tap_count) * p.a_channels;
  int turn = 0;
  for (int index = first_tile(); index < p.tiles; index += tile_step()) {
    const Tile tile(p, index);
    Sums sums;
    if constexpr (kLimbs > 0) {
      multiply_limbs(ring, consumer, tile.steps.count, sums, [](u32 slab, int k) { return read_pairs(slab, k); });
    } else {
      multiply_tiles(p, ring, consumer, tile.steps.count, sums, [](u32) {});
    }
    if (!gather_shares(ring.shared, consumer, sums)) return;
    const int own_row = kSlabsSlide ? column_in_block() : first_row();
    const int first_column = tile.first_column + (kSlabsSlide ? first_row() : column_in_block());
    const int columns = p.columns - first_column;
    const i64 first_filter = i64(tile.group) * p.columns + first_column;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      i64 tap = tile.first_box + (consumer * kSlabs + slab) / kSlidingTaps * kSlabBoxes + own_row / kBoxChannels;
      const int first_channel = peel(tap, p.channel_chunks) * kBoxChannels + own_row % kBoxChannels;
      if (kSlides) tap = tap * kSlidingTaps + slab;
      const auto for_each_sum = [&](const auto& store) {
        UNROLL for (int i = 0; i < kTileColumns / 2; ++i) {
          const int down = i / 2 % 2 * kRowGap, across = i / 4 * 8 + i % 2;
          if (!kSlabsSlide && i % 16 == 0 && i / 4 * 8 >= columns) break;
          const int row = kSlabsSlide ? across : down, column = kSlabsSlide ? down : across;
          if (first_channel + row < p.a_channels && column < columns) store(row, column, sums[slab][i]);
        }
      };
      if (tap >= p.tap_count) continue;
      if constexpr (kStore == Store::by_lines) {
        const i64 filter = first_filter - column_in_block();
        const int channel = first_channel - own_row;
        const auto store = [&](auto* first, i64 pitch) {
          store_by_lines(ring.shared, consumer, turn, first + filter * pitch + channel, pitch, p.a_channels - channel,
                         p.columns - tile.first_column, sums[slab]);
        };
        if constexpr (kIsSplit) {
          store(p.partials + tile.split * p.part_pitch + tap * p.a_channels, filter_size);
          continue;
        } else if (out.takes_vectors) {
          store(reinterpret_cast<Out*>(out.data) + tap_at(p, tap).spatial_offset_in(out), out.stride[0]);
          continue;
        }
      }
      if constexpr (kIsSplit) {
        float* first =
            p.partials + tile.split * p.part_pitch + first_filter * filter_size + tap * p.a_channels + first_channel;
        for_each_sum([&](int row, int column, float sum) { first[column * filter_size + row] = sum; });
      } else if (sizeof(Out) == 2 && out.takes_vectors) {
        const i64 corner = (first_filter - column_in_block()) * out.stride[0] + tap_at(p, tap).spatial_offset_in(out);
        store_by_sectors(p, corner, first_channel - threadIdx.x % 32 / 4, p.columns - tile.first_column, sums[slab]);
      } else {
        const i64 first =
            first_filter * out.stride[0] + first_channel * out.stride[1] + tap_at(p, tap).spatial_offset_in(out);
        for_each_sum([&](int row, int column, float sum) {
          store_gradient(out, p.accumulate, first + column * out.stride[0] + row * out.stride[1], sum);
        });
      }
    }
  }
}

SM90_KERNEL sm90_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y,
                      const __grid_constant__ Sm90Params p) {
  run_pipeline<kCopies ? 0 : kProducers>(
      x, y, [&](Ring& ring, int warp) { kCopies ? produce_by_copies(p, ring) : produce(p, x, y, ring, warp); },
      [&](Ring& ring) { split_y(p, ring); }, [&](Ring& ring, int consumer) { consume<Sums>(p, ring, consumer); });
}
