// A stencil's pass: gathers each tile, sums it, and writes it out.
#include "convprim_cpu/runtime/kernel.h"
#include "convprim_cpu/runtime/thread_pool.h"
#include "convprim_cpu/stencil/sums.h"
#include "convprim_cpu/stencil/tiling.h"
#include "convprim_cpu/stencil/values.h"
#include "convprim_cpu/tasks/padding.h"

namespace convprim::CP_ISA {
namespace {

template <class T>
class Task {
 public:
  // A worker's buffer, the padding past the end of its march, and its running sums.
  static int64_t scratch_values(const Tiling& tiling) {
    return tiling.buffer_values + tail_values(tiling) + tiling.is_running * slices(tiling, 1);
  }

  Task(const StencilPass& pass, const Tiling& tiling, Terms<T> terms, T* scratch)
      : pass_(pass), tiling_(tiling), terms_(terms), buffer_(scratch) {}

  void run(int64_t index) {
    tiling_.find_task(index, tile_);
    for (int i = 0; i <= line_; ++i) places_[i] = {tile_[i].first - axes_[i].before, tile_[i].count + axes_[i].reach()};
    const TiledAxis& march = axes_[march_];
    const Range share = tile_[march_];
    const bool saves_tail = tiling_.is_in_place && share.count > march.side;
    if (saves_tail) gather_slices({march.size, march.after}, tail_);

    for_each_block(share, march.side, [&](Range block) {
      checkpoint();
      const int64_t kept = block.first == share.first ? 0 : march.reach();
      __builtin_memmove(buffer_, buffer_ + march.side * march.pitch, kept * march.pitch * sizeof(T));
      const int64_t first = block.first - march.before + kept, end = block.end() + march.after;
      const int64_t first_saved = saves_tail ? greater(first, lesser(end, march.size)) : end;
      gather_slices({first, first_saved - first}, buffer_ + kept * march.pitch);
      if (first_saved < end) {
        __builtin_memcpy(buffer_ + (kept + first_saved - first) * march.pitch,
                         tail_ + (first_saved - march.size) * march.pitch,
                         (end - first_saved) * march.pitch * sizeof(T));
      }
      tile_[march_] = block, is_first_tile_ = block.first == share.first;
      finish(0, buffer_, pass_.dst.data);
    });
  }

 private:
  static int64_t slices(const Tiling& tiling, int64_t count) {
    return round_up(count * tiling.axes[tiling.march].pitch + kChains, kLineValues<T>);
  }
  static int64_t tail_values(const Tiling& tiling) { return slices(tiling, tiling.tail_slices()); }

  // Calls body(stretch, how far into the axis's places). A stretch of the padding value has index -1.
  template <class Body>
  void for_each_stretch(int axis, const Body& body) const {
    const Range places = places_[axis], kept{0, axes_[axis].size};
    const bool is_constant = stencil_.padding_mode == CP_ZEROS;
    for (int64_t place = places.first; place < places.end();) {
      Stretch stretch = stretch_from(place, is_constant ? CP_EDGE : stencil_.padding_mode, kept);
      if (is_constant && (place < 0 || place >= kept.count)) stretch.index = -1;
      stretch.length = lesser(stretch.length, places.end() - place);
      body(stretch, place - places.first);
      place += stretch.length;
    }
  }

  void gather_slices(Range places, T* to) { places_[march_] = places, gather(0, pass_.src.data, to); }

  // `from` is null within the padding value.
  void gather(int axis, char* from, T* to) const {
    const TiledAxis& own = axes_[axis];
    for_each_stretch(axis, [&](Stretch stretch, int64_t done) {
      char* first = from && stretch.index >= 0 ? from + stretch.index * own.src_stride : nullptr;
      const int64_t step = first ? stretch.slope * own.src_stride : 0;
      if (axis == line_ - 1) return gather_rows({first, step, 0, to + done * own.pitch, own.pitch, stretch.length, 0});
      for (int64_t i = 0; i < stretch.length; ++i) gather(axis + 1, first + i * step, to + (done + i) * own.pitch);
    });
  }

  void gather_rows(const Rows<T>& whole) const {
    const int64_t width = tiling_.width, stride = axes_[line_].src_stride;
    for_each_stretch(line_, [&](Stretch stretch, int64_t done) {
      Rows<T> rows = whole;
      rows.buffer += done * width, rows.count = stretch.length * width;
      if (!rows.array || stretch.index < 0) return fill(rows, T(stencil_.padding_value));
      rows.array += stretch.index * stride, rows.step = width > 1 ? pass_.src.value_bytes : stretch.slope * stride;
      if (width == 1 || stretch.slope == 1) return read_(rows);
      rows.count = width;
      for (int64_t i = 0; i < stretch.length; ++i) {
        Rows<T> pixel = rows;
        pixel.array += i * stretch.slope * stride, pixel.buffer += i * width;
        read_(pixel);
      }
    });
  }

  static void fill(const Rows<T> rows, T value) {
    for (int64_t row = 0; row < rows.rows; ++row) {
      for (int64_t i = 0; i < rows.count; ++i) rows.buffer[row * rows.pitch + i] = value;
    }
  }

  // Sums the tile from this axis inwards, and writes it out.
  void finish(int axis, T* values, char* to) const {
    const TiledAxis &own = axes_[axis], &line = axes_[line_];
    to += tile_[axis].first * own.dst_stride;
    if (tiling_.is_running && axis == lesser(march_, line_ - 1)) run_sums_from(values);
    if (axis < line_ - 1) {
      for (int64_t i = 0; i < tile_[axis].count; ++i) finish(axis + 1, values + i * own.pitch, to + i * own.dst_stride);
      return;
    }
    Rows<T> rows{.array = to + tile_[line_].first * line.dst_stride,
                 .row_step = own.dst_stride,
                 .step = tiling_.width > 1 ? pass_.dst.value_bytes : line.dst_stride,
                 .buffer = values,
                 .pitch = own.pitch,
                 .rows = tile_[axis].count,
                 .count = tile_[line_].count * tiling_.width};
    if (stores_sums_ && rows.step == sizeof(T)) sum_into_array(rows);
    tiling_.is_running ? take_means(rows) : terms_.count ? sum_terms(rows, rows.buffer, rows.pitch) : fill(rows, 0);
    write_(rows, pass_.join);
  }

  // Leaves in `rows` what falls short of a whole vector.
  void sum_into_array(Rows<T>& rows) const {
    constexpr int64_t kStreams = 8;  // rows written at once, as many as the prefetcher follows
    const int64_t whole = rows.count - rows.count % kLanes<T>, pitch = rows.row_step / int64_t(sizeof(T));
    for_each_block({0, rows.rows}, kStreams, [&](Range block) {
      Rows<T> part = rows;
      part.buffer += block.first * rows.pitch, part.rows = block.count, part.count = whole;
      sum_terms(part, reinterpret_cast<T*>(rows.array) + block.first * pitch, pitch);
    });
    rows.buffer += whole, rows.array += whole * sizeof(T), rows.count -= whole;
  }

  void sum_terms(const Rows<T>& rows, T* to, int64_t to_pitch) const {
    const auto sum = stencil_.summation == CP_SYMMETRIC_PAIRS       ? sum_column<CP_SYMMETRIC_PAIRS, T>
                     : stencil_.summation == CP_ANTISYMMETRIC_PAIRS ? sum_column<CP_ANTISYMMETRIC_PAIRS, T>
                                                                    : sum_column<CP_SEQUENTIAL, T>;
    for_each_block({0, ceil_div(rows.count, kLanes<T>)}, kColumnVectors, [&](Range column) {
      const int64_t first = column.first * kLanes<T>;
      sum(column.count, rows.buffer + first, rows.rows, rows.pitch, terms_, to + first, to_pitch);
    });
  }

  // Across the line, each vector of a slice runs its own sums. Along it, each row does.
  void run_sums_from(T* values) const {
    const Run run{axes_[march_].reach(), axes_[march_].pitch, tile_[march_].count, is_first_tile_};
    if (march_ < line_) return run_chains<Vector<T>>(run.step / kLanes<T>, values, kLanes<T>, run, carried_, kLanes<T>);
    for (int64_t i = 0; i < tiling_.width; ++i)
      run_chains<T>(tile_[line_ - 1].count, values + i, axes_[line_ - 1].pitch, run, carried_ + i, 0);
  }

  template <class V>
  static void run_chains(int64_t count, T* values, int64_t apart, Run run, T* carried, int64_t carried_apart) {
    for (int64_t i = 0; i < count;) {
      const bool is_full = count - i >= kChains;
      (is_full ? run_sums<V, kChains, T> : run_sums<V, 1, T>)(values + i * apart, apart, run,
                                                              carried + i * carried_apart);
      i += is_full ? kChains : 1;
    }
  }

  void take_means(const Rows<T>& rows) const {
    const bool may_underflow =
        pass_.src.type == 'd' || (float(stencil_.padding_value) == 0 && stencil_.padding_value != 0);
    for (int64_t row = 0; row < rows.rows; ++row)
      divide(rows.buffer + row * rows.pitch, rows.count, T(axes_[march_].reach()), may_underflow);
  }

  const StencilPass& pass_;
  const cp_stencil& stencil_ = *pass_.stencil;
  const Tiling& tiling_;
  const TiledAxis* const axes_ = tiling_.axes;
  const int line_ = tiling_.line, march_ = tiling_.march;
  const Terms<T> terms_;
  T *const buffer_, *const tail_ = buffer_ + tiling_.buffer_values;
  T* const carried_ = tail_ + tail_values(tiling_);
  void (*const read_)(const Rows<T>&) = Copier<T>::of(pass_.src.type).read;
  void (*const write_)(const Rows<T>&, Join) = Copier<T>::of(pass_.dst.type).write;
  const bool stores_sums_ =
      terms_.count && pass_.dst.type == (kSame<T, float> ? 'f' : 'd') && !pass_.join.squares && !pass_.join.adds;
  Range tile_[Tiling::kMostAxes], places_[Tiling::kMostAxes];  // without and with the halo
  bool is_first_tile_ = true;
};

template <class T>
void list_terms(const cp_stencil& stencil, const Tiling& tiling, Term<T>* terms) {
  for (int64_t t = 0; t < stencil.term_count; ++t) {
    int64_t at = 0;
    for (const TiledAxis* axis = tiling.axes; axis <= tiling.axes + tiling.line; ++axis) {
      if (axis->reach()) at += (axis->before + stencil.offsets[t * stencil.axis_count + axis->column]) * axis->pitch;
    }
    const bool has_pair = t > 0 && stencil.summation != CP_SEQUENTIAL;
    terms[t] = {.at = at, .mirrored = has_pair ? 2 * terms->at - at : at, .weight = T(stencil.weights[t])};
  }
}

// Gives the bytes of scratch that it needs, and runs only if there is `scratch`.
template <class T>
int64_t apply(const StencilPass& pass, int threads, char* scratch) {
  const Tiling tiling(pass, sizeof(T), kLanes<T>, threads);
  // The terms and a flag for each worker, and then their buffers.
  const int64_t term_count = pass.stencil->term_count, own_bytes = Task<T>::scratch_values(tiling) * sizeof(T);
  const int64_t shared_bytes = round_up(term_count * sizeof(Term<T>) + tiling.threads, kLineBytes);
  const int64_t pitch = round_up(own_bytes + tiling.gap_bytes, kLineBytes);
  if (scratch) {
    Term<T>* const terms = reinterpret_cast<Term<T>*>(scratch);
    list_terms(*pass.stencil, tiling, terms);
    bool* const has_begun = static_cast<bool*>(__builtin_memset(terms + term_count, false, tiling.threads));
    parallel_for(tiling.threads, tiling.tasks(), [&](int64_t task, int worker) {
      T* const values = reinterpret_cast<T*>(scratch + shared_bytes + worker * pitch);
      // Spare lanes might hold subnormals, which are slow.
      if (!has_begun[worker]) __builtin_memset(values, 0, own_bytes), has_begun[worker] = true;
      Task<T>(pass, tiling, {terms, term_count}, values).run(task);
    });
  }
  return shared_bytes + (tiling.threads - 1) * pitch + own_bytes;
}

template <class T>
int64_t apply_all(const cp_stencil_job& job, int threads, char* scratch) {
  const cp_stencil_filter& filter = *job.filter;
  const cp_stencil* const* next = filter.stencils;
  int64_t most_bytes = 0;
  for (int64_t chain = 0; chain < filter.chain_count; ++chain) {
    cp_array between = chain ? cp_array{job.spare, job.dst.type, job.dst.value_bytes, nullptr} : job.dst;
    if (between.type == '?') between.type = 'B';  // it keeps its whole byte until the end
    const bool is_magnitude = filter.is_magnitude;
    const Join join{is_magnitude, chain > 0, is_magnitude && chain + 1 == filter.chain_count};
    for (int64_t i = 0, last = filter.chain_lengths[chain] - 1; i <= last; ++i) {
      StencilPass pass{job.rank, job.shape, i ? between : job.src, between, *next++, {}};
      if (i == last) pass.dst = job.dst, pass.join = join;
      const auto in_type = pass.stencil->summation == CP_RUNNING_MEAN ? apply<double> : apply<T>;
      most_bytes = greater(most_bytes, in_type(pass, threads, scratch));
    }
  }
  return most_bytes;
}

template <class T>
void run(cp_stencil_job& job, int threads) {
  const int64_t needed = apply_all<T>(job, threads, nullptr);
  if (needed > job.scratch_bytes) return void(job.scratch_bytes = needed);
  apply_all<T>(job, threads, job.scratch);
}

}  // namespace

#define EXPORT(T)                                                                          \
  extern "C" CP_EXPORT void CP_KERNEL_SYMBOL(stencil, T, CP_ISA)(void* job, int threads) { \
    run<T>(*static_cast<cp_stencil_job*>(job), threads);                                   \
  }
CP_FOR_FLOAT_TYPES(EXPORT)

}  // namespace convprim::CP_ISA
