// Sums grad_dst over its pixels in two steps, in a fixed order. Given by gpu/sources.py: the types In, Out and Wide.
#include "common.cuh"

namespace convprim {

constexpr int kThreads = 256;

extern "C" __global__ void __launch_bounds__(kThreads) bias_partials(const __grid_constant__ BiasGradientParams p) {
  __shared__ Wide sums[kThreads];
  const int block_pixels = kThreads / p.block_channels;
  const bool lanes_along_channels = p.block_channels == 32;
  const int own_channel = lanes_along_channels ? threadIdx.x % 32 : threadIdx.x / 32;
  const int own_pixel = lanes_along_channels ? threadIdx.x / 32 : threadIdx.x % 32;
  const i64 part = blockIdx.x % p.parts, channel = i64(blockIdx.x / p.parts) * p.block_channels + own_channel;
  const In* plane = reinterpret_cast<const In*>(p.grad_dst.data) + channel * p.grad_dst.stride[1];

  Wide sum = 0;
  const i64 end = channel < p.channels ? lesser(p.pixels, (part + 1) * p.pixels_per_part) : 0;
#pragma unroll 4
  for (i64 pixel = part * p.pixels_per_part + own_pixel; pixel < end; pixel += block_pixels) {
    sum += Wide(plane[Position<i64>::of_pixel(pixel, p.size[0], p.size[1], p.size[2]).offset_in(p.grad_dst)]);
  }
  sums[own_pixel * p.block_channels + own_channel] = sum;
  __syncthreads();
  if (own_pixel != 0 || channel >= p.channels) return;
  for (int other = 1; other < block_pixels; ++other) sum += sums[other * p.block_channels + own_channel];
  static_cast<Wide*>(p.partials)[part * p.channels + channel] = sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) bias_total(const __grid_constant__ BiasGradientParams p) {
  const i64 channel = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (channel >= p.channels) return;
  Wide sum = 0;
#pragma unroll 16
  for (int part = 0; part < p.parts; ++part) sum += static_cast<const Wide*>(p.partials)[part * p.channels + channel];
  Out& out = reinterpret_cast<Out*>(p.grad_bias.data)[channel * p.grad_bias.stride[1]];
  if (p.accumulates) sum += Wide(out);
  out = Out(sum);
}

}  // namespace convprim
