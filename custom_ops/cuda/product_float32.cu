// The product in float32. The tensor cores would round it to 10 bits, so it takes plain multiply-adds.
#include "cuda/product.h"
#include "cuda/strips.h"

namespace predictor::cuda {
namespace {

// Grid: [runs of kRows rows][tiles of outputs][parts]. A warp takes a strip.
template <int kRows>
__global__ void __launch_bounds__(kTileStrips* kLanes) Float32ProductKernel(ProductJob job) {
  LetNextKernelStart();
  const int lane = threadIdx.x % kLanes, strip = blockIdx.y * kTileStrips + threadIdx.x / kLanes;
  const int first_row = blockIdx.x * kRows;
  const unsigned steps = Steps(job.weight), end = (blockIdx.z + 1) * steps / gridDim.z;
  AwaitEarlierKernels();
  const int expert = job.rows.experts ? job.rows.experts[first_row / job.rows.run] : 0;
  if (expert < 0) return;
  const int stored = expert * Tiles(job.weight) * kTileStrips + strip;
  float sums[kRows][2] = {};
  for (unsigned step = blockIdx.z * steps / gridDim.z; step < end; ++step) {
    Strip<Format::kFloat32> weights;
    weights.Load(StripAt(job.weight, Format::kFloat32, stored, step), lane);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float* inputs = job.x.Floats(min(first_row + row, job.rows.count - 1)) + step * kStepInputs;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const float2 x = *reinterpret_cast<const float2*>(inputs + InputOf(lane, i));
        float& sum = sums[row][i % 2];
        sum = fmaf(weights.Value(i, 1), x.y, fmaf(weights.Value(i, 0), x.x, sum));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) {
    const float sum = AcrossLanes<4>(sums[i / 2][i % 2], Add{});
    const int row = first_row + i / 2, output = OutputOf(strip, lane, i % 2);
    if (lane % 4 == 0 && row < job.rows.count && output < job.stride)
      job.parts[(static_cast<size_t>(blockIdx.z) * job.rows.count + row) * job.stride + output] = sum;
  }
}

}  // namespace

void MultiplyFloat32(const ProductJob& job, Device& device) {
  const int rows = job.rows.count > 4 ? 16 : 4;
  device.Chain("a product", rows == 4 ? Float32ProductKernel<4> : Float32ProductKernel<16>,
               dim3(CeilDiv(job.rows.count, rows), Tiles(job.weight), job.part_count), kTileStrips * kLanes,
               job);
}

}  // namespace predictor::cuda
