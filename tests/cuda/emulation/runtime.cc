// The card, its memory and its one stream.
//
// When work is deferred, one block of an overlapped kernel runs as far as it can before the kernel in front
// of it has begun. So a read or a write before AwaitEarlierKernels meets the earliest state that hardware
// allows.
#include <cstdlib>

#include "block.h"
#include "cuda/ptx.h"

// A small Hopper, so that tiny matrices fill it.
emulation::Controls emulation_controls = {0, 0, 1, 4, 227 << 10, 1 << 30, 0, 0, 0};

namespace emulation {
namespace {

constexpr size_t kUsualSharedBytes = 48 << 10;

struct Work {
  Kernel kernel;  // a copy has no threads
  bool overlaps;
  std::unique_ptr<Block> early;
};
std::deque<Work> queued;
std::map<const void*, size_t> allowed_shared_bytes;

void RunQueued() {
  for (; !queued.empty(); queued.pop_front()) {
    for (size_t i = 1; i < queued.size() && queued[i].overlaps && queued[i - 1].kernel.threads.x; ++i) {
      if (i > 1 && !queued[i - 1].early->lets_next_start) break;
      if (!queued[i].early) (queued[i].early = std::make_unique<Block>(queued[i].kernel, 0))->Run(true);
    }
    const auto& [kernel, _, early] = queued.front();
    if (!kernel.threads.x) kernel.run();
    const int blocks = kernel.threads.x ? kernel.grid.x * kernel.grid.y * kernel.grid.z : 0;
    for (int index = 0; index < blocks; ++index)
      early&& index == 0 ? early->Run(false) : Block(kernel, index).Run(false);
  }
}

cudaError_t Enqueue(Kernel kernel, bool overlaps) {
  queued.push_back({std::move(kernel), overlaps, nullptr});
  if (!emulation_controls.is_deferred) RunQueued();
  return cudaSuccess;
}

}  // namespace

cudaError_t Launch(const cudaLaunchConfig_t& config, const void* function, std::function<void()> kernel) {
  const dim3 &grid = config.gridDim, &threads = config.blockDim;
  const size_t allowed = allowed_shared_bytes.emplace(function, kUsualSharedBytes).first->second;
  const bool overlaps = config.numAttrs && config.attrs->val.programmaticStreamSerializationAllowed;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads.x || threads.x > 1024 ||
      threads.x % kLanes || config.dynamicSmemBytes > allowed ||
      (overlaps && !emulation_controls.is_hopper)) {
    return cudaErrorInvalidConfiguration;
  }
  return Enqueue({std::move(kernel), grid, threads, config.dynamicSmemBytes}, overlaps);
}

}  // namespace emulation

bool predictor::cuda::RunsHopperCode() { return emulation_controls.is_hopper; }
void predictor::cuda::LetNextKernelStart() { emulation::block->lets_next_start = true; }
void predictor::cuda::AwaitEarlierKernels() { emulation::block->Pause(emulation::Fiber::kAtEarlierKernels); }

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (bytes > static_cast<size_t>(emulation_controls.free_bytes)) return cudaErrorMemoryAllocation;
  ++emulation_controls.allocations;
  *data = std::memset(std::malloc(bytes), 0xff, bytes);  // NaN in every float type
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  cudaStreamSynchronize(nullptr);
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) emulation_controls.fetched_bytes += bytes;
  return emulation::Enqueue({[=] { std::memcpy(to, from, bytes); }, {}, dim3(0), 0}, false);
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  ++emulation_controls.synchronisations;
  emulation::RunQueued();
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = emulation_controls.free_bytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const auto& card = emulation_controls;
  *value = attribute == cudaDevAttrMultiProcessorCount ? card.multiprocessors : card.shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > emulation_controls.shared_bytes) return cudaErrorInvalidConfiguration;
  emulation::allowed_shared_bytes[function] = value;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}
