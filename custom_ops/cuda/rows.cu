#include "cuda/numbers.h"
#include "cuda/rows.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 256, kMostRuns = 64;

// Grid: [rows].
__global__ void CopyRowsKernel(CopyRowsJob job) {
  LetNextKernelStart();
  AwaitEarlierKernels();  // the rows are written
  const size_t row = job.indices ? job.indices[blockIdx.x] : blockIdx.x;
  float* to = job.out + static_cast<size_t>(blockIdx.x) * job.stride;
  for (int i = threadIdx.x; i < job.width; i += kThreads) to[i] = job.x[row * job.width + i];
}

// Grid: [rows][runs of columns].
__global__ void __launch_bounds__(kThreads) PermuteKernel(PermuteJob job) {
  LetNextKernelStart();
  const size_t row = blockIdx.x;
  AwaitEarlierKernels();  // x is written
  for (int i = blockIdx.y * kThreads + threadIdx.x; i < job.width; i += gridDim.y * kThreads)
    job.out[row * job.width + i] = job.x[row * job.inputs + ColumnOf(job.columns[i], job.inputs)];
}

ON_DEVICE float Apply(Function function, float x, float y) {
  if (IsBinary(function)) return function == Function::kAdd ? x + y : x * y;
  if (function == Function::kSigmoid) return TimesSigmoid(1, x);
  return function == Function::kTanh ? Tanh(x) : Activate(function, x);
}

// Grid: [rows][runs of columns].
__global__ void __launch_bounds__(kThreads) ElementwiseKernel(ElementwiseJob job) {
  LetNextKernelStart();
  const size_t row = blockIdx.x;
  AwaitEarlierKernels();
  for (int i = blockIdx.y * kThreads + threadIdx.x; i < job.width; i += gridDim.y * kThreads) {
    const float x = job.x[row * job.width + i], y = job.y ? job.y[row * job.y_stride + i] : 0;
    job.out[row * job.width + i] = Apply(job.function, x, y);
  }
}

// Grid: [runs of all rows].
__global__ void __launch_bounds__(kThreads) NormRunsKernel(NormRunsJob job) {
  LetNextKernelStart();
  const auto [norm, size, bias] = job.norm;
  const size_t start = static_cast<size_t>(blockIdx.x) * size, first = start % job.width;
  const float* x = job.x + start;
  AwaitEarlierKernels();
  float squares = 0, mean = 0;
  if (bias) {
    for (int i = threadIdx.x; i < size; i += kThreads) mean += x[i];
    mean = AcrossBlock(mean, Add{}) / size;
  }
  for (int i = threadIdx.x; i < size; i += kThreads) squares += (x[i] - mean) * (x[i] - mean);
  const float factor = rsqrtf(AcrossBlock(squares, Add{}) / size + norm.epsilon);
  for (int i = threadIdx.x; i < size; i += kThreads)
    job.out[start + i] = (x[i] - mean) * factor * norm.weight[first + i] + (bias ? bias[first + i] : 0);
}

}  // namespace

void CopyRows(CopyRowsJob job, Device& device) {
  if (job.indices)
    std::tie(job.indices) = device.Stage(HostSpan<int32_t>{job.indices, static_cast<size_t>(job.rows)});
  device.Chain("copying rows", CopyRowsKernel, dim3(job.rows), kThreads, job);
}

void Permute(const PermuteJob& job, Device& device) {
  const dim3 grid(job.rows, std::min(CeilDiv(job.width, kThreads), kMostRuns));
  device.Chain("a permutation", PermuteKernel, grid, kThreads, job);
}

void Elementwise(const ElementwiseJob& job, Device& device) {
  const dim3 grid(job.rows, std::min(CeilDiv(job.width, kThreads), kMostRuns));
  device.Chain("an elementwise step", ElementwiseKernel, grid, kThreads, job);
}

void NormRuns(const NormRunsJob& job, Device& device) {
  const dim3 grid(static_cast<size_t>(job.rows) * (job.width / job.norm.size));
  device.Chain("a norm", NormRunsKernel, grid, kThreads, job);
}

}  // namespace predictor::cuda
