// Each slice of a row finds its own best columns and its share of the softmax, so that one row fills the
// card. A second kernel merges the slices. They depend on the row's width alone.
#include <cfloat>

#include "cuda/ranking.h"
#include "cuda/rows.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 256, kOwnColumns = 8, kSliceColumns = kThreads * kOwnColumns;

struct Pass {
  TopJob job;
  int slices;
  Rank* ranks;  // [rows][slices][count], the best first
  float* sums;  // [rows][slices], of exp(x - the slice's best)
};

// The whole block calls it, and gets the best of all. Thread i gets the i-th best in `own_place`.
// `best_below(rank)` looks among the thread's own candidates.
template <typename BestBelow>
ON_DEVICE Rank FindBest(int count, const BestBelow& best_below, Rank& own_place) {
  Rank own = best_below(~Rank{0}), first = 0;
  for (int place = 0; place < count; ++place) {
    const Rank best = AcrossBlock(own, Larger{});
    if (place == 0) first = best;
    if (place == static_cast<int>(threadIdx.x)) own_place = best;
    if (own == best && place + 1 < count) own = best_below(best);
  }
  return first;
}

// Grid: [rows x slices]. NaN ranks as the lowest number does.
__global__ void __launch_bounds__(kThreads) TopOfSliceKernel(Pass pass) {
  LetNextKernelStart();
  const TopJob& job = pass.job;
  const float* row = job.x + static_cast<size_t>(blockIdx.x / pass.slices) * job.width;
  const int first = blockIdx.x % pass.slices * kSliceColumns + threadIdx.x;
  AwaitEarlierKernels();  // x is written
  float x[kOwnColumns];
#pragma unroll
  for (int i = 0; i < kOwnColumns; ++i)
    x[i] = first + i * kThreads < job.width ? fmaxf(row[first + i * kThreads], -FLT_MAX) : -INFINITY;
  auto best_below = [&](Rank limit) {
    Rank best = 0;
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i)
      if (const Rank rank = RankOf(x[i], first + i * kThreads); rank < limit) best = Larger{}(best, rank);
    return best;
  };
  Rank own = 0;
  const float largest = LogitOf(FindBest(job.count, best_below, own));
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOwnColumns; ++i) sum += __expf(x[i] - largest);
  sum = AcrossBlock(sum, Add{});
  const size_t slice = blockIdx.x;
  if (static_cast<int>(threadIdx.x) < job.count) pass.ranks[slice * job.count + threadIdx.x] = own;
  if (threadIdx.x == 0) pass.sums[slice] = sum;
}

// Grid: [rows].
__global__ void __launch_bounds__(kThreads) TopOfRowKernel(Pass pass) {
  LetNextKernelStart();
  const TopJob& job = pass.job;
  const size_t first_slice = static_cast<size_t>(blockIdx.x) * pass.slices;
  const Rank* ranks = pass.ranks + first_slice * job.count;
  AwaitEarlierKernels();  // the slices are ranked
  auto best_below = [&](Rank limit) {
    Rank best = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < pass.slices * job.count; i += kThreads)
      if (ranks[i] < limit) best = Larger{}(best, ranks[i]);
    return best;
  };
  Rank own = 0;
  const float largest = LogitOf(FindBest(job.count, best_below, own));
  float sum = 0;
  for (int slice = threadIdx.x; slice < pass.slices; slice += kThreads)
    sum = fmaf(pass.sums[first_slice + slice], __expf(LogitOf(ranks[slice * job.count]) - largest), sum);
  sum = AcrossBlock(sum, Add{});
  if (static_cast<int>(threadIdx.x) >= job.count) return;
  float* out = job.out + static_cast<size_t>(blockIdx.x) * 2 * job.count + threadIdx.x;
  out[0] = job.tokens ? job.tokens[TokenOf(own)] : TokenOf(own);
  out[job.count] = LogitOf(own) - largest - logf(sum);
}

}  // namespace

void Top(const TopJob& job, Device& device) {
  static_assert(kMostTop <= kThreads);
  const int slices = CeilDiv(job.width, kSliceColumns);
  const size_t all_slices = static_cast<size_t>(job.rows) * slices;
  Rank* ranks = device.Get<Rank>(Scratch::kPartials, all_slices * job.count + (all_slices + 1) / 2);
  const Pass pass{job, slices, ranks, reinterpret_cast<float*>(ranks + all_slices * job.count)};
  device.Chain("the top of each slice", TopOfSliceKernel, dim3(all_slices), kThreads, pass);
  device.Chain("the top of each row", TopOfRowKernel, dim3(job.rows), kThreads, pass);
}

}  // namespace predictor::cuda
