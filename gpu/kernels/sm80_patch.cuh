// cuda:sm80's gathering loader. It copies the patch of an image that a box of windows covers into shared memory, once,
// as 16-bit values. conf/patches.py describes the layout.
#pragma once

#include "ampere.cuh"
#include "limbs.cuh"
#include "padding.cuh"

namespace convprim {

constexpr int kThreads = 32 * kRowWarps * kColumnWarps * kDepthWarps;
constexpr int kPieceValues = 8;
constexpr bool kIsQuantised = sizeof(A) == 1;

// Eight values that are adjacent in the depth, as the tensor cores take them. 8-bit values are exact in bfloat16.
struct Operands {
  Piece planes[kPlanes];

  template <class T>
  __device__ Operands(const Pack<T, kPieceValues>& values, int zero_point) {
    UNROLL for (int i = 0; i < kPieceValues / 2; ++i) {
      const T low = values.at[2 * i], high = values.at[2 * i + 1];
      if constexpr (sizeof(T) == 4) {
        const Limbs limbs = split_pair(low, high);
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) planes[plane].at[i] = limbs.at[plane];
      } else if constexpr (sizeof(T) == 2) {
        planes[0].at[i] = low.bits | u32(high.bits) << 16;
      } else {
        planes[0].at[i] = round_pair(bfloat16{}, low - zero_point, high - zero_point);
      }
    }
  }
};

template <class T>
__device__ inline T padding_value(int zero_point) {
  if constexpr (sizeof(T) == 1) return T(zero_point);
  return T{};
}

// The first pixel of a box.
__device__ inline Position<int> box_origin(const Sm80Params& p, i64 box) {
  Position<int> origin = Position<int>::of_pixel(box, p.boxes[0], p.boxes[1], p.boxes[2]);
  origin.lead *= p.box_samples;
  UNROLL for (int i = 0; i < 3; ++i) origin.at[i] *= p.box[i].divisor;
  return origin;
}

// Counts along w first. Beyond the box's last pixel, `lead` is not below p.box_samples.
__device__ inline Position<int> pixel_in_box(const Sm80Params& p, int index) {
  const int w = peel(index, p.box[2]), h = peel(index, p.box[1]), d = peel(index, p.box[0]);
  return {index, {d, h, w}};
}

__device__ inline int place_in(const PatchParams& patch, const Position<int>& pixel) {
  int place = int(pixel.lead) * patch.sample_pitch;
  UNROLL for (int i = 0; i < 3; ++i) place += pixel.at[i] * patch.axes[i].pitch;
  return place;
}

// One (sample, d, h) of a patch.
struct alignas(16) Line {
  i64 offset;
  int place;
  int exists;
};

// kVectors: pieces are whole runs of channels, which one load can fetch. kRepeats: the padding mode applies.
template <class T, bool kVectors, bool kRepeats>
struct PatchLoader {
  const PatchParams& patch;
  const PlainParams& plain;
  Line* lines;

  // Where entry `index` of an axis lies in the image, or -1.
  __device__ int source(int axis, int origin, int index, int merged_tap = 0) const {
    const PatchAxis& along = patch.axes[axis];
    const int in_strip = peel(index, along.strip_length);
    const int at = (origin + in_strip) * along.step + along.first + (index + merged_tap) * along.gap;
    if (kRepeats && kPaddingMode != PaddingMode::zeros) return pixel_for(at, plain.axes[axis]);
    return u32(at) < u32(along.size) ? at : -1;
  }

  // The block must meet at a barrier between this and `load`.
  __device__ void list_lines(const Position<int>& origin) const {
#pragma unroll 1
    for (int line = threadIdx.x; line < patch.lines; line += kThreads) {
      int sample = line;
      const int h = peel(sample, patch.axes[1].extent), d = peel(sample, patch.axes[0].extent);
      const Position<int> pixel{origin.lead + sample, {source(0, origin.at[0], d), source(1, origin.at[1], h), 0}};
      const bool exists = pixel.lead < plain.batch && (pixel.at[0] | pixel.at[1]) >= 0;
      lines[line] = {exists ? pixel.offset_in(patch.image) : 0, place_in(patch, {sample, {d, h, 0}}), exists};
    }
  }

  // A thread takes one piece of one column of the patch, and follows it down its share of the lines.
  __device__ void load(Piece* target, int origin_w, i64 first_bundle, int chunk, int zero_point = 0) const {
#pragma unroll 1
    for (int job = threadIdx.x; job < patch.jobs; job += kThreads) {
      int first_line = job;
      const int near = peel(first_line, patch.near_lanes), far = peel(first_line, patch.far_lanes);
      const int piece = patch.lanes_along_channels ? near : far, w = patch.lanes_along_channels ? far : near;
      int bundle = piece;
      const int depth = (peel(bundle, patch.bundle_pieces) + chunk * patch.bundle_pieces.divisor) * kPieceValues;
      const i64 first_channel = (first_bundle + bundle) * patch.bundle_channels;
      Piece* column = target + w * patch.axes[2].pitch + piece * patch.piece_pitch;

      if (kVectors && patch.image.takes_vectors) {
        const int at = source(2, origin_w, w);
        const bool exists = at >= 0 && depth < patch.bundle_channels && first_channel + depth < patch.channels;
        const T* values = reinterpret_cast<const T*>(patch.image.data);
        load_vectors(column, values + (exists ? at * patch.image.stride[4] + first_channel + depth : 0), exists,
                     first_line, zero_point);
      } else {
        const T* values[kPieceValues];
        int tap = patch.merged_taps > 1 ? depth / patch.bundle_channels : 0,
            channel = depth - tap * patch.bundle_channels;
        UNROLL for (const T*& value : values) {
          const int at = source(2, origin_w, w, tap);
          const bool exists = at >= 0 && tap < patch.merged_taps && channel < patch.bundle_channels &&
                              first_channel + channel < patch.channels;
          const i64 offset = at * patch.image.stride[4] + (first_channel + channel) * patch.image.stride[1];
          value = exists ? reinterpret_cast<const T*>(patch.image.data) + offset : nullptr;
          if (++channel == patch.bundle_channels) channel = 0, ++tap;
        }
        // A kernel that expects vectors keeps this path small.
        load_through_registers<kVectors ? 1 : kGatheredLines>(column, first_line, zero_point,
                                                              [&](i64 offset, auto& into) {
                                                                UNROLL for (int i = 0; i < kPieceValues; ++i) {
                                                                  if (values[i])
                                                                    into.at[i] = load_global(values[i] + offset);
                                                                }
                                                              });
      }
    }
  }

 private:
  static constexpr int kGatheredLines = 4, kConvertedLines = 4;  // in flight, for each thread

  __device__ void load_vectors(Piece* column, const T* values, bool exists, int first_line, int zero_point) const {
    if constexpr (sizeof(T) == 2) {
#pragma unroll 2
      for (int index = first_line; index < patch.lines; index += patch.line_step) {
        const Line line = lines[index];
        async::copy(column + line.place, values + line.offset, exists && line.exists);
      }
    } else {
      load_through_registers<kConvertedLines>(column, first_line, zero_point, [&](i64 offset, auto& into) {
        if (exists) into = load_global(reinterpret_cast<const Pack<T, kPieceValues>*>(values + offset));
      });
    }
  }

  template <int kLines, class Fetch>
  __device__ void load_through_registers(Piece* column, int first_line, int zero_point, const Fetch& fetch) const {
#pragma unroll 1
    for (int first = first_line; first < patch.lines; first += kLines * patch.line_step) {
      Pack<T, kPieceValues> values[kLines];
      int places[kLines];
      UNROLL for (int i = 0; i < kLines; ++i) {
        const int index = first + i * patch.line_step;
        const Line line = lines[lesser(index, patch.lines - 1)];
        places[i] = index < patch.lines ? line.place : -1;
        UNROLL for (T& value : values[i].at) value = padding_value<T>(zero_point);
        if (index < patch.lines && line.exists) fetch(line.offset, values[i]);
      }
      UNROLL for (int i = 0; i < kLines; ++i) {
        if (places[i] < 0) break;
        const Operands operands(values[i], zero_point);
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) column[places[i] + plane * patch.plane_pitch] =
            operands.planes[plane];
      }
    }
  }
};

}  // namespace convprim
