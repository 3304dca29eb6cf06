#include "cuda/experts.h"
#include "cuda/linear.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 128, kSortThreads = 512;

struct Pair {
  int expert, slot;
  float weight;
};

struct Job {
  ExpertRows rows;
  Router router;
  Pair* pairs;  // [rows][chosen], the best expert first
  int32_t* tile_experts;
  int tiles, tile;
  Activations gathered, inner;
  Parts results;
};

// Grid: [rows], a warp each. Of equal scores, the first wins. A NaN reaches the result through the weights.
__global__ void __launch_bounds__(kLanes) RouteKernel(Job job) {
  __shared__ float chances[kMostExperts], scores[kMostExperts];  // a lane touches only its own
  LetNextKernelStart();
  const Router& router = job.router;
  const float* logits = job.rows.logits + static_cast<size_t>(blockIdx.x) * router.experts;
  Pair* pairs = job.pairs + static_cast<size_t>(blockIdx.x) * router.chosen;
  const int lane = threadIdx.x;
  AwaitEarlierKernels();  // the logits are written
  float largest = -INFINITY, total = 0, kept = 0;
  for (int e = lane; e < router.experts; e += kLanes) largest = fmaxf(largest, logits[e]);
  largest = AcrossLanes<kLanes>(largest, Larger{});
  for (int e = lane; e < router.experts; e += kLanes) total += chances[e] = expf(logits[e] - largest);
  total = AcrossLanes<kLanes>(total, Add{});
  for (int e = lane; e < router.experts; e += kLanes) scores[e] = RouterScore(chances[e] /= total, router, e);
  for (int rank = 0; rank < router.chosen; ++rank) {
    float own = -INFINITY;
    int best = 0;
    for (int e = lane; e < router.experts; e += kLanes)
      if (scores[e] > own) own = scores[e], best = e;
    const bool has_top = own == AcrossLanes<kLanes>(own, Larger{});
    best = -AcrossLanes<kLanes>(has_top ? -best : -kMostExperts, Larger{});
    float weight = 0;
    if (best % kLanes == lane) weight = chances[best], scores[best] = -INFINITY;
    kept += weight = __shfl_sync(kAllLanes, weight, best % kLanes);
    if (rank % kLanes == lane) pairs[rank] = {best, 0, weight};
  }
  for (int rank = lane; router.renormalises && rank < router.chosen; rank += kLanes)
    pairs[rank].weight /= kept;
}

// One block.
__global__ void __launch_bounds__(kSortThreads) SortKernel(Job job) {
  __shared__ int counts[kMostExperts], first_tiles[kMostExperts + 1];
  LetNextKernelStart();
  const int experts = job.router.experts, pairs = job.rows.rows * job.router.chosen;
  AwaitEarlierKernels();  // the rows are routed
  for (int e = threadIdx.x; e < experts; e += kSortThreads) counts[e] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < pairs; i += kSortThreads)
    job.pairs[i].slot = atomicAdd(counts + job.pairs[i].expert, 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    int tiles = first_tiles[0] = 0;
    for (int e = 0; e < experts; ++e) first_tiles[e + 1] = tiles += CeilDiv(counts[e], job.tile);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < pairs; i += kSortThreads)
    job.pairs[i].slot += first_tiles[job.pairs[i].expert] * job.tile;
  for (int e = threadIdx.x; e < experts; e += kSortThreads)
    for (int tile = first_tiles[e]; tile < first_tiles[e + 1]; ++tile) job.tile_experts[tile] = e;
  for (int tile = first_tiles[experts] + threadIdx.x; tile < job.tiles; tile += kSortThreads)
    job.tile_experts[tile] = -1;
}

// Grid: [pairs][runs of inputs]. A thread takes two.
__global__ void __launch_bounds__(kThreads) GatherKernel(Job job) {
  LetNextKernelStart();
  const float* x = job.rows.x + static_cast<size_t>(blockIdx.x / job.router.chosen) * job.rows.inputs;
  const int first = 2 * (blockIdx.y * kThreads + threadIdx.x);
  AwaitEarlierKernels();  // the pairs have their slots
  const int slot = job.pairs[blockIdx.x].slot;
  auto load = [&](int input) { return input < job.rows.inputs ? x[input] : 0; };
  if (first < job.gathered.padded) job.gathered.Store(slot, first, {load(first), load(first + 1)});
  if (blockIdx.y == 0) job.inner.ClearPadding(slot);
}

// Grid: [rows][runs of columns]. A thread takes four.
__global__ void __launch_bounds__(kThreads) MixKernel(Job job) {
  LetNextKernelStart();
  const int column = 4 * (blockIdx.y * kThreads + threadIdx.x), count = job.rows.width - column;
  const size_t at = static_cast<size_t>(blockIdx.x) * job.rows.width + column;
  const Pair* pairs = job.pairs + static_cast<size_t>(blockIdx.x) * job.router.chosen;
  AwaitEarlierKernels();  // the experts have ended
  if (count <= 0) return;
  float sum[4] = {}, own[4];
  for (int rank = 0; rank < job.router.chosen; ++rank) {
    job.results.Sum<true>(own, pairs[rank].slot, column, 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] = fmaf(own[i], pairs[rank].weight, sum[i]);
  }
  if (job.rows.add) {
    LoadFour<false>(own, job.rows.add + at, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += own[i];
  }
  StoreFour<false>(job.rows.out + at, sum, count);
}

}  // namespace

void RunExperts(const program::Experts& own, const ExpertRows& rows, Device& device) {
  const int pairs = rows.rows * own.router.chosen;
  int tile = kFewestExpertRows;
  while (tile < std::min(pairs / own.router.experts, kMostExpertRows)) tile *= 2;
  // An expert's first slot opens a tile, and so does each later multiple of the tile.
  const int woken = std::min(pairs, own.router.experts);
  const int tiles = rows.rows <= tile ? woken : woken + (pairs - woken) / tile;
  int32_t* memory = device.Get<int32_t>(Scratch::kRoutes, tiles + pairs * (sizeof(Pair) / sizeof(int32_t)));
  const Rows slots{tiles * tile, memory, tile};
  Job job{rows,
          own.router,
          reinterpret_cast<Pair*>(memory + tiles),
          memory,
          tiles,
          tile,
          InputsFor(own.gate_up, slots, rows.inputs, Scratch::kNormed, device),
          InputsFor(own.down, slots, own.inner, Scratch::kInner, device),
          {}};
  device.Chain("the router", RouteKernel, dim3(rows.rows), kLanes, job);
  device.Chain("sorting by expert", SortKernel, dim3(1), kSortThreads, job);
  device.Chain("gathering by expert", GatherKernel, dim3(pairs, CeilDiv(job.gathered.padded, 2 * kThreads)),
               kThreads, job);
  ProjectGated(job.gathered, slots, own.gate_up, own.gate_up_adapter, own.gate, job.inner, device);
  job.results = Project(job.inner, slots, own.down, own.down_adapter, device);
  device.Chain("mixing the experts", MixKernel, dim3(rows.rows, CeilDiv(rows.width, 4 * kThreads)), kThreads,
               job);
}

}  // namespace predictor::cuda
