#include "convprim_cpu/tasks/patch.h"

#include "convprim_cpu/tasks/padding.h"

namespace convprim::CP_ISA {
namespace {

// Each pixel's channels among slabs of `width`, which is kWidth unless that is 0.
template <int kWidth, class T>
__attribute__((noinline)) void deal_out(Matrix<const T> pixels, T* to, int64_t width, int64_t pitch) {
  if (kWidth) width = kWidth;
  for (int64_t i = 0; i < pixels.rows; ++i) {
    T* slab = to + i * width;
    for (const T *next = pixels.at(i, 0), *end = next + pixels.columns; next < end; next += width, slab += pitch) {
      for (int64_t lane = 0; lane < width; lane += kLanes<T>) store(slab + lane, in_register(load(next + lane)));
    }
  }
}

template <class T, class From>
class Gatherer {
 public:
  // `data` is at the first of the channels.
  Gatherer(const Tensor& image, const From* data, const Patch& patch, int64_t channels, const Slabs<T>& buffer, T fill)
      : image_(image), patch_(patch), data_(data), channels_(channels), buffer_(buffer), fill_(fill) {}

  void run() const {
    const PatchAxis &down = patch_.axes[1], &across = patch_.axes[2];
    const bool joins_rows = is_inside(1) && is_inside(2) &&
                            down.step * image_.stride[kHeight] == across.length * across.step * image_.stride[kWidth];
    int64_t entry = 0;
    for (int64_t sample = patch_.samples.first; sample < patch_.samples.end(); ++sample) {
      for_each_pixel(0, [&](int64_t depth) {
        const From* plane = data_ + sample * image_.stride[kSample] + depth * image_.stride[kDepth];
        if (joins_rows && depth >= 0) {
          copy(plane + down.first * image_.stride[kHeight], across.first, entry, down.length * across.length);
          entry += down.length * across.length;
          return;
        }
        copy_plane(depth < 0 ? nullptr : plane, entry);
        entry += down.entries() * across.entries();
      });
    }
  }

 private:
  bool is_inside(int axis) const {
    const PatchAxis& own = patch_.axes[axis];
    return own.strips == 1 && own.first >= patch_.kept[axis].first &&
           own.first + (own.length - 1) * own.step < patch_.kept[axis].end();
  }

  // Calls body(pixel or -1) for each entry.
  template <class Body>
  void for_each_pixel(int axis, const Body& body) const {
    const PatchAxis& own = patch_.axes[axis];
    for (int64_t strip = 0; strip < own.strips; ++strip) {
      for (int64_t i = 0; i < own.length; ++i) {
        body(pixel_for(own.first + i * own.step + strip * own.strip_gap, patch_.padding_mode, patch_.kept[axis]));
      }
    }
  }

  // `plane` is null in the padding.
  void copy_plane(const From* plane, int64_t entry) const {
    const PatchAxis& across = patch_.axes[2];
    const bool has_planes = buffer_.width == 1 && (channels_ == 1 || image_.stride[kWidth] == 1);
    const bool is_lone = plane && has_planes && across.length >= kLanes<T>;
    const auto for_each_strip = [&](const auto& body) {
      for (int64_t i = 0; i < across.strips; ++i) body(across.first + i * across.strip_gap, i * across.length);
    };
    if (!is_lone) return for_each_strip([&](int64_t first, int64_t at) { copy_strip(plane, first, entry + at); });
    const bool has_pair = across.strips == 2 && across.step == 2 && across.strip_gap * image_.stride[kWidth] == 1;
    T* to = buffer_.data + entry;
    for (int64_t i = 0; i < channels_; ++i, plane += image_.stride[kChannel], to += buffer_.pitch) {
      if (has_pair) {
        copy_lone_pair(plane, to);
      } else {
        for_each_strip([&](int64_t first, int64_t at) { copy_lone_strip(plane, first, to + at); });
      }
      if (patch_.padding_mode != CP_ZEROS)
        for_each_strip([&](int64_t first, int64_t at) { repeat_lone_edges(plane, first, to + at); });
    }
  }

  // The entries of a strip that the image has.
  Range inside_from(int64_t first) const {
    const PatchAxis& across = patch_.axes[2];
    return reaching({0, across.length}, across.step, first - patch_.kept[2].first, patch_.kept[2].count);
  }

  void copy_strip(const From* plane, int64_t first, int64_t entry) const {
    const PatchAxis& across = patch_.axes[2];
    const Range inside = inside_from(first);
    for_each_pixel(1, [&](int64_t height) {
      if (!plane || height < 0) {
        pad(entry, across.length);
      } else {
        copy_row(plane + height * image_.stride[kHeight], first, inside, entry);
      }
      entry += across.entries();
    });
  }

  // One channel's rows are short, so the padding goes first, in whole vectors that the pixels then overwrite.
  static CP_INLINE void pad_around(Range inside, T* to, int64_t length, Vector<T> fill) {
    for (int64_t end = length; end > inside.end(); end -= kLanes<T>)
      store(to + greater<int64_t>(end - kLanes<T>, 0), in_register(fill));
    for (int64_t at = 0; at < inside.first; at += kLanes<T>)
      store(to + lesser(at, length - kLanes<T>), in_register(fill));
  }

  void copy_lone_strip(const From* plane, int64_t first, T* to) const {
    const PatchAxis across = patch_.axes[2];
    const Range inside = inside_from(first);
    const int64_t step = across.step * image_.stride[kWidth], row_pitch = image_.stride[kHeight];
    const int64_t start = (first + inside.first * across.step) * image_.stride[kWidth];
    const Vector<T> fill = broadcast(fill_);
    for_each_pixel(1, [&](int64_t height) {
      const Range own = height < 0 ? Range{0, 0} : inside;
      pad_around(own, to, across.length, fill);
      if (own.count) copy_run(plane + height * row_pitch + start, step, to + own.first, 1, own.count);
      to += across.entries();
    });
  }

  // Both strips of a stride of 2, in one pass.
  __attribute__((noinline)) void copy_lone_pair(const From* plane, T* to) const {
    const int64_t first = patch_.axes[2].first, length = patch_.axes[2].length, row_pitch = image_.stride[kHeight];
    const Range inside = reaching({0, 2 * length}, 1, first - patch_.kept[2].first, patch_.kept[2].count);
    const Range evens = inside_from(first), odds = inside_from(first + 1);
    const auto entry_of = [=](int64_t pixel) { return pixel % 2 * length + pixel / 2; };
    const int64_t start = first + inside.first, leading = entry_of(inside.first), next = entry_of(inside.first + 1);
    const Vector<T> fill = broadcast(fill_);
    for_each_pixel(1, [&](int64_t height) {
      if (height < 0) {
        pad_around({0, 0}, to, 2 * length, fill);
      } else {
        pad_around(evens, to, length, fill), pad_around(odds, to + length, length, fill);
        deinterleave(plane + height * row_pitch + start, to + leading, to + next, inside.count);
      }
      to += 2 * length;
    });
  }

  // Calls body(entries, their stretch) for what a padding mode puts on both sides of a strip.
  template <class Body>
  void for_each_stretch(int64_t first, Range inside, const Body& body) const {
    const PatchAxis& across = patch_.axes[2];
    const Range sides[] = {{0, inside.first}, {inside.end(), across.length - inside.end()}};
    for (const Range side : sides) {
      for (int64_t i = side.first, count; i < side.end(); i += count) {
        const Stretch own = stretch_from(first + i * across.step, patch_.padding_mode, patch_.kept[2]);
        count = lesser(side.end() - i, (own.length - 1) / across.step + 1);
        body(Range{i, count}, own);
      }
    }
  }

  __attribute__((noinline)) void repeat_lone_edges(const From* plane, int64_t first, T* to) const {
    const int64_t row_pitch = image_.stride[kHeight], entries = patch_.axes[2].entries();
    for_each_stretch(first, inside_from(first), [&](Range own, Stretch stretch) {
      const From* const column = plane + stretch.index * image_.stride[kWidth];
      const int64_t step = stretch.slope * patch_.axes[2].step * image_.stride[kWidth];
      T* cells = to + own.first;
      for_each_pixel(1, [&](int64_t height) {
        copy_run(column + height * row_pitch, step, cells, 1, own.count), cells += entries;
      });
    });
  }

  void copy_row(const From* row, int64_t first, Range inside, int64_t entry) const {
    const PatchAxis& across = patch_.axes[2];
    if (patch_.padding_mode == CP_ZEROS) {
      pad(entry, inside.first), pad(entry + inside.end(), across.length - inside.end());
    } else {
      for_each_stretch(first, inside, [&](Range own, Stretch stretch) {
        copy(row, stretch.index, entry + own.first, own.count, stretch.slope);
      });
    }
    copy(row, first + inside.first * across.step, entry + inside.first, inside.count);
  }

  void pad(int64_t entry, int64_t count) const {
    const T fill = fill_;
    for (int64_t slab = 0; count && slab * buffer_.width < channels_; ++slab) {
      T* cells = buffer_.data + slab * buffer_.pitch + entry * buffer_.width;
      for (int64_t i = 0, cell_count = count * buffer_.width; i < cell_count; ++i) cells[i] = fill;
    }
  }

  // Fills the last vector that holds any channel, before the channels are copied over it.
  void pad_lanes(T* first, int64_t count) const {
    const int64_t width = buffer_.width, used = channels_ % width, start = used / kLanes<T> * kLanes<T>;
    if (used == start) return;
    T* cells = first + channels_ / width * buffer_.pitch;
    const T fill = fill_;
    if (width % kLanes<T>) {
      for (int64_t i = 0; i < count * width; ++i) cells[i] = fill;
    } else {
      for (int64_t i = 0; i < count; ++i) store(cells + i * width + start, broadcast(fill));
    }
  }

  // Four values for each pixel of a colour image. It reads one value of the pixel after.
  void widen_triples(const From* from, T* to, int64_t count) const {
    const T fill = fill_;
    for (int64_t i = 0; i < count; ++i) __builtin_memcpy(to + 4 * i, from + 3 * i, 4 * sizeof(T)), to[4 * i + 3] = fill;
  }

  void copy(const From* row, int64_t pixel, int64_t entry, int64_t count, int64_t slope = 1) const {
    const int64_t step = slope * patch_.axes[2].step * image_.stride[kWidth], channel_step = image_.stride[kChannel];
    const From* from = row + pixel * image_.stride[kWidth];
    T* to = buffer_.data + entry * buffer_.width;
    if constexpr (sizeof(T) == sizeof(From) && sizeof(T) < 4) {
      if (buffer_.width == 4 && channels_ == 3 && step == 3 && channel_step == 1 && count > 1) {
        widen_triples(from, to, count - 1);
        from += (count - 1) * 3, to += (count - 1) * 4, count = 1;
      }
    }
    if (count == 0) return;
    if (channels_ == 1 && buffer_.width == 1) return copy_run(from, step, to, 1, count);
    pad_lanes(to, count);
    const int64_t width = buffer_.width, pitch = buffer_.pitch;
    if (width == 1 && channel_step == 1 && channels_ >= kTransposedSide) {
      return copy_matrix(Matrix{from, count, channels_, step, 1}, Matrix{to, count, channels_, 1, pitch});
    }
    int64_t first = 0;
    if constexpr (kSame<T, From> && sizeof(T) > 1) {
      // Pixel by pixel, so that memory is read in order.
      if (channel_step == 1 && channels_ > width && width % kLanes<T> == 0) {
        first = channels_ / width * width;
        const auto deal = width == kLanes<T>        ? deal_out<kLanes<T>, T>
                          : width == kPanelWidth<T> ? deal_out<kPanelWidth<T>, T>
                                                    : deal_out<0, T>;
        deal({from, count, first, step, 1}, to, width, pitch);
      }
    }
    for (T* slab = to + first / width * pitch; first < channels_; first += width, slab += pitch) {
      const int64_t columns = lesser(width, channels_ - first);
      copy_matrix(Matrix{from + first * channel_step, count, columns, step, channel_step},
                  Matrix{slab, count, columns, width, 1});
    }
  }

  const Tensor& image_;
  const Patch& patch_;
  const From* const data_;
  const int64_t channels_;
  const Slabs<T> buffer_;
  const T fill_;
};

}  // namespace

Patch::Patch(const Sweep& sweep, const Box& box, cp_copy copy, const int (&has_strips)[3])
    : samples(box.samples), padding_mode(sweep.padding_mode) {
  const bool clips = copy != CP_PADDED && !has_strips[0] && !has_strips[1] && !has_strips[2];
  for (int i = 0; i < 3; ++i) {
    const WindowAxis& axis = sweep.axes[i];
    const int64_t start = box.at[i].first * axis.step - axis.pad, taps = axis.taps;
    int64_t first = -floor_div(-start, axis.phases);
    int64_t end = floor_div(start + (box.at[i].count - 1) * axis.step + (taps - 1) * axis.gap, axis.phases) + 1;
    kept[i] = axis.kept;
    if (clips) first = greater(first, kept[i].first), end = lesser(end, kept[i].end());
    axes[i] = {.first = first, .length = greater<int64_t>(end - first, 0)};
    if (!has_strips[i]) continue;
    axes[i] = {.first = start, .length = box.at[i].count, .step = axis.step, .strips = taps, .strip_gap = axis.gap};
  }
}

template <class T>
void gather(const Tensor& image, const Patch& patch, Range channels, const Slabs<T>& buffer, T fill) {
  if (patch.pixels() == 0) return;
  const auto run = [&](const auto* data) {
    Gatherer(image, data + channels.first * image.stride[kChannel], patch, channels.count, buffer, fill).run();
  };
  if constexpr (kSame<T, Bfloat16Bits>) {
    run(reinterpret_cast<T*>(image.data));
  } else if constexpr (T(0.5) != 0) {
    with_typed_data<T>(image, run);
  } else {
    image.dtype == CP_INT8 ? run(reinterpret_cast<int8_t*>(image.data)) : run(reinterpret_cast<uint8_t*>(image.data));
  }
}

CP_FOR_REAL_TYPES(CP_INSTANTIATE, gather)
CP_INSTANTIATE(Bfloat16Bits, gather)
CP_INSTANTIATE(int16_t, gather)
CP_INSTANTIATE(uint8_t, gather)

}  // namespace convprim::CP_ISA
