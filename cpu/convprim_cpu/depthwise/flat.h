// Depthwise filters on small channels-first planes. A plane is copied with zeros between its rows, so that each tap is
// one offset along the whole plane, and vectors run on from row to row. The sums that fall between rows are dropped.
#pragma once

#include "convprim_cpu/tasks/streams.h"
#include "convprim_cpu/tasks/sweep.h"

namespace convprim::CP_ISA {

constexpr int kMostFlatTaps = 256;

// Of a filter, and where its first result's pixel lies in a plane.
struct FlatTap {
  int64_t offset, index;
};

// The planes of a few channels under a box. A stride deals a plane's rows and its columns out among strips.
template <class T>
class FlatPlanes {
 public:
  const int64_t row_pitch, plane_pitch, most_planes;
  FlatTap taps[kMostFlatTaps];
  Range taps_of_phase[2][2];

  FlatPlanes(const cp_boxed_conf& conf, const Call& call, const Sweep& sweep, int worker)
      : row_pitch(conf.patch_pitch),
        plane_pitch(conf.staged_pitch),
        most_planes(conf.staged_panels),
        down_(sweep.axes[1]),
        across_(sweep.axes[2]),
        size_(sweep.image_size),
        image_(sweep.image(call)),
        halo_rows_(conf.halo_rows),
        strip_rows_(ceil_div(conf.box[2], down_.phases) + halo_rows_),
        copied_(call.region<T>(conf.patch, worker)),
        dealt_(across_.step == 1 ? copied_ : call.region<T>(conf.replicas, worker)) {
    __builtin_memset(copied_, 0, across_.step * most_planes * plane_pitch * sizeof(T));
    int64_t count = 0;
    for (int i = 0; i < down_.phases; ++i) {
      for (int j = 0; j < across_.phases; ++j) {
        const int64_t first = count;
        for (int64_t h = 0; h < down_.taps; ++h) {
          for (int64_t w = 0; meets(down_, i, h) && w < across_.taps; ++w) {
            if (meets(across_, j, w))
              taps[count++] = {offset_of(entry(down_, i, h), entry(across_, j, w)), h * across_.taps + w};
          }
        }
        taps_of_phase[i][j] = {first, count - first};
      }
    }
  }

  const T* plane(int64_t index) const { return dealt_ + index * plane_pitch; }
  // That hold one phase of the box's results.
  int64_t vectors(const Box& box) const {
    const int64_t rows = ceil_div(box.at[1].count, down_.phases);
    return ceil_div((rows - 1) * row_pitch + ceil_div(box.at[2].count, across_.phases), kLanes<T>);
  }

  Stream stream_after(const Box& box, int64_t sample, Range channels) const {
    const int64_t top = box.at[1].first / down_.phases * down_.step;
    return Stream::of(image_, {{sample, channels.end(), 0, top, 0}}, down_.step * across_.step * kLanes<T>);
  }

  void read(const Box& box, int64_t sample, Range channels) {
    const int64_t rows = ceil_div(box.at[1].count, down_.phases) + halo_rows_, step = down_.step;
    const int64_t top = box.at[1].first / down_.phases * step - margin(down_), pitch = across_.step * row_pitch;
    with_typed_data<T>(image_, [&](auto* data) {
      for (int64_t strip = 0; strip < step; ++strip) {
        const Range inside = reaching({0, rows}, step, top + strip, size_[1]);
        const Site first{{sample, channels.first, 0, top + strip + inside.first * step, 0}};
        Matrix from{data + first.offset_in(image_), inside.count, size_[2], step * image_.stride[kHeight],
                    image_.stride[kWidth]};
        T* to = copied_ + strip * strip_rows_ * pitch + margin(across_);
        for (int64_t i = 0; i < channels.count;
             ++i, from.data += image_.stride[kChannel], to += across_.step * plane_pitch) {
          clear(to, inside.first * pitch);
          read_rows(from, to + inside.first * pitch, pitch);
          clear(to + inside.end() * pitch, (rows - inside.end()) * pitch);
        }
      }
    });
    if (across_.step == 2)
      deinterleave(copied_, dealt_, dealt_ + most_planes * plane_pitch, 2 * channels.count * plane_pitch);
  }

 private:
  static CP_INLINE void clear(T* values, int64_t count) {
    for (int64_t at = 0; at < count; at += kLanes<T>) hide(at), store(values + at, Vector<T>{});
  }
  static int64_t margin(const WindowAxis& axis) { return ceil_div(greater<int64_t>(axis.pad, 0), axis.phases); }
  // Of the padded image, times the phases, for the first result of this phase.
  static int64_t place(const WindowAxis& axis, int64_t phase, int64_t tap) {
    return margin(axis) * axis.phases + phase - axis.pad + tap * axis.gap;
  }
  static bool meets(const WindowAxis& axis, int64_t phase, int64_t tap) {
    return place(axis, phase, tap) % axis.phases == 0;
  }
  static int64_t entry(const WindowAxis& axis, int64_t phase, int64_t tap) {
    return place(axis, phase, tap) / axis.phases;
  }
  int64_t offset_of(int64_t row, int64_t column) const {
    const int64_t line = row % down_.step * strip_rows_ + row / down_.step;
    return column % across_.step * most_planes * plane_pitch + line * row_pitch + column / across_.step;
  }

  const WindowAxis &down_, &across_;
  const int64_t* const size_;
  const Tensor image_;
  const int64_t halo_rows_, strip_rows_;
  T *const copied_, *const dealt_;
};

}  // namespace convprim::CP_ISA
