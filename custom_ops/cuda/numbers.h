// Conversions, wide loads, and reductions whose order is fixed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

#include "common/program.h"
#include "cuda/ptx.h"

namespace predictor::cuda {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLargestHalf = 65504;

// Keeps a NaN, which fminf and fmaxf would drop.
template <typename T>
ON_DEVICE T Clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

template <typename Pair>
ON_DEVICE Pair AsPair(uint32_t bits) {
  return *reinterpret_cast<Pair*>(&bits);
}
template <typename Pair>
ON_DEVICE uint32_t AsBits(Pair pair) {
  return *reinterpret_cast<uint32_t*>(&pair);
}

// Two float16, which saturate, or two bfloat16. `low` is the first in memory.
ON_DEVICE uint32_t ToPair(bool is_half, float low, float high) {
  if (!is_half) return AsBits(__floats2bfloat162_rn(low, high));
  return AsBits(
      __floats2half2_rn(Clamp(low, -kLargestHalf, kLargestHalf), Clamp(high, -kLargestHalf, kLargestHalf)));
}
ON_DEVICE uint16_t ToSixteenBits(bool is_half, float value) { return ToPair(is_half, value, 0); }
ON_DEVICE float FromSixteenBits(bool is_half, uint16_t bits) {
  return is_half ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t{bits} << 16);
}

template <typename... T>
bool AreAligned(const T*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

// Four floats, of which the first `count` exist, and the others read as zeros. If aligned, all exist.
template <bool kIsAligned>
ON_DEVICE void LoadFour(float* to, const float* from, int count) {
  if constexpr (kIsAligned) {
    const float4 four = *reinterpret_cast<const float4*>(from);
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = i < count ? from[i] : 0;
  }
}

// As floats, or as float16 if T is uint16_t.
template <bool kIsAligned, typename T>
ON_DEVICE void StoreFour(T* to, const float* from, int count) {
  if constexpr (kIsAligned && sizeof(T) == 4) {
    *reinterpret_cast<float4*>(to) = {from[0], from[1], from[2], from[3]};
  } else if constexpr (kIsAligned) {
    *reinterpret_cast<uint2*>(to) = {ToPair(true, from[0], from[1]), ToPair(true, from[2], from[3])};
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < count) to[i] = sizeof(T) == 4 ? from[i] : ToSixteenBits(true, from[i]);
  }
}

// x * sigmoid(t)
ON_DEVICE float TimesSigmoid(float x, float t) { return __fdividef(x, 1 + __expf(t < -80 ? 80 : -t)); }

ON_DEVICE float Tanh(float x) { return TimesSigmoid(2, x + x) - 1; }

// SiLU, or GELU in its tanh form.
ON_DEVICE float Activate(Function gate, float x) {
  return TimesSigmoid(x, gate == Function::kGelu ? x * (kGeluLinear + kGeluCubic * x * x) : x);
}

struct Add {
  template <typename T>
  ON_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// Not for values that may be NaN: the lanes would disagree.
struct Larger {
  template <typename T>
  ON_DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Over each aligned run of kWidth lanes. The whole warp calls it, and every lane gets its run's result.
// With a stride, only lanes that are a multiple of it apart are combined.
template <int kWidth, int kStride = 1, typename T, typename Combine>
ON_DEVICE T AcrossLanes(T value, Combine combine) {
#pragma unroll
  for (int step = kWidth / 2; step >= kStride; step /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The whole block calls it, and every thread gets the result. It is also a barrier. In a block of fewer than
// 32 warps, the missing ones count as zeros.
template <typename T, typename Combine>
ON_DEVICE T AcrossBlock(T value, Combine combine) {
  __shared__ T of_warp[kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  value = AcrossLanes<kLanes>(value, combine);
  __syncthreads();  // the last call's values have been read
  if (lane == 0) of_warp[threadIdx.x / kLanes] = value;
  __syncthreads();
  return AcrossLanes<kLanes>(lane < blockDim.x / kLanes ? of_warp[lane] : T{}, combine);
}

}  // namespace predictor::cuda
