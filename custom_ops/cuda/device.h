// A stream, the scratch memory of the kernels on it, and the way that indices reach them.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <tuple>

#include "common/weight_layout.h"

namespace predictor::cuda {

inline void Check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would be blamed for it too
  throw std::runtime_error(std::string("CUDA failed in ") + what + ": " + cudaGetErrorString(error));
}

template <typename T>
struct HostSpan {
  const T* data;
  size_t count;

  size_t PaddedBytes() const { return RoundUp(count * sizeof(T), 16); }
};

enum class Scratch {
  kActivations,
  kAdapter,
  kQueries,
  kPartials,
  kWide,
  kAttended,
  kScores,
  kMarks,
  kResult,
  kStaged
};

// Not thread-safe. It lives as long as the process: at exit the runtime may be gone before a destructor runs.
class Device {
 public:
  // What each buffer starts with. Decoding fits in it, so only a large prefill makes one grow.
  static constexpr size_t kUsualBytes = 16 << 20;

  // A tight device has no spare scratch memory, so that a sanitizer sees any overrun. It is slow.
  explicit Device(bool is_tight = false) : is_tight_(is_tight) {}

  cudaStream_t stream() const { return stream_; }

  void UseStream(cudaStream_t stream) {
    if (stream == stream_) return;
    Synchronise();
    stream_ = stream;
  }

  void Synchronise() {
    Check(cudaStreamSynchronize(stream_), "a kernel");
    staged_bytes_ = 0;
  }

  template <typename Job>
  void Launch(const char* name, void (*kernel)(Job), dim3 grid, int threads, Job job) {
    void* arguments[] = {&job};
    Check(cudaLaunchKernel(kernel, grid, dim3(threads), arguments, 0, stream_), name);
  }

  // Uninitialised, and valid until the next call for the same use.
  template <typename T>
  T* Get(Scratch use, size_t count) {
    Buffer& buffer = buffers_[static_cast<int>(use)];
    if (!Fits(buffer, count * sizeof(T))) Replace(buffer, count * sizeof(T), cudaMalloc, cudaFree);
    return static_cast<T*>(buffer.data);
  }

  // Device copies of host arrays, for kernels launched before the next call. The arrays may be reused at
  // once. Each call takes fresh pinned memory, as earlier copies may still be queued; it waits only if none
  // is left.
  template <typename... T>
  std::tuple<const T*...> Stage(HostSpan<T>... spans) {
    const size_t bytes = (spans.PaddedBytes() + ...);
    if (!Fits(pinned_, bytes)) Replace(pinned_, bytes, cudaMallocHost, cudaFreeHost);
    if (staged_bytes_ + bytes > pinned_.bytes) Synchronise();
    uint8_t* to = Get<uint8_t>(Scratch::kStaged, bytes);
    uint8_t* from = static_cast<uint8_t*>(pinned_.data) + staged_bytes_;
    staged_bytes_ += bytes;
    size_t offset = 0;
    auto place = [&](auto span) {
      std::memcpy(from + offset, span.data, span.count * sizeof(*span.data));
      const auto* copy = reinterpret_cast<decltype(span.data)>(to + offset);
      offset += span.PaddedBytes();
      return copy;
    };
    std::tuple<const T*...> copies{place(spans)...};
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_), "a copy to the GPU");
    return copies;
  }

  void Copy(void* to, const void* from, size_t bytes) {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_), "a copy on the GPU");
  }

  // Waits for everything queued so far.
  void Fetch(void* host, const void* from, size_t bytes) {
    Check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, stream_), "a copy from the GPU");
    Synchronise();
  }

 private:
  struct Buffer {
    void* data = nullptr;
    size_t bytes = 0;
  };

  bool Fits(const Buffer& buffer, size_t bytes) const {
    return is_tight_ ? bytes == buffer.bytes : bytes <= buffer.bytes;
  }

  void Replace(Buffer& buffer, size_t bytes, cudaError_t (*allocate)(void**, size_t),
               cudaError_t (*release)(void*)) {
    Synchronise();
    void* data = buffer.data;
    buffer = {};
    if (data) Check(release(data), "freeing memory");
    if (!is_tight_) bytes = std::max(bytes + bytes / 2, kUsualBytes);
    Check(allocate(&data, bytes), "an allocation");
    buffer = {data, bytes};
  }

  const bool is_tight_;
  cudaStream_t stream_ = nullptr;
  Buffer buffers_[static_cast<int>(Scratch::kStaged) + 1], pinned_;
  size_t staged_bytes_ = 0;
};

}  // namespace predictor::cuda
