// As much of CUDA as the kernels use, on the CPU. Every thread of a block is a fiber.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One copy serves every block, so it keeps nothing across AwaitEarlierKernels. Barriers are held elsewhere.
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct EmulatedStream*;
enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute {
  cudaFuncAttributePreferredSharedMemoryCarveout,
  cudaFuncAttributeMaxDynamicSharedMemorySize
};
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 1 };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulation {

// Waits for the whole warp, and returns what the lane `from` brought.
uint64_t Shuffle(uint64_t value, unsigned from);
cudaError_t Launch(const cudaLaunchConfig_t& config, const void* function, std::function<void()> kernel);

template <typename To, typename From>
To BitCast(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(to) < sizeof(from) ? sizeof(to) : sizeof(from));
  return to;
}

}  // namespace emulation

cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value);
const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaMallocHost(void** data, size_t bytes) { return cudaMalloc(data, bytes); }
inline cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <typename Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job), const Job& job) {
  return emulation::Launch(*config, reinterpret_cast<const void*>(kernel), [kernel, job] { kernel(job); });
}

int __syncthreads_count(int holds);
inline void __syncthreads() { __syncthreads_count(0); }
inline void __syncwarp() { emulation::Shuffle(0, 0); }

template <typename T>
T __shfl_sync(unsigned, T value, unsigned from) {
  return emulation::BitCast<T>(emulation::Shuffle(emulation::BitCast<uint64_t>(value), from % 32));
}
template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  return __shfl_sync(lanes, value, threadIdx.x ^ mask);
}
template <typename T>
T __shfl_up_sync(unsigned lanes, T value, unsigned step) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 < step ? threadIdx.x : threadIdx.x - step);
}

template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
T min(T a, T b) {
  return a < b ? a : b;
}
template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
T max(T a, T b) {
  return a > b ? a : b;
}
template <typename T>
T atomicExch(T* to, T value) {
  const T old = *to;
  return *to = value, old;
}
template <typename T>
T atomicAdd(T* to, T value) {
  return atomicExch(to, *to + value);
}
inline int atomicOr(int* to, int value) { return atomicExch(to, *to | value); }
inline int __clzll(long long value) { return value ? __builtin_clzll(value) : 64; }
inline float __uint_as_float(uint32_t bits) { return emulation::BitCast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return emulation::BitCast<uint32_t>(value); }
inline int __float2int_rn(float value) { return value == value ? static_cast<int>(lrintf(value)) : 0; }
// These saturate, and make a NaN 0.
inline unsigned __float2uint_rz(float value) {
  return value >= 0x1p32f ? ~0U : value > 0 ? unsigned(value) : 0;
}
inline unsigned __float2uint_rn(float value) { return __float2uint_rz(rintf(value)); }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= ((uint64_t{high} << 32 | low) >> (picks >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
#define __expf expf
