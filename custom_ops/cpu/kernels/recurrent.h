// The recurrent layers. A task takes some channels, or one head, through all the steps of one sequence. A
// token's arithmetic is the same whether it is a prompt's, a draft's or replayed from the log.

// Calls visit(first step, count, part) for each of `parts` parts of each sequence.
template <typename Visit>
void ForEachSequence(const Recurrence& recurrence, int parts, Team& team, const Visit& visit) {
  const Step* steps = recurrence.steps;
  std::vector<int> starts;
  for (int at = 0; at < recurrence.step_count; ++at)
    if (!at || steps[at].sequence != steps[at - 1].sequence) starts.push_back(at);
  starts.push_back(recurrence.step_count);
  team.ForEach((static_cast<int>(starts.size()) - 1) * parts, [&](int task) {
    const int first = starts[task / parts];
    visit(steps + first, starts[task / parts + 1] - first, task % parts);
  });
}

// Where a task's `size` floats of a state are, which lie at `offset` in a frame.
class Places {
 public:
  Places(const Recurrence& recurrence, size_t offset, size_t size)
      : recurrence_(recurrence), offset_(offset), size_(size) {
    static thread_local Scratch scratch;
    levels_ = scratch.Get<float>((recurrence.levels + 1) * size);
  }

  const float* Before(const Step& step) const {
    if (step.before == kNowhere) std::fill_n(levels_, size_, 0.0f);
    return At(step.before);
  }
  float* After(const Step& step) const { return step.after == kNowhere ? nullptr : At(step.after); }

 private:
  float* At(int place) const {
    return place >= 0 ? recurrence_.Frame(place) + offset_ : levels_ + (LevelOf(place) + 1) * size_;
  }

  const Recurrence& recurrence_;
  size_t offset_, size_;
  float* levels_;  // after one of zeros
};

constexpr int kTaskChannels = 512;

// A task's state is [taps - 1][its channels], the oldest input first.
void Convolve(const ConvolutionJob& job, const Step* steps, int count, int part) {
  const auto [weights, taps, channels, has_silu] = job.layer;
  const int first = part * kTaskChannels, width = std::min(kTaskChannels, channels - first);
  const Places places(job.recurrence, static_cast<size_t>(taps - 1) * first, (taps - 1) * width);
  for (const Step* step = steps; step != steps + count; ++step) {
    const bool has_row = step->row >= 0;
    const size_t at = static_cast<size_t>(std::max(step->row, 0)) * channels + first;
    const float* x = has_row ? job.x + at : job.recurrence.Entry(*step) + first;
    const float* before = places.Before(*step);
    for (int i = 0; has_row && i < width; i += kLanes) {
      Floats sum{};
      for (int tap = 0; tap < taps; ++tap) {
        const float *input = tap < taps - 1 ? before + tap * width : x, *weight = weights + tap * channels;
        sum = MulAdd(LoadUpTo(input + i, width - i), LoadUpTo(weight + first + i, width - i), sum);
      }
      StoreUpTo(job.out + at + i, has_silu ? TimesSigmoid(sum, sum) : sum, width - i);
    }
    if (has_row && step->entry >= 0) std::copy_n(x, width, job.recurrence.Entry(*step) + first);
    if (float* after = places.After(*step)) {
      std::memmove(after, before + width, (taps - 2) * width * sizeof(float));
      std::copy_n(x, width, after + (taps - 2) * width);
    }
  }
}

void Convolution(const ConvolutionJob& job, Team& team) {
  ForEachSequence(job.recurrence, CeilDiv(job.layer.channels, kTaskChannels), team,
                  [&](const Step* steps, int count, int part) { Convolve(job, steps, count, part); });
}

// The columns of a state don't meet, so a head is [tile][key_dim][kTileColumns], and a tile stays in the
// first cache through all the steps.
constexpr int kStateVectors = 4, kTileColumns = kStateVectors * kLanes;
static_assert(kStateColumns % kTileColumns == 0);

// What all tiles of a head need of a step.
struct DeltaToken {
  const float *key, *query;
  float alpha, beta, key_dot_query;
};

PREDICTOR_INLINE float DotOf(const float* a, const float* b, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += kLanes)
    sum = MulAdd(LoadUpTo(a + i, count - i), LoadUpTo(b + i, count - i), sum);
  return FoldSum(sum);
}

PREDICTOR_INLINE void ToLength(const float* x, int count, float length, float* out) {
  const float factor = length / std::sqrt(DotOf(x, x, count) + kUnitEpsilon);
  for (int i = 0; i < count; i += kLanes) StoreUpTo(out + i, LoadUpTo(x + i, count - i) * factor, count - i);
}

// `room` takes a row's key and query.
DeltaToken PrepareToken(const DeltaJob& job, const Step& step, int head, float* room) {
  const DeltaLayer& layer = job.layer;
  const int size = layer.key_dim, key_at = layer.KeyHead(head) * size;
  const int alpha_at = layer.Keys() + layer.Values() + head;
  float* entry = step.entry < 0 ? nullptr : job.recurrence.Entry(step);
  if (step.row < 0) return {entry + key_at, nullptr, entry[alpha_at], 0, 0};
  const float* row = job.qkv + static_cast<size_t>(step.row) * (2 * layer.Keys() + layer.Values());
  const float* gates = job.beta_alpha + static_cast<size_t>(step.row) * 2 * layer.value_heads + head;
  ToLength(row + layer.Keys() + key_at, size, 1, room);
  ToLength(row + key_at, size, 1 / std::sqrt(static_cast<float>(size)), room + size);
  const float a = gates[layer.value_heads] + layer.dt_bias[head];
  const float softplus = a > 20 ? a : std::log1p(std::exp(a));
  const float alpha = Exp(Clamp(Splat<Floats>(layer.decay[head] * softplus), -80, 80))[0];
  if (entry) entry[alpha_at] = alpha;
  if (entry && layer.LogsKey(head)) std::copy_n(room, size, entry + key_at);
  return {room, room + size, alpha, TimesSigmoid(Splat<Floats>(1.0f), Splat<Floats>(gates[0]))[0],
          DotOf(room, room + size, size)};
}

// From the state before the token: `values` become the correction d = beta (v - alpha S^T k), and the output
// is alpha S^T q + (k . q) d. So a draft's leaf writes no state.
PREDICTOR_INLINE void ReadState(const float* state, int key_dim, const DeltaToken& token, Floats* values,
                                Floats* outputs, Prefetcher& ahead) {
  Floats by_key[kStateVectors] = {}, by_query[kStateVectors] = {};
  for (int i = 0; i < key_dim; ++i, state += kTileColumns) {
    const Floats key = Splat<Floats>(token.key[i]), query = Splat<Floats>(token.query[i]);
    PREDICTOR_UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      if (v * kLanes % 16 == 0) ahead.Lines(1);
      const Floats own = Load<Floats>(state + v * kLanes);
      by_key[v] = MulAdd(own, key, by_key[v]);
      by_query[v] = MulAdd(own, query, by_query[v]);
    }
  }
  PREDICTOR_UNROLL
  for (int v = 0; v < kStateVectors; ++v) {
    values[v] = (values[v] - by_key[v] * token.alpha) * token.beta;
    outputs[v] = MulAdd(values[v], Splat<Floats>(token.key_dot_query), by_query[v] * token.alpha);
  }
}

// S = alpha S + k d^T
PREDICTOR_INLINE void UpdateState(const float* before, float* after, int key_dim, const DeltaToken token,
                                  const Floats* corrections) {
  for (int i = 0; i < key_dim; ++i, before += kTileColumns, after += kTileColumns) {
    const Floats key = Splat<Floats>(token.key[i]);
    PREDICTOR_UNROLL
    for (int v = 0; v < kStateVectors; ++v)
      Store(after + v * kLanes, MulAdd(key, corrections[v], Load<Floats>(before + v * kLanes) * token.alpha));
  }
}

void RunHead(const DeltaJob& job, const Step* steps, int count, int head) {
  const DeltaLayer layer = job.layer;
  static thread_local Scratch token_scratch, vector_scratch;
  DeltaToken* tokens = token_scratch.Get<DeltaToken>(count);
  float* vectors = vector_scratch.Get<float>(static_cast<size_t>(count) * 2 * layer.key_dim);
  for (int at = 0; at < count; ++at)
    tokens[at] = PrepareToken(job, steps[at], head, vectors + static_cast<size_t>(at) * 2 * layer.key_dim);
  const size_t row_width = 2 * layer.Keys() + layer.Values(), tile_size = layer.key_dim * kTileColumns;
  for (int first = 0; first < layer.value_dim; first += kTileColumns) {
    const int column = head * layer.value_dim + first, width = layer.value_dim - first;
    const Places places(job.recurrence, static_cast<size_t>(head) * layer.HeadSize() + first * layer.key_dim,
                        tile_size);
    for (int at = 0; at < count; ++at) {
      const Step step = steps[at];
      const float* before = places.Before(step);
      float* logged = step.entry < 0 ? nullptr : job.recurrence.Entry(step) + layer.Keys() + column;
      const float* source =
          step.row < 0 ? logged : job.qkv + step.row * row_width + 2 * layer.Keys() + column;
      Floats values[kStateVectors], outputs[kStateVectors];
      PREDICTOR_UNROLL
      for (int v = 0; v < kStateVectors; ++v) values[v] = LoadUpTo(source + v * kLanes, width - v * kLanes);
      if (step.row >= 0) {
        // Only the first step finds its state in main memory.
        Prefetcher ahead{reinterpret_cast<uintptr_t>(before) + (at ? 0 : kPrefetchBytes), at ? 0 : 64};
        ReadState(before, layer.key_dim, tokens[at], values, outputs, ahead);
        float* out = job.out + static_cast<size_t>(step.row) * layer.Values() + column;
        PREDICTOR_UNROLL
        for (int v = 0; v < kStateVectors; ++v) {
          StoreUpTo(out + v * kLanes, outputs[v], width - v * kLanes);
          if (logged) StoreUpTo(logged + v * kLanes, values[v], width - v * kLanes);
        }
      }
      if (float* after = places.After(step)) UpdateState(before, after, layer.key_dim, tokens[at], values);
    }
  }
}

void DeltaRule(const DeltaJob& job, Team& team) {
  ForEachSequence(job.recurrence, job.layer.value_heads, team,
                  [&](const Step* steps, int count, int head) { RunHead(job, steps, count, head); });
}
