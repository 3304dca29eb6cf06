// A stream on a card, the scratch memory of the kernels on it, and the way that indices reach them.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <unordered_set>
#include <vector>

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

template <typename T>
HostSpan<T> SpanOf(const std::vector<T>& values) {
  return {values.data(), values.size()};
}

enum class Scratch {
  kValues,  // of a program
  kNormed,
  kInner,  // what attention or a gate gives to the next product
  kParts,
  kAdapterInput,
  kAdapterParts,
  kRoutes,
  kPlan,
  kRotations,
  kQueries,
  kUnroundedKeys,
  kTokensInOrder,
  kPartials,
  kSteps,
  kRecurrent,
  kScores,
  kResult,
  kStaged
};

// What a small kernel may take for an optional use, and still fit beside a product.
constexpr int kModestSharedBytes = 32 << 10;

struct Card {
  int multiprocessors;
  int shared_bytes;  // the most that a block can have
  size_t memory;
  bool is_hopper;  // whether the code that was loaded for it is that of sm_90a
};

// Not thread-safe. It lives as long as the process: at exit the runtime may be gone before a destructor runs.
class Device {
 public:
  // What each buffer starts with. Decoding fits in it, so only a large prefill makes one grow.
  static constexpr size_t kUsualBytes = 16 << 20;
  static constexpr int kCopies = 2;  // as many as the kinds of attention that a model alternates

  const Card& card() { return card_ ? *card_ : card_.emplace(ReadCard()); }

  // Each op starts with this.
  void UseStream(cudaStream_t stream) {
    is_chained_ = false;
    if (stream == stream_) return;
    Synchronise();
    stream_ = stream;
  }

  void Synchronise() {
    Check(cudaStreamSynchronize(stream_), "a kernel");
    staged_bytes_ = 0;
  }

  template <typename Job>
  void Launch(const char* name, void (*kernel)(Job), dim3 grid, int threads, const Job& job) {
    const cudaLaunchConfig_t config{grid, dim3(threads), 0, stream_, nullptr, 0};
    is_chained_ = false;
    Check(cudaLaunchKernelEx(&config, kernel, job), name);
  }

  // On Hopper, the kernel may start before the chained ones in front of it have ended. It must call
  // AwaitEarlierKernels, and until then may write nothing global, and read only what was there before the
  // chain began: weights, the plan, and what Launch or Stage made. Either of those ends a chain.
  template <typename Job>
  void Chain(const char* name, void (*kernel)(Job), dim3 grid, int threads, const Job& job,
             size_t shared_bytes = 0) {
    Prepare(reinterpret_cast<const void*>(kernel));
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const unsigned overlaps = card().is_hopper && is_chained_;
    const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, stream_, &overlap, overlaps};
    Check(cudaLaunchKernelEx(&config, kernel, job), name);
    is_chained_ = true;
  }

  // The most that a chained kernel may ask for, which leaves room for its static shared memory.
  int MostDynamicShared() { return card().shared_bytes - (3 << 10); }

  // Uninitialised, and valid until the next call for the same use and copy.
  template <typename T>
  T* Get(Scratch use, size_t count, int copy = 0) {
    Buffer& buffer = buffers_[copy][static_cast<int>(use)];
    if (!Fits(buffer, count * sizeof(T))) Replace(buffer, count * sizeof(T), cudaMalloc, cudaFree);
    return static_cast<T*>(buffer.data);
  }

  // Device copies of host arrays, for kernels launched before the next call. The arrays may be reused at
  // once. Each call takes fresh pinned memory, as earlier copies may still be queued; it waits only if none
  // is left.
  template <typename... T>
  std::tuple<const T*...> Stage(HostSpan<T>... spans) {
    return StageAs(Scratch::kStaged, 0, spans...);
  }

  template <typename... T>
  std::tuple<const T*...> StageAs(Scratch use, int copy, HostSpan<T>... spans) {
    const size_t bytes = (spans.PaddedBytes() + ...);
    if (!Fits(pinned_, bytes)) Replace(pinned_, bytes, cudaMallocHost, cudaFreeHost);
    if (staged_bytes_ + bytes > pinned_.bytes) Synchronise();
    uint8_t* to = Get<uint8_t>(use, bytes, copy);
    uint8_t* from = static_cast<uint8_t*>(pinned_.data) + staged_bytes_;
    staged_bytes_ += bytes;
    size_t offset = 0;
    auto place = [&](auto span) {
      if (span.count) std::memcpy(from + offset, span.data, span.count * sizeof(*span.data));
      const auto* placed = reinterpret_cast<decltype(span.data)>(to + offset);
      offset += span.PaddedBytes();
      return placed;
    };
    std::tuple<const T*...> copies{place(spans)...};
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_), "a copy to the GPU");
    is_chained_ = false;
    return copies;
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

  // A build for a sanitizer has no spare scratch memory, so that any overrun is seen. It is slow.
#ifdef PREDICTOR_TIGHT_SCRATCH
  static constexpr bool kIsTight = true;
#else
  static constexpr bool kIsTight = false;
#endif

  static bool Fits(const Buffer& buffer, size_t bytes) {
    return kIsTight ? bytes == buffer.bytes : bytes <= buffer.bytes;
  }

  Card ReadCard();
  void Prepare(const void* kernel);

  void Replace(Buffer& buffer, size_t bytes, cudaError_t (*allocate)(void**, size_t),
               cudaError_t (*release)(void*)) {
    Synchronise();
    void* data = buffer.data;
    buffer = {};
    if (data) Check(release(data), "freeing memory");
    if (!kIsTight) bytes = std::max(bytes + bytes / 2, kUsualBytes);
    Check(allocate(&data, bytes), "an allocation");
    buffer = {data, bytes};
  }

  std::optional<Card> card_;
  std::unordered_set<const void*> prepared_;
  bool is_chained_ = false;
  cudaStream_t stream_ = nullptr;
  Buffer buffers_[kCopies][static_cast<int>(Scratch::kStaged) + 1], pinned_;
  size_t staged_bytes_ = 0;
};

}  // namespace predictor::cuda
