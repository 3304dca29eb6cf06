// Conversions, wide loads, and reductions whose order is fixed.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

namespace predictor::cuda {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLargestHalf = 65504;

// Keeps a NaN, which fminf and fmaxf would drop.
template <typename T>
__device__ __forceinline__ T Clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

__device__ __forceinline__ uint32_t ToHalf(float value) {
  return __half_as_ushort(__float2half_rn(Clamp(value, -kLargestHalf, kLargestHalf)));
}

// These two read the low 16 bits.
__device__ __forceinline__ float FromHalf(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}
__device__ __forceinline__ float FromBfloat16(uint32_t bits) { return __uint_as_float(bits << 16); }

__device__ __forceinline__ uint32_t ToBfloat16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// `from` is aligned to the whole load: 1, 2 or 4 words.
template <int kCount>
__device__ __forceinline__ void LoadWords(uint32_t* to, const void* from) {
  if constexpr (kCount == 4) {
    const uint4 words = *static_cast<const uint4*>(from);
    to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
  } else if constexpr (kCount == 1) {
    to[0] = *static_cast<const uint32_t*>(from);
  } else {
    const uint2 words = *static_cast<const uint2*>(from);
    to[0] = words.x, to[1] = words.y;
  }
}

// Eight float or float16 values, aligned to 16 bytes.
template <typename T>
__device__ __forceinline__ void LoadEight(float (&to)[8], const T* from) {
  uint32_t words[8];
  LoadWords<4>(words, from);
  if constexpr (sizeof(T) == 4) LoadWords<4>(words + 4, from + 4);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    to[i] = sizeof(T) == 4 ? __uint_as_float(words[i]) : FromHalf(words[i / 2] >> (i % 2 * 16));
  }
}

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Not for values that may be NaN: the lanes would disagree.
struct Larger {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Over each aligned run of kWidth lanes. The whole warp calls it, and every lane gets its run's result.
template <int kWidth, typename T, typename Combine>
__device__ __forceinline__ T AcrossLanes(T value, Combine combine) {
#pragma unroll
  for (int step = kWidth / 2; step > 0; step /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The whole block calls it, and every thread gets the result. It is also a barrier.
template <int kThreads, typename T, typename Combine>
__device__ __forceinline__ T AcrossBlock(T value, Combine combine) {
  __shared__ T of_warp[kThreads / kLanes];
  value = AcrossLanes<kLanes>(value, combine);
  if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = value;
  __syncthreads();
  value = of_warp[0];
#pragma unroll
  for (int warp = 1; warp < kThreads / kLanes; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

}  // namespace predictor::cuda
