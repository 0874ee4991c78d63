// The usual end of an 8-bit layer in one pass over the sums: either bias, a clamp, and an 8-bit output.
#pragma once

#include "cpu/src/kernels/epilogue.h"

namespace convprim::CP_ISA {

// Returns false, with nothing written, unless the chain is of that form and the output's channels are adjacent.
// `first` is the site of the first row and column of `sums`, and its rows are the output's next pixels along w.
bool requantise(const cp_problem& problem, const Epilogue& epilogue, const Matrix<Integer>& sums, const Site& first);

}  // namespace convprim::CP_ISA
