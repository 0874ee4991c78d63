// Loads and stores adjacent channels.
#pragma once

#include "convprim_gpu/common/common.cuh"

template <class T, int kCount, bool kIsHalf = sizeof(T) == 2>
struct Channels {
  Pack<T, kCount> values;

  __device__ void load(const char* from) { values = *reinterpret_cast<const Pack<T, kCount>*>(from); }
  __device__ void load_one(int i, const char* from) { values.at[i] = *reinterpret_cast<const T*>(from); }
  __device__ T operator[](int i) const { return values.at[i]; }
};

// Halves stay in whole words until they are used. Held singly, each would be unpacked, and so awaited, as it is loaded.
template <class T, int kCount>
struct Channels<T, kCount, true> {
  Pack<u32, (kCount + 1) / 2> words;

  __device__ void load(const char* from) {
    if (kCount == 1) return load_one(0, from);
    words = *reinterpret_cast<const decltype(words)*>(from);
  }
  __device__ void load_one(int i, const char* from) {
    const u32 bits = *reinterpret_cast<const unsigned short*>(from);
    words.at[i / 2] = i % 2 ? words.at[i / 2] | bits << 16 : bits;
  }
  __device__ float operator[](int i) const {
    const u32 word = words.at[i / 2];
    if constexpr (kSame<T, bfloat16>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    T half;
    half.bits = i % 2 ? word >> 16 : word;
    return half;
  }
};

template <class Out, class T, int kCount>
__device__ inline auto as_stored(const Pack<T, kCount>& results) {
  if constexpr (sizeof(Out) == 2 && sizeof(T) == 4 && kCount > 1 && __CUDA_ARCH__ >= 800) {
    Pack<u32, kCount / 2> words;
    UNROLL for (int i = 0; i < kCount / 2; ++i) words.at[i] =
        round_pair(Out{}, results.at[2 * i], results.at[2 * i + 1]);
    return words;
  } else {
    Pack<Out, kCount> values;
    UNROLL for (int i = 0; i < kCount; ++i) values.at[i] = Out(results.at[i]);
    return values;
  }
}

template <class Out, class T, int kCount>
__device__ inline void store_vector(Out* first, const Pack<T, kCount>& results) {
  *reinterpret_cast<decltype(as_stored<Out>(results))*>(first) = as_stored<Out>(results);
}

template <class Out, class T, int kCount>
__device__ inline void store_channels(const DeviceTensor& out, Out* first, const Pack<T, kCount>& results) {
  if (kCount == 1 || out.takes_vectors) {
    store_vector(first, results);
  } else {
    UNROLL for (int i = 0; i < kCount; ++i) first[i * out.stride[1]] = Out(results.at[i]);
  }
}
