// A plain read of memory, against which passes are measured.
#include "cuda/kernels.h"
#include "cuda/numbers.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 256;
constexpr size_t kMostReaders = 2048;

struct ReadJob {
  const uint32_t* words;
  size_t count;
  uint32_t* of_block;
};

struct Xor {
  __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return a ^ b; }
};

__global__ void ReadKernel(ReadJob job) {
  uint32_t sum = 0;
  for (size_t i = 4 * (blockIdx.x * kThreads + threadIdx.x); i < job.count; i += 4 * gridDim.x * kThreads) {
    const uint4 four = *reinterpret_cast<const uint4*>(job.words + i);
    sum ^= four.x ^ four.y ^ four.z ^ four.w;
  }
  sum = AcrossBlock(sum, Xor{});
  if (threadIdx.x == 0) job.of_block[blockIdx.x] = sum;
}

}  // namespace

uint32_t ReadMemory(const uint32_t* words, size_t count, Device& device) {
  std::vector<uint32_t> sums(std::min(CeilDiv(count, 4 * kThreads), kMostReaders));
  const ReadJob job{words, count, device.Get<uint32_t>(Scratch::kResult, sums.size())};
  device.Launch("reading memory", ReadKernel, dim3(sums.size()), kThreads, job);
  device.Fetch(sums.data(), job.of_block, sums.size() * sizeof(uint32_t));
  uint32_t total = 0;
  for (uint32_t sum : sums) total ^= sum;
  return total;
}

}  // namespace predictor::cuda
