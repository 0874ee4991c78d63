// Ranges and pixel coordinates.
#pragma once

#include "convprim_conf/runtime/call.h"

namespace convprim::CP_ISA {

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
  // The blocks of `size` that cover this range; the last may be short.
  int64_t blocks(int64_t size) const { return ceil_div(count, size); }
  Range block(int64_t index, int64_t size) const { return {first + index * size, lesser(size, count - index * size)}; }
  // One of `parts` nearly equal pieces.
  Range part(int64_t index, int64_t parts) const {
    const int64_t base = count / parts, longer = count % parts;
    return {first + index * base + lesser(index, longer), base + (index < longer)};
  }
};

// An array that is cheap however little of it is used, since it skips its elements' defaults.
template <class T, int kCount>
union Unset {
  T at[kCount];
  Unset() {}
};

template <class Body>
CP_INLINE void for_each_block(Range range, int64_t size, const Body& body) {
  for (int64_t index = 0; index * size < range.count; ++index) body(range.block(index, size));
}

// Of `left`. The last two shares are evened out, since a tiny one can't keep the multipliers busy.
CP_INLINE int64_t next_share(int64_t left, int64_t most) {
  return left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
}

CP_INLINE int64_t floor_div(int64_t value, int64_t step) { return value / step - (value % step < 0); }

inline int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

// The positions p in `range` for which p * stride + shift lies in [0, size).
CP_INLINE Range reaching(Range range, int64_t stride, int64_t shift, int64_t size) {
  const int64_t first = greater(range.first, stride == 1 ? -shift : floor_div(-shift + stride - 1, stride));
  const int64_t end = lesser(range.end(), stride == 1 ? size - shift : floor_div(size - shift + stride - 1, stride));
  return {lesser(first, range.end()), greater<int64_t>(end - first, 0)};
}

// A position (n, c, d, h, w) in a tensor.
struct Site {
  int64_t at[5];

  // Pixels are numbered through the batch in row-major order.
  static Site of_pixel(int64_t pixel, const int64_t* size) {
    const int64_t row = pixel / size[2], plane = row / size[1];
    return {{plane / size[0], 0, plane % size[0], row % size[1], pixel % size[2]}};
  }
  int64_t pixel(const int64_t* size) const {
    return ((at[kSample] * size[0] + at[kDepth]) * size[1] + at[kHeight]) * size[2] + at[kWidth];
  }
  // Moves on by `count` pixels, at most to the start of the next row.
  void advance(int64_t count, const int64_t* size) {
    if ((at[kWidth] += count) < size[2]) return;
    at[kWidth] = 0;
    if (++at[kHeight] < size[1]) return;
    at[kHeight] = 0;
    if (++at[kDepth] < size[0]) return;
    at[kDepth] = 0;
    ++at[kSample];
  }
  int64_t offset_in(const Tensor& tensor) const {
    int64_t offset = 0;
    for (int axis = 0; axis < 5; ++axis) offset += at[axis] * tensor.stride[axis];
    return offset;
  }
};

// Calls body(site, pixels) for each piece of `pixels` that lies in one row.
template <class Body>
CP_INLINE void for_each_row(Range pixels, const int64_t* size, const Body& body) {
  Site site = Site::of_pixel(pixels.first, size);
  for (int64_t pixel = pixels.first; pixel < pixels.end();) {
    const int64_t count = lesser(pixels.end() - pixel, size[2] - site.at[kWidth]);
    body(site, Range{pixel, count});
    site.advance(count, size);
    pixel += count;
  }
}

// Columns number (tap, channel) pairs, channel fastest. Calls body(tap, columns) for each piece within one tap, where
// `tap` holds the tap's position and the piece's first channel.
template <class Body>
CP_INLINE void for_each_tap(Range columns, int64_t channels, const int64_t* taps, const Body& body) {
  Site tap = Site::of_pixel(columns.first / channels, taps);
  tap.at[kChannel] = columns.first % channels;
  for (int64_t column = columns.first; column < columns.end(); tap.at[kChannel] = 0) {
    const int64_t count = lesser(columns.end() - column, channels - tap.at[kChannel]);
    body(tap, Range{column, count});
    tap.advance(1, taps);
    column += count;
  }
}

// The part of `tensor` that starts at `index` on `axis`.
CP_INLINE Tensor from_index(Tensor tensor, Axis axis, int64_t index) {
  tensor.data += index * tensor.stride[axis] * size_of(tensor.dtype);
  return tensor;
}

}  // namespace convprim::CP_ISA
