// Attention for a float32 cache, with plain multiply-adds, over the same items and segments.
#include "cuda/attention.h"

namespace predictor::cuda {
namespace {

constexpr int kWarps = 4, kLaneValues = kLargestHead / kLanes;

// A warp takes one pair. A lane scores one key of each 32, and then adds its share of their values.
template <bool kIsWhole>
__global__ void __launch_bounds__(kWarps* kLanes, 4) Float32AttentionKernel(ItemJob job) {
  __shared__ float weights[kWarps][kLanes];
  __shared__ const float* values[kWarps][kLanes];
  LetNextKernelStart();
  const Item item = job.items[blockIdx.y];
  const int kv_head = blockIdx.x, lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int pair = blockIdx.z * kWarps + warp, head = kv_head * job.sharing + pair % job.sharing;
  const int row = item.first_row + pair / job.sharing, kernel_head = KernelHead(job.head_dim);
  AwaitEarlierKernels();
  if (pair >= item.rows * job.sharing) return;
  const int length = job.tokens[row].length, end = min(item.end, length);
  const float* query =
      static_cast<const float*>(job.queries) + (static_cast<size_t>(row) * job.heads + head) * kernel_head;

  float sums[kLaneValues] = {}, merged[kLaneValues] = {}, largest = kLowestScore, total = 0;
  Merge merge;
  for (int start = item.begin; start < end; start += kLanes) {
    const float* key = job.cache.Key<float>(kv_head, job.CacheSlot(item, min(start + lane, end - 1)));
    float score = 0;
#pragma unroll 4
    for (int dim = 0; dim < job.cache.dims; dim += 4) {
      float own[4], stored[4];
      LoadFour<true>(own, query + dim, 4), LoadFour<true>(stored, key + dim, 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) score = fmaf(own[i], stored[i], score);
    }
    if (job.soft_cap) score = job.Capped(score);
    if (job.Hides(length, start + lane)) score = -INFINITY;
    const float next = AcrossLanes<kLanes>(fmaxf(largest, score), Larger{}), kept = Exp2(largest - next);
    __syncwarp();  // the last keys' weights have been read
    weights[warp][lane] = Exp2(score - next), values[warp][lane] = key + job.cache.value_offset;
    largest = next, total = total * kept + weights[warp][lane];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      if (i * kLanes + lane >= job.head_dim) continue;
      sums[i] *= kept;
#pragma unroll 8
      for (int other = 0; other < kLanes; ++other)
        sums[i] = fmaf(weights[warp][other], values[warp][other][i * kLanes + lane], sums[i]);
    }
    if (start + kLanes < end && !(kIsWhole && StartsSegment(start + kLanes))) continue;
    total = AcrossLanes<kLanes>(total, Add{});
    if constexpr (kIsWhole) {
      merge.Take(largest, total), largest = kLowestScore, total = 0;
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) merged[i] = merge.Mix(merged[i], sums[i]), sums[i] = 0;
    }
  }

  const size_t partial = static_cast<size_t>(item.partial + row - item.first_row) * job.heads + head;
  if (!kIsWhole && lane == 0) job.weights[partial] = {largest, total};
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    const int dim = i * kLanes + lane;
    if (dim >= job.head_dim) continue;
    if constexpr (kIsWhole) {
      job.out.Store(row, head * job.head_dim + dim, {merged[i] * (1 / merge.total)});
    } else {
      job.partials[partial * kernel_head + dim] = sums[i];
    }
  }
}

}  // namespace

void AttendInFloat32(const ItemJob& job, int items, bool is_whole, Device& device) {
  const dim3 grid(job.cache.kv_heads, items, CeilDiv(std::max(job.sharing, kItemPairs), kWarps));
  device.Chain("attention", is_whole ? Float32AttentionKernel<true> : Float32AttentionKernel<false>, grid,
               kWarps * kLanes, job);
}

}  // namespace predictor::cuda
