#include "cuda/device.h"
#include "cuda/ptx.h"

namespace predictor::cuda {
namespace {

// The driver picks among the library's builds, so only the code itself knows which one runs.
__global__ void PathKernel(int* is_hopper) { *is_hopper = RunsHopperCode(); }

}  // namespace

Card Device::ReadCard() {
  Card card{};
  size_t free;
  Check(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, 0), "reading the card");
  Check(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0),
        "reading the card");
  Check(cudaMemGetInfo(&free, &card.memory), "reading the card");
  int is_hopper, *on_device = Get<int>(Scratch::kResult, 1);
  Launch("the first kernel", PathKernel, dim3(1), 32, on_device);
  Fetch(&is_hopper, on_device, sizeof(is_hopper));
  card.is_hopper = is_hopper;
  return card;
}

void Device::Prepare(const void* kernel) {
  if (prepared_.count(kernel)) return;
  // Kernels share a multiprocessor only if they divide its memory alike.
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
        "loading a kernel");
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, MostDynamicShared()),
        "loading a kernel");
  prepared_.insert(kernel);
}

}  // namespace predictor::cuda
