// Some of cpu:fft's blocks, for one channel. The C++ compiler and cffi both read this file.
#pragma once
#include "convprim_conf/runtime/abi.h"

typedef struct {
  void* values;  // dense blocks of the wide type
  int are_results;
  int64_t channel, first, count;
  int64_t block[3], kept[3];
} cp_fft_blocks;
