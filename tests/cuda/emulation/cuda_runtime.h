// As much of CUDA as the kernels use, on the CPU. Every thread of a block is a fiber; blocks run one by one.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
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
extern dim3 threadIdx, blockIdx, gridDim;

using cudaStream_t = struct EmulatedStream*;
enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };

namespace emulation {

using Slot = uint32_t[6];

// Waits for the whole warp, and returns what each lane brought.
const Slot* Exchange(const void* data, size_t bytes);
cudaError_t Launch(dim3 grid, dim3 block, std::function<void()> kernel);

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace emulation

void __syncthreads();
cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaMallocHost(void** data, size_t bytes) { return cudaMalloc(data, bytes); }
inline cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <typename Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t) {
  return emulation::Launch(grid, block, [kernel, job = *static_cast<Job*>(arguments[0])] { kernel(job); });
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  std::memcpy(&value, emulation::Exchange(&value, sizeof(T))[threadIdx.x % 32 ^ mask], sizeof(T));
  return value;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline void atomicAdd(int* to, int value) { *to += value; }
inline void atomicOr(int* to, int value) { *to |= value; }
inline uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline float __uint_as_float(uint32_t bits) { return emulation::BitCast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return emulation::BitCast<uint32_t>(value); }
inline int __float2int_rn(float value) { return value == value ? static_cast<int>(lrintf(value)) : 0; }
