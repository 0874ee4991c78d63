// The parameters of the stencil kernels.
#pragma once

#include "convprim_gpu/common/params.h"

namespace convprim {

constexpr int kStencilThreads = 256;
// No array has more axes that are longer than 1, nor any window. A column is an axis that the window reaches along.
constexpr int kMostAxes = 40, kMostColumns = 31;

// A stencil's terms in device memory. Each segment is a count and then an offset for each column. It stands for that
// many terms, whose offsets go up by 1 in the last column. With a mirror, the first has one term.
struct TermList {
  int mirror, segment_count;
  int segments[1];  // and so on
};

struct Column {
  i64 size, src_stride;
};

// Strides are in bytes.
struct ThreadAxis {
  Divisor count;  // of runs on the last column, and of elements elsewhere
  i64 src_stride, dst_stride;
  int column;  // or -1
};

struct StencilParams {
  double padding_value, divisor;  // the second is a mean's, or 0
  bool skips_zeros, squares, adds, takes_root;
  PER_CALL const TermList* terms;
  PER_CALL const void* weights;  // one for each term, in the type of the sums
  PER_CALL const char* src;
  PER_CALL char* dst;
  PER_CALL i64 runs, run_stride, across;  // `across` counts those of a row, if the warps of a block take a row each
  PER_CALL Divisor strips;                // of a warp's width, in such a row
  PER_CALL int rank;
  PER_CALL Column columns[kMostColumns];
  PER_CALL ThreadAxis axes[kMostAxes];
};

// For weights that only the device knows.
struct OrderParams {
  int taps, before;
  bool is_line, flip;
  PER_CALL const void* given;
  PER_CALL TermList* terms;
  PER_CALL void* weights;
};

// The host's list of what to launch. Arrays are named by their place in a call's list, which starts with src and dst.
struct StencilPass {
  void *sums, *order;  // kernels; the second is null if the host knew the weights
  int from, to, given_weights, run, column_count, column_axes[kMostColumns];
  i64 terms_offset, weights_offset;  // in the table
  StencilParams params;
  OrderParams order_params;
};

}  // namespace convprim
