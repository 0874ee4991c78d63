// A stencil's pass. A thread sums a run of neighbours along the last column. The values under a segment of terms slide
// through its registers, so each is read and widened once for the whole run.
//
// Given by builder.py: the types Src, Dst, Sum and Coordinate; kColumns, kRun, kResidentBlocks and kPaddingMode.
#include "convprim_conf/runtime/stencil_results.h"
#include "convprim_gpu/common/padding.cuh"
#include "convprim_gpu/stencil/params.h"

constexpr int kLast = kColumns - 1;
constexpr bool kPads = kPaddingMode == PaddingMode::zeros, kRepeats = !kPads && kPaddingMode != PaddingMode::edge;

// A place on a padded axis.
class Place {
 public:
  __device__ Place(Coordinate at, const Column& column) : at_(at), size_(column.size), stride_(column.src_stride) {
    if (kRepeats) at_ += at_ < 0 ? period() : at_ >= period() ? -period() : 0;
    if (kRepeats && (at_ < 0 || at_ >= period())) at_ = modulo(at_, period());
  }

  __device__ bool exists() const { return !kPads || (at_ >= 0 && at_ < size_); }

  __device__ i64 byte_offset() const {
    if (kPaddingMode == PaddingMode::edge) return i64(at_ < 0 ? 0 : lesser(at_, size_ - 1)) * stride_;
    return i64(kRepeats ? lesser(at_, Coordinate(mirrored(at_, size_))) : at_) * stride_;
  }

  __device__ void move(int step) {
    at_ += step;
    if (kRepeats && at_ == (step > 0 ? period() : -1)) at_ = step > 0 ? 0 : period() - 1;
  }

 private:
  __device__ Coordinate period() const { return period_of(size_); }

  Coordinate at_, size_, stride_;
};

// The values under a run, which slide forwards or backwards. They are widened late, so that their loads overlap.
template <int kStep>
class Window {
 public:
  // `first` is the place of the first term's value, for the run's first result.
  __device__ Window(const StencilParams& p, const char* src, const Coordinate (&first)[kColumns])
      : line_(src), place_(first[kLast] + (kStep < 0 ? kRun - 1 : 0), p.columns[kLast]), padding_(p.padding_value) {
    UNROLL for (int column = 0; column < kLast; ++column) {
      const Place place(first[column], p.columns[column]);
      line_ += place.byte_offset(), line_exists_ &= place.exists();
    }
    UNROLL for (int i = 1; i < kRun; ++i) load(kRun - 1 + i);
  }

  __device__ void start() { UNROLL for (int i = 1; i < kRun; ++i) values_[i] = widen(kRun - 1 + i); }

  __device__ void load(int slot) {
    const bool exists = line_exists_ && place_.exists();
    if (kPads) missing_ = missing_ & ~(1 << slot) | !exists << slot;
    if (exists) loaded_[slot] = load_global(reinterpret_cast<const Src*>(line_ + place_.byte_offset()));
    place_.move(kStep);
  }

  __device__ void slide(int slot) {
    UNROLL for (int i = 0; i < kRun - 1; ++i) values_[i] = values_[i + 1];
    values_[kRun - 1] = widen(slot);
  }

  __device__ Sum operator[](int result) const { return values_[kStep > 0 ? result : kRun - 1 - result]; }

 private:
  __device__ Sum widen(int slot) const { return missing_ >> slot & 1 ? padding_ : Sum(loaded_[slot]); }

  const char* line_;
  Place place_;
  Sum padding_, values_[kRun];
  Src loaded_[2 * kRun - 1];  // a slot for each term of a turn, and then those that `start` takes
  u32 missing_ = 0;            // a bit for each slot
  bool line_exists_ = true;
};

// The sign times the mirror image is exact, so fusing it changes nothing.
__device__ inline Sum value_for(int result, Sum, const Window<1>& own) { return own[result]; }
__device__ inline Sum value_for(int result, Sum sign, const Window<1>& own, const Window<-1>& mirror_image) {
  return own[result] + sign * mirror_image[result];
}

template <class... Windows>
__device__ inline void add_segment(const StencilParams& p, const Sum* weights, int count, Sum sign, Sum (&sums)[kRun],
                                   Windows... windows) {
#pragma unroll 1
  for (int left = count; left > 0; left -= kRun, weights += kRun) {
    UNROLL for (int term = 0; term < kRun; ++term) {
      if (term == left) break;
      (windows.load(term), ...);
    }
    if (left == count) (windows.start(), ...);
    UNROLL for (int term = 0; term < kRun; ++term) {
      if (term == left) return;
      (windows.slide(term), ...);
      const Sum weight = p.divisor ? 1 : load_global(weights + term);
      if (p.skips_zeros && weight == 0) continue;
      UNROLL for (int i = 0; i < kRun; ++i) {
        const Sum value = value_for(i, sign, windows...);
        sums[i] += sizeof(Sum) == 8 ? rounded_product(value, weight) : value * weight;
      }
    }
  }
}

// Past the last if this thread has none. The warps of a block take neighbouring rows, whose windows overlap in L1.
__device__ inline i64 own_run(const StencilParams& p) {
  i64 block = blockIdx.x;
  if (!p.across) return block * kStencilThreads + threadIdx.x;
  const i64 within_row = peel(block, p.strips) * 32 + threadIdx.x % 32;
  return within_row < p.across ? (block * (kStencilThreads / 32) + threadIdx.x / 32) * p.across + within_row : p.runs;
}

extern "C" __global__ void __launch_bounds__(kStencilThreads, kResidentBlocks) stencil_sums(const __grid_constant__ StencilParams p) {
  i64 index = own_run(p);
  if (index >= p.runs) return;
  const char* src = p.src;
  char* dst = p.dst;
  Coordinate at[kColumns] = {};
#pragma unroll 1
  for (int i = 0; i < p.rank; ++i) {
    const ThreadAxis& axis = p.axes[i];
    const Coordinate place = peel(index, axis.count) * (axis.column == kLast ? kRun : 1);
    src += place * axis.src_stride, dst += place * axis.dst_stride;
    UNROLL for (int column = 0; column < kColumns; ++column) at[column] = axis.column == column ? place : at[column];
  }

  // Adding to -0 changes no term. SciPy's sums start from 0 where it skips zeros.
  Sum sums[kRun];
  UNROLL for (Sum& sum : sums) sum = p.skips_zeros ? 0.0 : -0.0;
  const int mirror = load_global(&p.terms->mirror), *const first = p.terms->segments;
  const int* const end = first + load_global(&p.terms->segment_count) * (1 + kColumns);
  const Sum* weights = static_cast<const Sum*>(p.weights);
#pragma unroll 1
  for (const int* segment = first; segment < end; segment += 1 + kColumns) {
    const int count = load_global(segment);
    Coordinate places[kColumns];
    UNROLL for (int i = 0; i < kColumns; ++i) places[i] = at[i] + load_global(segment + 1 + i);
    const Window<1> own(p, src, places);
    if (mirror && segment > first) {
      UNROLL for (int i = 0; i < kColumns; ++i) places[i] = 2 * (at[i] + load_global(first + 1 + i)) - places[i];
      add_segment(p, weights, count, mirror, sums, own, Window<-1>(p, src, places));
    } else {
      add_segment(p, weights, count, 0, sums, own);
    }
    weights += count;
  }

  const Coordinate left = p.columns[kLast].size - at[kLast];
  UNROLL for (int i = 0; i < kRun; ++i, dst += p.run_stride) {
    if (i == left) return;
    Dst* const to = reinterpret_cast<Dst*>(dst);
    const Dst result = stored_as<Dst>(p.divisor ? Sum(sums[i] / p.divisor) : sums[i]);
    *to = p.squares || p.adds ? joined(result, p.adds ? *to : result, {p.squares, p.adds, p.takes_root}) : result;
  }
}
