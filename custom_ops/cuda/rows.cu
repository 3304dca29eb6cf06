#include "cuda/numbers.h"
#include "cuda/rows.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 256, kMostRuns = 64;

// Grid: [rows].
__global__ void CopyRowsKernel(CopyRowsJob job) {
  const size_t row = job.indices ? job.indices[blockIdx.x] : blockIdx.x;
  float* to = job.out + static_cast<size_t>(blockIdx.x) * job.stride;
  for (int i = threadIdx.x; i < job.width; i += kThreads) to[i] = job.x[row * job.width + i];
}

// Grid: [rows][runs of columns].
__global__ void __launch_bounds__(kThreads) ElementwiseKernel(ElementwiseJob job) {
  LetNextKernelStart();
  const size_t row = blockIdx.x;
  AwaitEarlierKernels();
  for (int i = blockIdx.y * kThreads + threadIdx.x; i < job.width; i += gridDim.y * kThreads) {
    const float x = job.x[row * job.width + i], y = job.y[row * job.y_stride + i];
    job.out[row * job.width + i] = job.multiplies ? x * y : x + y;
  }
}

// Grid: [runs of all rows].
__global__ void __launch_bounds__(kThreads) NormRunsKernel(NormRunsJob job) {
  LetNextKernelStart();
  const size_t start = static_cast<size_t>(blockIdx.x) * job.size;
  const float *x = job.x + start, *weight = job.norm.weight + start % job.width;
  AwaitEarlierKernels();
  float squares = 0;
  for (int i = threadIdx.x; i < job.size; i += kThreads) squares += x[i] * x[i];
  const float factor = rsqrtf(AcrossBlock(squares, Add{}) / job.size + job.norm.epsilon);
  for (int i = threadIdx.x; i < job.size; i += kThreads) job.out[start + i] = x[i] * factor * weight[i];
}

}  // namespace

void CopyRows(CopyRowsJob job, Device& device) {
  if (job.indices)
    std::tie(job.indices) = device.Stage(HostSpan<int32_t>{job.indices, static_cast<size_t>(job.rows)});
  device.Launch("copying rows", CopyRowsKernel, dim3(job.rows), kThreads, job);
}

void Elementwise(const ElementwiseJob& job, Device& device) {
  const dim3 grid(job.rows, std::min(CeilDiv(job.width, kThreads), kMostRuns));
  device.Chain("an elementwise step", ElementwiseKernel, grid, kThreads, job);
}

void NormRuns(const NormRunsJob& job, Device& device) {
  const dim3 grid(static_cast<size_t>(job.rows) * (job.width / job.size));
  device.Chain("RMSNorm", NormRunsKernel, grid, kThreads, job);
}

}  // namespace predictor::cuda
