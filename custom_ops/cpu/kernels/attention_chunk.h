// Attention of a few queries over one chunk of logical positions.
//
// A query's result must not depend on its tile mates, or on where a tree node is stored. So chunks have a
// fixed size, a score is summed in its own lane, scores are put in logical order before the softmax, and
// values are added in logical order. A sliding window leaves the chunks where they are: those before it are
// skipped, and in its first one the keys before it get a weight of 0.
constexpr int kChunk = 128;
constexpr int kChunkPages = kChunk / kPageTokens;
constexpr int kAttentionVectors = kAccumulators >= 24 ? 4 : 2;
constexpr int kMostQueries = kAccumulators / kAttentionVectors;

// Few queries take twice the vectors, if they would otherwise have too few sums to hide the latency of one.
constexpr int AttentionVectors(int queries) {
  return kAttentionVectors == 2 && 2 * queries <= kMostQueries ? 4 : kAttentionVectors;
}

// sums[q][v] += scalar(q) * vector(v), holding whichever side is shorter in registers.
template <int kQueries, int kVectors, typename Scalar, typename Vector>
PREDICTOR_INLINE void AddProducts(Floats (&sums)[kQueries][kVectors], const Scalar& scalar,
                                  const Vector& vector) {
  constexpr bool kHoldsScalars = kQueries < kVectors;
  constexpr int kHeld = std::min(kQueries, kVectors), kOthers = std::max(kQueries, kVectors);
  Floats held[kHeld];
  PREDICTOR_UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = kHoldsScalars ? Splat<Floats>(scalar(i)) : vector(i);
  PREDICTOR_UNROLL
  for (int j = 0; j < kOthers; ++j) {
    const Floats other = kHoldsScalars ? vector(j) : Splat<Floats>(scalar(j));
    PREDICTOR_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      Floats& sum = kHoldsScalars ? sums[i][j] : sums[j][i];
      sum = AddProduct(sum, held[i], other);
    }
  }
}

PREDICTOR_INLINE Floats LoadCached(const int8_t* from) { return ToFloats(LoadBytes(from)); }
PREDICTOR_INLINE Floats LoadCached(const float* from) { return Load<Floats>(from); }
PREDICTOR_INLINE Floats LoadCached(const uint16_t* from) { return LoadHalves(from); }

// A query's softmax over one chunk, not yet divided: `padded_dim` weighted values, then these two.
constexpr int kPartialMax = 0, kPartialSum = 1, kPartialTail = 16;

struct Query {
  const Row* row;
  const float* values;  // rotated and scaled
  float* partial;
};

// One sequence's keys and values, for one layer and KV head.
template <typename T>
struct HeadCache {
  const Cache& cache;
  const int32_t* table;
  int layer, head;

  const T* Page(int slot) const { return cache.Page<T>(table, layer, head, slot); }
  const T* Value(int slot) const {
    return Page(slot) + cache.ValueOffset() + slot % kPageTokens * cache.padded_dim;
  }

  // The pages of a chunk that starts at `first`. Those from `end` on repeat the last one before it.
  void Pages(int first, int end, const T** pages) const {
    for (int p = 0; p < kChunkPages; ++p) pages[p] = Page(std::min(first + p * kPageTokens, end - 1));
  }
};

// Scores at least the first `count` keys of `pages`. Meanwhile it asks for the same tokens' values.
template <int kQueries, typename T>
void ScoreKeys(const Query* queries, const T* const* pages, int count, const Cache& cache, int head_dim,
               float (*scores)[kChunk]) {
  constexpr int kVectors = AttentionVectors(kQueries);
  const int value_offset = cache.ValueOffset();
  for (int first = 0; first < count; first += kVectors * kLanes) {
    const T* keys[kVectors];
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      keys[v] = pages[(first + v * kLanes) / kPageTokens] + (first + v * kLanes) % kPageTokens;
    }
    Floats sums[kQueries][kVectors] = {};
    for (int d = 0; d < head_dim; d += 2) {
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; v += kPageTokens / kLanes) {
        __builtin_prefetch(keys[v] + value_offset + d * kPageTokens);
      }
      PREDICTOR_UNROLL
      for (int half = 0; half < 2; ++half) {
        AddProducts(
            sums, [&](int q) PREDICTOR_LAMBDA { return queries[q].values[d + half]; },
            [&](int v) PREDICTOR_LAMBDA { return LoadCached(keys[v] + (d + half) * kPageTokens); });
      }
    }
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int token = first + v * kLanes;
      PREDICTOR_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        if constexpr (sizeof(T) == 1)
          sums[q][v] *= Load<Floats>(cache.Scales(pages[token / kPageTokens]) + token % kPageTokens);
        Store(scores[q] + token, sums[q][v]);
      }
    }
  }
}

// Sets kVectors vectors of each partial, from `dim` on, to the weighted sum of the first `count` values.
// Meanwhile it asks for the keys in `next_pages`.
template <int kQueries, int kVectors, typename T>
void WeighValues(const Query* queries, const T* const* pages, const T* const* next_pages, int count,
                 const Cache& cache, int dim, const float (*weights)[kChunk]) {
  const int stride = cache.padded_dim;
  Floats sums[kQueries][kVectors] = {};
  for (int first = 0; first < count; first += kPageTokens) {
    const T* values = pages[first / kPageTokens] + cache.ValueOffset() + dim;
    const T* ahead = next_pages[first / kPageTokens] + dim;
    const int end = std::min(count, first + kPageTokens);
    if constexpr (sizeof(T) == 1)
      Prefetcher{reinterpret_cast<uintptr_t>(cache.Scales(next_pages[first / kPageTokens])), 64}
          .Lines<kIntoL1>(2);
    for (int token = first; token < end; ++token, values += stride, ahead += stride) {
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(ahead + v * kLanes);
      }
      AddProducts(
          sums, [&](int q) PREDICTOR_LAMBDA { return weights[q][token]; },
          [&](int v) PREDICTOR_LAMBDA { return LoadCached(values + v * kLanes); });
    }
  }
  PREDICTOR_UNROLL
  for (int q = 0; q < kQueries; ++q) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(queries[q].partial + dim + v * kLanes, sums[q][v]);
  }
}

inline void CapScores(float* scores, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) Store(scores + i, Tanh(Load<Floats>(scores + i) * (1 / cap)) * cap);
}

// Turns `count` scores into unnormalised weights, and records their max and sum in `tail`.
PREDICTOR_INLINE void Exponentiate(float* scores, int count, float* tail) {
  const int last = (count - 1) / kLanes * kLanes;
  Floats largest = LaneIndices() < count - last ? Load<Floats>(scores + last) : Splat<Floats>(-kInfinity);
  Store(scores + last, largest);
  for (int i = 0; i < last; i += kLanes) largest = Max(largest, Load<Floats>(scores + i));
  const float max = FoldMax(largest);
  Floats sum{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = Exp(Load<Floats>(scores + i) - max);
    Store(scores + i, weights);
    sum += weights;
  }
  tail[kPartialMax] = max;
  tail[kPartialSum] = FoldSum(sum);
}

// Fills in the scores of the extra slots whose logical positions lie in the chunk that starts at `first`.
template <int kQueries, typename T>
void ScoreExtras(const AttentionJob& job, const HeadCache<T>& head, const Query* queries, int first,
                 float (*scores)[kChunk]) {
  auto for_each_extra = [&](const auto& visit) {
    for (int q = 0; q < kQueries; ++q) {
      const Row& row = *queries[q].row;
      const int end = std::min(row.Length(), first + kChunk);
      for (int position = std::max(row.prefix, first); position < end; ++position) {
        visit(q, position - first, job.plan.extras[row.extra_start + position - row.prefix]);
      }
    }
  };
  int low = std::numeric_limits<int>::max(), end = 0;
  for_each_extra([&](int, int, int slot) {
    low = std::min(low, slot / kPageTokens * kPageTokens);
    end = std::max(end, slot + 1);
  });
  for (; low < end; low += kChunk) {
    const T* pages[kChunkPages];
    head.Pages(low, end, pages);
    alignas(64) float stored[kQueries][kChunk];
    ScoreKeys<kQueries>(queries, pages, std::min(kChunk, end - low), job.cache, job.head_dim, stored);
    for_each_extra([&](int q, int index, int slot) {
      if (slot >= low && slot < low + kChunk) scores[q][index] = stored[q][slot - low];
    });
  }
}

// Writes each query's partial for the chunk that starts at `first`; that of a query which sees none of it
// gets no use.
template <int kQueries, typename T>
void AttendChunk(const AttentionJob& job, const HeadCache<T>& head, const Query* queries, int first,
                 const T* const* pages, const T* const* next_pages) {
  const int dims = job.cache.padded_dim;
  int shared = kChunk, widest = 0;  // prefix keys in this chunk that all queries see, and that any sees
  for (int q = 0; q < kQueries; ++q) {
    const int keys = std::clamp(queries[q].row->prefix - first, 0, kChunk);
    shared = std::min(shared, keys);
    widest = std::max(widest, keys);
  }
  alignas(64) float scores[kQueries][kChunk];
  ScoreKeys<kQueries>(queries, pages, widest, job.cache, job.head_dim, scores);
  if (shared < kChunk) ScoreExtras<kQueries>(job, head, queries, first, scores);
  int ends[kQueries];
  for (int q = 0; q < kQueries; ++q) {
    const Row& row = *queries[q].row;
    const int count = std::min(row.Length() - first, kChunk);
    const int hidden = std::max(row.First(job.variant.window) - first, 0);
    ends[q] = hidden < count ? first + count : first;
    if (hidden >= count) continue;
    if (job.variant.soft_cap) CapScores(scores[q], count, job.variant.soft_cap);
    std::fill_n(scores[q], hidden, -kInfinity);
    Exponentiate(scores[q], count, queries[q].partial + dims);
    if constexpr (sizeof(T) == 1) {  // a value's scale goes into its weight
      for (int i = 0; i < shared; i += kLanes) {
        const Floats weights = Load<Floats>(scores[q] + i);
        const Floats scales =
            Load<Floats>(job.cache.Scales(pages[i / kPageTokens]) + kPageTokens + i % kPageTokens);
        Store(scores[q] + i, LaneIndices() < shared - i ? weights * scales : weights);
      }
    }
  }

  int dim = 0;
  constexpr int kVectors = AttentionVectors(kQueries);
  for (; dim + kVectors * kLanes <= dims; dim += kVectors * kLanes) {
    WeighValues<kQueries, kVectors>(queries, pages, next_pages, shared, job.cache, dim, scores);
  }
  for (; dim < dims; dim += kLanes) {
    WeighValues<kQueries, 1>(queries, pages, next_pages, shared, job.cache, dim, scores);
  }
  // The keys that only some queries see continue the same sums, one query at a time.
  for (int q = 0; q < kQueries; ++q) {
    const Row& row = *queries[q].row;
    for (int position = first + shared; position < ends[q]; ++position) {
      const int extra = position - row.prefix;
      const int slot = extra < 0 ? position : job.plan.extras[row.extra_start + extra];
      const T* value = head.Value(slot);
      Floats weight = Splat<Floats>(scores[q][position - first]);
      if constexpr (sizeof(T) == 1)
        weight *= job.cache.Scales(head.Page(slot))[kPageTokens + slot % kPageTokens];
      float* sums = queries[q].partial;
      for (int d = 0; d < dims; d += kLanes) {
        Store(sums + d, MulAdd(LoadCached(value + d), weight, Load<Floats>(sums + d)));
      }
    }
  }
}
