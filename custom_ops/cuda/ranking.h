// A row of logits in order, for the sampler: its best tokens, and where a filter cuts it. One block takes a
// row, and every thread takes the same branches around a reduction.
#pragma once

#include "cuda/numbers.h"

namespace predictor::cuda {

constexpr int kRowThreads = 1024;

// A token's place in the order: a higher logit, and then a lower id, is larger. 0 is no token.
using Rank = unsigned long long;

ON_DEVICE Rank RankOf(float logit, int token) {
  const uint32_t bits = logit == 0 ? 0 : __float_as_uint(logit);  // -0 ties with 0
  const Rank order = bits >> 31 ? ~bits : bits | 0x80000000;
  return logit == -INFINITY ? 0 : order << 32 | (INT32_MAX - token);
}
ON_DEVICE int TokenOf(Rank rank) { return INT32_MAX - static_cast<uint32_t>(rank); }
ON_DEVICE float LogitOf(Rank rank) {
  const uint32_t order = rank >> 32;
  return __uint_as_float(order >> 31 ? order & 0x7fffffff : ~order);
}

// Thread t owns tokens 4t to 4t + 3 of each 4096, whether or not the row is aligned for wide loads.
template <bool kIsAligned>
struct Logits {
  static constexpr int kBatch = kIsAligned ? 16 : 8, kSweep = 4 * kRowThreads;

  const float* data;
  int size;

  static ON_DEVICE int TokenAt(int first, int i) { return first + i / 4 * kSweep + i % 4; }

  // visit(x, first), where x[i] is the logit of TokenAt(first, i), or -inf past the end.
  template <typename Visit>
  ON_DEVICE void ForEachBatch(const Visit& visit) const {
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < size; first += kBatch / 4 * kSweep) {
      float x[kBatch];  // every load is asked for before the first is used
#pragma unroll
      for (int i = 0; i < kBatch; ++i) x[i] = -INFINITY;
#pragma unroll
      for (int i = 0; i < kBatch; i += kIsAligned ? 4 : 1) {
        const int token = TokenAt(first, i);
        if (token >= size) continue;
        if constexpr (kIsAligned) {
          LoadFour<true>(x + i, data + token, 4);
        } else {
          x[i] = data[token];
        }
      }
      visit(x, first);
    }
  }

  // visit(logit, token), in the order of the ids.
  template <typename Visit>
  ON_DEVICE void ForEach(const Visit& visit) const {
    ForEachBatch([&](const float (&x)[kBatch], int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(x[i], TokenAt(first, i));
    });
  }

  // The best token below `best`, of all threads' `own_best`. The thread that had `best` gets its next one.
  ON_DEVICE Rank After(Rank best, Rank& own_best) const {
    const unsigned owner = TokenOf(best) / 4 % kRowThreads;
    Rank next = 0;
    for (int token = TokenAt(4 * owner, threadIdx.x); token < size; token += kRowThreads / 4 * kSweep)
      if (const Rank rank = RankOf(data[token], token); rank < best) next = Larger{}(next, rank);
    next = AcrossBlock(next, Larger{});
    if (threadIdx.x == owner) own_best = next;
    return AcrossBlock(own_best, Larger{});
  }
};

// Finds the token at which the running mass, from the best token down, reaches a goal. A histogram of the
// mass narrows the search to one bucket, until that has few enough tokens to compare them all. Masses are
// integers, so the order of the atomics doesn't matter.
class EdgeSearch {
 public:
  using Mass = unsigned long long;

  // `mass(logit, token)` is 32 bits. `depth(logit)` rises from 0 at the best token, and is below 1 wherever
  // there is mass. `goal(total)` is at least 1. Returns 0 if the total is short of it.
  template <typename Row, typename MassOf, typename Depth, typename Goal>
  ON_DEVICE Rank Find(const Row& row, const MassOf& mass, const Depth& depth, const Goal& goal) {
    auto by_depth = [&](float logit, int) { return __float2uint_rz(depth(logit) * kRowThreads); };
    Mass own = Histogram(row, mass, by_depth);
    const Mass total = AcrossBlock(own, Add{});
    goal_ = goal(total);
    if (total < goal_) return 0;
    Gather(row, mass, by_depth, Choose(own));
    while (count_ > kRowThreads) {  // ties, or a very high temperature
      const Rank high = AcrossBlock(high_, Larger{}), low = ~AcrossBlock(~low_, Larger{});
      const int shift = max(0, 54 - __clzll(high - low));
      auto by_rank = [&](float logit, int token) {
        const Rank rank = RankOf(logit, token);
        return rank < low || rank > high ? ~0U : static_cast<unsigned>((high - rank) >> shift);
      };
      Gather(row, mass, by_rank, Choose(Histogram(row, mass, by_rank)));
    }
    const bool is_listed = threadIdx.x < count_;
    const Rank rank = is_listed ? memory().ranks[threadIdx.x] : 0;
    Mass reached = 0;
    for (unsigned i = 0; is_listed && i < count_; ++i)
      reached += memory().ranks[i] >= rank ? memory().masses[i] : 0;
    return AcrossBlock(reached >= goal_ ? rank : 0, Larger{});
  }

 private:
  struct Memory {
    uint32_t low[kRowThreads], high[kRowThreads];  // two limbs, as 64-bit atomics on shared memory are slow
    Mass of_warp[kLanes];
    Rank ranks[kRowThreads];
    uint32_t masses[kRowThreads], count;
  };

  static ON_DEVICE Memory& memory() {
    __shared__ Memory own;
    return own;
  }

  // Returns the mass of the thread's own bucket.
  template <typename Row, typename MassOf, typename BucketOf>
  ON_DEVICE Mass Histogram(const Row& row, const MassOf& mass, const BucketOf& bucket_of) {
    memory().low[threadIdx.x] = memory().high[threadIdx.x] = 0;
    __syncthreads();
    row.ForEach([&](float logit, int token) {
      const unsigned bucket = bucket_of(logit, token);
      if (bucket >= kRowThreads) return;
      const uint32_t own = mass(logit, token);
      if (own && atomicAdd(memory().low + bucket, own) + own < own) atomicAdd(memory().high + bucket, 1U);
    });
    if (threadIdx.x == 0) memory().count = 0;
    __syncthreads();
    return Mass{memory().high[threadIdx.x]} << 32 | memory().low[threadIdx.x];
  }

  // The bucket in which the goal is reached. The mass before it comes off the goal.
  ON_DEVICE unsigned Choose(Mass own) {
    const unsigned lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
    Mass reached = own;
#pragma unroll
    for (unsigned step = 1; step < kLanes; step *= 2)
      if (const Mass before = __shfl_up_sync(kAllLanes, reached, step); lane >= step) reached += before;
    if (lane == kLanes - 1) memory().of_warp[warp] = reached;
    __syncthreads();
    reached += AcrossLanes<kLanes>(lane < warp ? memory().of_warp[lane] : 0, Add{});
    const bool is_short = reached < goal_;
    goal_ -= AcrossBlock(is_short ? own : 0, Add{});
    return __syncthreads_count(is_short);
  }

  template <typename Row, typename MassOf, typename BucketOf>
  ON_DEVICE void Gather(const Row& row, const MassOf& mass, const BucketOf& bucket_of, unsigned chosen) {
    high_ = 0, low_ = ~0ULL;
    row.ForEach([&](float logit, int token) {
      if (bucket_of(logit, token) != chosen) return;
      const uint32_t own = mass(logit, token);
      if (!own) return;
      const Rank rank = RankOf(logit, token);
      high_ = rank > high_ ? rank : high_, low_ = rank < low_ ? rank : low_;
      if (const unsigned at = atomicAdd(&memory().count, 1U); at < kRowThreads)
        memory().ranks[at] = rank, memory().masses[at] = own;
    });
    __syncthreads();
    count_ = memory().count;
  }

  Mass goal_;
  unsigned count_;   // of the chosen bucket's tokens
  Rank high_, low_;  // of those that this thread owns
};

}  // namespace predictor::cuda
