// A run of decoder layers, and the small steps around it.
#include "cuda/kernels.h"
#include "cuda/numbers.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 256;
constexpr size_t kMostReaders = 2048;

// Grid: [rows].
__global__ void TakeRowsKernel(TakeRowsJob job) {
  const float* from = job.x + static_cast<size_t>(job.indices[blockIdx.x]) * job.width;
  float* to = job.out + static_cast<size_t>(blockIdx.x) * job.width;
  for (int i = threadIdx.x; i < job.width; i += kThreads) to[i] = from[i];
}

struct ReadJob {
  const uint32_t* words;
  size_t count;
  uint32_t* of_block;
};

struct Xor {
  __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return a ^ b; }
};

__global__ void ReadKernel(ReadJob job) {
  uint32_t sum = 0, four[4];
  for (size_t i = 4 * (blockIdx.x * kThreads + threadIdx.x); i < job.count; i += 4 * gridDim.x * kThreads) {
    LoadWords<4>(four, job.words + i);
    sum ^= four[0] ^ four[1] ^ four[2] ^ four[3];
  }
  sum = AcrossBlock<kThreads>(sum, Xor{});
  if (threadIdx.x == 0) job.of_block[blockIdx.x] = sum;
}

}  // namespace

void TakeRows(TakeRowsJob job, Device& device) {
  std::tie(job.indices) = device.Stage(HostSpan<int32_t>{job.indices, static_cast<size_t>(job.rows)});
  device.Launch("taking rows", TakeRowsKernel, dim3(job.rows), kThreads, job);
}

uint32_t ReadMemory(const uint32_t* words, size_t count, Device& device) {
  std::vector<uint32_t> sums(std::min(CeilDiv(count, 4 * kThreads), kMostReaders));
  const ReadJob job{words, count, device.Get<uint32_t>(Scratch::kResult, sums.size())};
  device.Launch("reading memory", ReadKernel, dim3(sums.size()), kThreads, job);
  device.Fetch(sums.data(), job.of_block, sums.size() * sizeof(uint32_t));
  uint32_t total = 0;
  for (uint32_t sum : sums) total ^= sum;
  return total;
}

void RunLayers(const DecoderJob& job, Device& device) {
  const int rows = job.staged.plan.row_count, size = job.hidden_size, inner = job.intermediate_size;
  const int attended_size = job.heads * job.head_dim;
  const int qkv_size = attended_size + 2 * job.cache.kv_heads * job.head_dim;
  float* wide = device.Get<float>(Scratch::kWide, static_cast<size_t>(rows) * std::max(qkv_size, inner));
  float* attended = device.Get<float>(Scratch::kAttended, static_cast<size_t>(rows) * attended_size);
  float* hidden = job.hidden;
  int index = job.first_layer;
  for (const Layer& layer : job.layers) {
    Linear({hidden, rows, size, layer.attention_norm, job.epsilon, layer.qkv, nullptr, false, wide, qkv_size,
            layer.qkv_adapter, layer.qkv_bias},
           device);
    Attention({wide, job.frequencies, job.staged, job.cache, index++, job.heads, job.head_dim, attended,
               layer.variant},
              device);
    Linear({attended, rows, attended_size, nullptr, 0, layer.attention_out, hidden, false, hidden, size,
            layer.attention_out_adapter},
           device);
    Linear({hidden, rows, size, layer.mlp_norm, job.epsilon, layer.gate_up, nullptr, true, wide, inner,
            layer.gate_up_adapter},
           device);
    Linear({wide, rows, inner, nullptr, 0, layer.down, hidden, false, hidden, size, layer.down_adapter},
           device);
  }
}

}  // namespace predictor::cuda
