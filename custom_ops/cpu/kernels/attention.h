// Paged attention over chains and trees: the rotation and cache write, the split into tasks, and the merge.

// A tile's queries, rows times grouped heads, all use a chunk's keys while those are in the first cache.
constexpr int kTileQueries = 96;
// The floats of partials that all threads together hold at a time, unless a single unit has more: 32 MiB.
constexpr size_t kMostPartials = size_t{8} << 20;
constexpr int kMergeQueries = 8;  // in one task of a shared merge

// Consecutive rows of one sequence.
struct RowTile {
  int first_row, rows;
  int first_chunk, end_chunk;  // those that any of the rows sees

  int Chunks() const { return end_chunk - first_chunk; }
};

// Rotates element i with element i + head_dim / 2, as Hugging Face's checkpoints expect.
PREDICTOR_INLINE void Rotate(const float* from, const float* rotation, int head_dim, float scale, float* to) {
  const int half = head_dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const Floats low = LoadUpTo(from + i, half - i), high = LoadUpTo(from + half + i, half - i);
    const Floats cos = LoadUpTo(rotation + i, half - i), sin = LoadUpTo(rotation + half + i, half - i);
    StoreUpTo(to + i, (low * cos - high * sin) * scale, half - i);
    StoreUpTo(to + half + i, (high * cos + low * sin) * scale, half - i);
  }
}

// Returns `head` if there is no norm, and otherwise its normed copy in `to`.
PREDICTOR_INLINE const float* Normed(const float* head, const float* norm, int head_dim, float epsilon,
                                     float* to) {
  if (!norm) return head;
  const float factor = NormFactor(head, head_dim, epsilon);
  for (int i = 0; i < head_dim; i += kLanes) {
    StoreUpTo(to + i, LoadUpTo(head + i, head_dim - i) * factor * LoadUpTo(norm + i, head_dim - i),
              head_dim - i);
  }
  return to;
}

PREDICTOR_INLINE void StoreCached(float* to, Floats values) { Store(to, values); }
PREDICTOR_INLINE void StoreCached(uint16_t* to, Floats values) {
  StoreHalves(to, Clamp(values, -kLargestHalf, kLargestHalf));
}

PREDICTOR_INLINE void StoreCached(int8_t* to, Floats levels) {
  Store(to, Narrow(RoundToInts(Clamp(levels, -127, 127))));
}

// Of a key or a value in int8. Rounding would hide a NaN or an infinity, so the scale carries it on.
PREDICTOR_INLINE float CacheScale(const float* head, int head_dim) {
  Floats largest{}, poison{};
  for (int d = 0; d < head_dim; d += kLanes) {
    const Floats values = LoadUpTo(head + d, head_dim - d);
    largest = Max(largest, Abs(values));
    poison += values * 0.0f;
  }
  uint16_t halves[kLanes];
  StoreCached(halves, Splat<Floats>(FoldMax(largest) / 127 + FoldSum(poison)));
  return LoadHalves(halves)[0];
}

template <typename T>
class AttentionPass {
 public:
  AttentionPass(const AttentionJob& job, Team& team)
      : job_(job),
        team_(team),
        kv_heads_(job.cache.kv_heads),
        group_(job.heads / kv_heads_),
        partial_size_(job.cache.padded_dim + kPartialTail) {}

  void Run() {
    static thread_local Scratch query_scratch;
    queries_ =
        query_scratch.Get<float>(static_cast<size_t>(job_.plan.row_count) * job_.heads * job_.head_dim);
    PlanTiles();
    const int units = static_cast<int>(tiles_.size()) * kv_heads_;
    team_.ForEach(units, [&](int unit) { RotateAndStore(Tile(unit), Head(unit)); });

    // A unit is a tile and a KV head. Chunks are the tasks where few units can't occupy the threads evenly,
    // and where a unit for each thread would take too much memory.
    const bool is_few = units < UnitsForEvenLoad();
    const bool is_large = largest_partials_ * team_.size() > kMostPartials;
    if (team_.size() > 1 && most_chunks_ > 1 && (is_few || is_large)) {
      for (int first = 0; first < units;) first = ShareUnits(first, units);
      return;
    }
    team_.ForEach(units, [&](int unit) {
      static thread_local Scratch own_partials;
      const RowTile& tile = Tile(unit);
      float* partials = own_partials.Get<float>(PartialsSize(tile));
      for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk) Attend(unit, chunk, partials);
      Merge(unit, partials, 0, tile.rows * group_);
    });
  }

 private:
  int UnitsForEvenLoad() const { return 8 * team_.size(); }

  // All threads work on as many units from `first` on as fit kMostPartials. Returns the unit after those.
  int ShareUnits(int first, int end) {
    static thread_local Scratch shared_partials;
    const int most =
        std::min({end - first, UnitsForEvenLoad(), std::numeric_limits<int>::max() / most_chunks_});
    std::vector<size_t> starts(1, 0);  // of each unit's partials
    starts.reserve(most + 1);
    int count = 0, chunks = 0, merges = 0;
    for (; count < most; ++count) {
      const RowTile& tile = Tile(first + count);
      if (count > 0 && starts.back() + PartialsSize(tile) > kMostPartials) break;
      starts.push_back(starts.back() + PartialsSize(tile));
      chunks = std::max(chunks, tile.Chunks());
      merges = std::max(merges, CeilDiv(tile.rows * group_, kMergeQueries));
    }
    float* partials = shared_partials.Get<float>(starts.back());
    team_.ForEach(count * chunks, [&](int task) {
      const int index = task / chunks, unit = first + index, chunk = Tile(unit).first_chunk + task % chunks;
      if (chunk < Tile(unit).end_chunk) Attend(unit, chunk, partials + starts[index]);
    });
    team_.ForEach(count * merges, [&](int task) {
      const int index = task / merges;
      Merge(first + index, partials + starts[index], task % merges * kMergeQueries, kMergeQueries);
    });
    return first + count;
  }

  const RowTile& Tile(int unit) const { return tiles_[unit % tiles_.size()]; }
  int Head(int unit) const { return unit / static_cast<int>(tiles_.size()); }

  // A tile's partials are [chunk][query].
  size_t PartialsSize(const RowTile& tile) const {
    return static_cast<size_t>(tile.Chunks()) * tile.rows * group_ * partial_size_;
  }

  size_t QueryOffset(const RowTile& tile, int head, int query) const {
    const size_t row = tile.first_row + query / group_;
    return (row * job_.heads + head * group_ + query % group_) * job_.head_dim;
  }

  HeadCache<T> CacheOf(int unit) const {
    return {job_.cache, job_.plan.Table(job_.plan.rows[Tile(unit).first_row]), job_.layer, Head(unit)};
  }

  int FirstChunk(const Row& row) const { return row.First(job_.variant.window) / kChunk; }

  void PlanTiles() {
    const int most_rows = std::max(1, kTileQueries / group_);
    const Row* rows = job_.plan.rows;
    for (int r = 0; r < job_.plan.row_count; ++r) {
      if (r == 0 || rows[r].sequence != rows[r - 1].sequence || tiles_.back().rows == most_rows) {
        tiles_.push_back({r, 0, FirstChunk(rows[r]), 0});
      }
      RowTile& tile = tiles_.back();
      ++tile.rows;
      tile.first_chunk = std::min(tile.first_chunk, FirstChunk(rows[r]));
      tile.end_chunk = std::max(tile.end_chunk, CeilDiv(rows[r].Length(), kChunk));
    }
    for (const RowTile& tile : tiles_) {
      largest_partials_ = std::max(largest_partials_, PartialsSize(tile));
      most_chunks_ = std::max(most_chunks_, tile.Chunks());
    }
  }

  void RotateAndStore(const RowTile& tile, int head) const {
    const int head_dim = job_.head_dim, dims = job_.cache.padded_dim;
    for (int r = 0; r < tile.rows; ++r) {
      const size_t index = tile.first_row + r;
      const Row& row = job_.plan.rows[index];
      const float* qkv = job_.qkv + index * (job_.heads + 2 * kv_heads_) * head_dim;
      const float* rotation = job_.rotation + index * head_dim;
      auto rotate = [&](int which, const float* norm, float factor, float* to) {
        float normed[kLargestHead];
        Rotate(Normed(qkv + which * head_dim, norm, head_dim, job_.variant.epsilon, normed), rotation,
               head_dim, factor, to);
      };
      for (int g = 0; g < group_; ++g) {
        float* query = queries_ + QueryOffset(tile, head, r * group_ + g);
        rotate(head * group_ + g, job_.variant.query_norm, job_.variant.scale, query);
      }
      float key[kLargestHead];
      rotate(job_.heads + head, job_.variant.key_norm, 1, key);
      const float* value = qkv + (job_.heads + kv_heads_ + head) * head_dim;
      T* page = job_.cache.Page<T>(job_.plan.Table(row), job_.layer, head, row.slot);
      const int token = row.slot % kPageTokens;
      float inverses[2] = {1, 1};
      if constexpr (sizeof(T) == 1) {
        for (int half = 0; half < 2; ++half) {
          const float own = job_.cache.Scales(page)[half * kPageTokens + token] =
              CacheScale(half ? value : key, head_dim);
          inverses[half] = own > 0 ? 1 / own : 0;
        }
      }
      for (int d = 0; d < dims; d += kLanes) {
        const int from = std::min(d, head_dim);
        T rounded[kLanes];
        StoreCached(rounded, LoadUpTo(key + from, head_dim - from) * inverses[0]);
        for (int lane = 0; lane < kLanes; ++lane) page[(d + lane) * kPageTokens + token] = rounded[lane];
        StoreCached(page + job_.cache.ValueOffset() + token * dims + d,
                    LoadUpTo(value + from, head_dim - from) * inverses[1]);
      }
    }
  }

  void Attend(int unit, int chunk, float* partials) const {
    const RowTile& tile = Tile(unit);
    const HeadCache<T> head = CacheOf(unit);
    const Row* rows = job_.plan.rows + tile.first_row;
    int prefix = 1;
    for (int r = 0; r < tile.rows; ++r) prefix = std::max(prefix, rows[r].prefix);
    const int first = chunk * kChunk;
    const T *pages[kChunkPages], *next_pages[kChunkPages];
    head.Pages(first, prefix, pages);
    if (chunk + 1 == tile.end_chunk && head.head + 1 < kv_heads_) {
      HeadCache<T>{job_.cache, head.table, job_.layer, head.head + 1}.Pages(tile.first_chunk * kChunk, prefix,
                                                                            next_pages);
    } else {
      head.Pages(first + kChunk, prefix, next_pages);
    }

    const EvenRuns runs(tile.rows * group_, kMostQueries);
    partials += static_cast<size_t>(chunk - tile.first_chunk) * runs.total * partial_size_;
    for (int run = 0; run < runs.count; ++run) {
      Query queries[kMostQueries];
      const int start = runs.Start(run), count = runs.Length(run);
      for (int q = 0; q < count; ++q) {
        queries[q] = {rows + (start + q) / group_, queries_ + QueryOffset(tile, head.head, start + q),
                      partials + (start + q) * partial_size_};
      }
      WithCount<kMostQueries>(count, [&](auto size) {
        AttendChunk<decltype(size)::value>(job_, head, queries, first, pages, next_pages);
      });
    }
  }

  // Merges up to `count` of the unit's queries, from `start` on.
  void Merge(int unit, float* partials, int start, int count) const {
    const RowTile& tile = Tile(unit);
    const int queries = tile.rows * group_, dims = job_.cache.padded_dim;
    const size_t stride = static_cast<size_t>(queries) * partial_size_;
    for (int q = start; q < std::min(queries, start + count); ++q) {
      const Row& row = job_.plan.rows[tile.first_row + q / group_];
      float* first = partials + q * partial_size_ + (FirstChunk(row) - tile.first_chunk) * stride;
      float* end = first + (CeilDiv(row.Length(), kChunk) - FirstChunk(row)) * stride;
      float max = -kInfinity, total = 0;
      for (float* partial = first; partial != end; partial += stride)
        max = std::max(max, partial[dims + kPartialMax]);
      for (float* partial = first; partial != end; partial += stride) {
        float& weight = partial[dims + kPartialMax];  // the max has served; its place now holds the weight
        weight = Exp(Splat<Floats>(weight - max))[0];
        total += weight * partial[dims + kPartialSum];
      }
      float* out = job_.out + QueryOffset(tile, Head(unit), q);
      for (int d = 0; d < job_.head_dim; d += kLanes) {
        Floats sum{};
        for (float* partial = first; partial != end; partial += stride) {
          sum = MulAdd(Load<Floats>(partial + d), Splat<Floats>(partial[dims + kPartialMax]), sum);
        }
        StoreUpTo(out + d, sum * (1 / total), job_.head_dim - d);
      }
    }
  }

  const AttentionJob& job_;
  Team& team_;
  const int kv_heads_, group_, partial_size_;
  float* queries_ = nullptr;  // [rows][heads][head_dim], rotated and scaled
  std::vector<RowTile> tiles_;
  size_t largest_partials_ = 0;  // of a unit
  int most_chunks_ = 0;
};

void Attention(const AttentionJob& job, Team& team) {
  job.cache.WithElement([&](auto element) { AttentionPass<decltype(element)>(job, team).Run(); });
}
