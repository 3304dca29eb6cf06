// A run of decoder layers, and the small steps around it.
#include "cuda/attention.h"
#include "cuda/kernels.h"
#include "cuda/linear.h"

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
  uint32_t sum = 0;
  for (size_t i = 4 * (blockIdx.x * kThreads + threadIdx.x); i < job.count; i += 4 * gridDim.x * kThreads) {
    const uint4 four = *reinterpret_cast<const uint4*>(job.words + i);
    sum ^= four.x ^ four.y ^ four.z ^ four.w;
  }
  sum = AcrossBlock(sum, Xor{});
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
  const int rows = job.plan.row_count, size = job.hidden_size;
  std::vector<int> windows;
  for (const Layer& layer : job.layers) windows.push_back(layer.variant.window);
  const AttentionPass pass =
      BeginAttention(job.plan, job.cache, job.heads, job.head_dim, job.frequencies, windows, device);
  // A product's parts are added to the residual by the norm that follows it.
  const float* residual = job.hidden;
  Parts added{};
  auto norm = [&](const float* weight, const Matrix& next, const Activations& cleared) {
    const Activations x = InputsFor(next, rows, size, Scratch::kNormed, device);
    Norm({rows, size, residual, added, job.out, weight, job.epsilon, x, cleared}, device);
    residual = job.out;
    return x;
  };
  int index = job.first_layer;
  for (const Layer& layer : job.layers) {
    const Parts qkv =
        Project(norm(layer.attention_norm, layer.qkv, {}), rows, layer.qkv, layer.qkv_adapter, device);
    Activations inner =
        InputsFor(layer.attention_out, rows, job.heads * job.head_dim, Scratch::kInner, device);
    Attend(pass, index++, qkv, layer.qkv_bias, layer.variant, inner, device);
    added = Project(inner, rows, layer.attention_out, layer.attention_out_adapter, device);
    inner = InputsFor(layer.down, rows, job.intermediate_size, Scratch::kInner, device);
    ProjectGated(norm(layer.mlp_norm, layer.gate_up, inner), rows, layer.gate_up, layer.gate_up_adapter,
                 inner, device);
    added = Project(inner, rows, layer.down, layer.down_adapter, device);
  }
  Norm({rows, size, residual, added, job.out, nullptr, 0, {}, {}}, device);
}

}  // namespace predictor::cuda
