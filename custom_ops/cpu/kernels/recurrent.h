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

// A task's state is [taps - 1][its channels], the oldest input first. `taps` may be a constant.
template <typename Taps>
void Convolve(const ConvolutionJob job, const Step* steps, int count, int part, Taps taps) {
  const int length = taps, channels = job.layer.channels, first = part * kTaskChannels;
  const int width = std::min(kTaskChannels, channels - first);
  const Places places(job.recurrence, static_cast<size_t>(taps - 1) * first, (taps - 1) * width);
  for (const Step* next = steps; next != steps + count; ++next) {
    const Step step = *next;
    const size_t at = static_cast<size_t>(std::max(step.row, 0)) * channels + first;
    float *logged = step.entry < 0 ? nullptr : job.recurrence.Entry(step) + first,
          *after = places.After(step);
    const float *x = step.row < 0 ? logged : job.x + at, *before = places.Before(step);
    for (int i = 0; i < width; i += kLanes) {
      const int left = width - i;
      const Floats newest = LoadUpTo(x + i, left);
      Floats sum{};
#pragma GCC unroll 4
      for (int tap = 0; tap < length; ++tap) {
        const Floats input = tap < taps - 1 ? LoadUpTo(before + tap * width + i, left) : newest;
        sum = MulAdd(input, LoadUpTo(job.layer.weight + tap * channels + first + i, left), sum);
        if (after && tap) StoreUpTo(after + (tap - 1) * width + i, input, left);
      }
      if (step.row < 0) continue;
      Prefetcher{reinterpret_cast<uintptr_t>(x + i) + channels * sizeof(float), 0}.Lines<kIntoL1>(1);
      StoreUpTo(job.out + at + i, job.layer.has_silu ? TimesSigmoid(sum, sum) : sum, left);
      if (logged) StoreUpTo(logged + i, newest, left);
    }
  }
}

void Convolution(const ConvolutionJob& job, Team& team) {
  const int taps = job.layer.taps;
  ForEachSequence(job.recurrence, CeilDiv(job.layer.channels, kTaskChannels), team,
                  [&](const Step* steps, int count, int part) {
                    if (taps == 3) return Convolve(job, steps, count, part, std::integral_constant<int, 3>());
                    if (taps == 4) return Convolve(job, steps, count, part, std::integral_constant<int, 4>());
                    Convolve(job, steps, count, part, taps);
                  });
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
  for (const float* own : {row + key_at, row + layer.Keys() + key_at}) {  // a prompt's rows lie far apart
    Prefetcher ahead{
        reinterpret_cast<uintptr_t>(own) + 2 * (2 * layer.Keys() + layer.Values()) * sizeof(float), 64};
    for (int i = 0; i < size; i += 16) ahead.Lines(1);
  }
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

// What a token reads of a tile of the state before it.
struct Readings {
  Floats by_key[kStateVectors], by_query[kStateVectors];
};

// One sweep over a tile. If kUpdates, it first becomes alpha S + k d^T, with the key and corrections d of
// `done`. If kReads, `next` reads it.
template <bool kUpdates, bool kReads>
PREDICTOR_INLINE void Sweep(const float* before, float* after, int key_dim, const DeltaToken done,
                            const Floats* corrections, const DeltaToken next, Readings& readings,
                            Prefetcher ahead) {
  Readings sums{};
  for (int i = 0; i < key_dim; ++i) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      if (v * kLanes % 16 == 0) ahead.Lines(1);
      const int at = i * kTileColumns + v * kLanes;
      Floats own = Load<Floats>(before + at);
      if constexpr (kUpdates)
        Store(after + at, own = MulAdd(Splat<Floats>(done.key[i]), corrections[v], own * done.alpha));
      if constexpr (kReads) {
        sums.by_key[v] = MulAdd(own, Splat<Floats>(next.key[i]), sums.by_key[v]);
        sums.by_query[v] = MulAdd(own, Splat<Floats>(next.query[i]), sums.by_query[v]);
      }
    }
  }
  if constexpr (kReads) readings = sums;
}

// A row's correction is d = beta (v - alpha S^T k), and its output alpha S^T q + (k . q) d. Both are of the
// state before it, so a draft's leaf writes no state.
void RunTile(const DeltaJob job, const Step* steps, const DeltaToken* tokens, int count, int head,
             int first) {
  const DeltaLayer& layer = job.layer;
  const int column = head * layer.value_dim + first, width = layer.value_dim - first, key_dim = layer.key_dim;
  const size_t row_width = 2 * layer.Keys() + layer.Values();
  const Places places(job.recurrence, static_cast<size_t>(head) * layer.HeadSize() + first * key_dim,
                      key_dim * kTileColumns);
  Readings readings{};
  bool has_read = false;
  for (int at = 0; at < count; ++at) {
    const Step step = steps[at];
    const DeltaToken token = tokens[at];
    const float* before = places.Before(step);
    // Only the first sweep finds the state in main memory.
    Prefetcher ahead{reinterpret_cast<uintptr_t>(before) + (at ? 0 : kPrefetchBytes), at ? 0 : 64};
    float* logged = step.entry < 0 ? nullptr : job.recurrence.Entry(step) + layer.Keys() + column;
    const float* source = step.row < 0 ? logged : job.qkv + step.row * row_width + 2 * layer.Keys() + column;
    Floats values[kStateVectors];
    PREDICTOR_UNROLL
    for (int v = 0; v < kStateVectors; ++v) values[v] = LoadUpTo(source + v * kLanes, width - v * kLanes);
    if (step.row >= 0) {
      if (!has_read) Sweep<false, true>(before, nullptr, key_dim, token, values, token, readings, ahead);
      ahead.stride = 0;
      Prefetcher{reinterpret_cast<uintptr_t>(source) + row_width * sizeof(float), 64}.Lines(kTileColumns /
                                                                                            16);
      float* out = job.out + static_cast<size_t>(step.row) * layer.Values() + column;
      PREDICTOR_UNROLL
      for (int v = 0; v < kStateVectors; ++v) {
        values[v] = (values[v] - readings.by_key[v] * token.alpha) * token.beta;
        const Floats output =
            MulAdd(values[v], Splat<Floats>(token.key_dot_query), readings.by_query[v] * token.alpha);
        StoreUpTo(out + v * kLanes, output, width - v * kLanes);
        if (logged) StoreUpTo(logged + v * kLanes, values[v], width - v * kLanes);
      }
    }
    float* after = places.After(step);
    has_read = after && at + 1 < count && steps[at + 1].row >= 0 && steps[at + 1].before == step.after;
    if (has_read) {
      Sweep<true, true>(before, after, key_dim, token, values, tokens[at + 1], readings, ahead);
    } else if (after) {
      Sweep<true, false>(before, after, key_dim, token, values, token, readings, ahead);
    }
  }
}

void RunHead(const DeltaJob& job, const Step* steps, int count, int head) {
  const size_t size = 2 * job.layer.key_dim;
  static thread_local Scratch token_scratch, vector_scratch;
  DeltaToken* tokens = token_scratch.Get<DeltaToken>(count);
  float* vectors = vector_scratch.Get<float>(count * size);
  for (int at = 0; at < count; ++at) tokens[at] = PrepareToken(job, steps[at], head, vectors + at * size);
  for (int first = 0; first < job.layer.value_dim; first += kTileColumns)
    RunTile(job, steps, tokens, count, head, first);
}

void DeltaRule(const DeltaJob& job, Team& team) {
  ForEachSequence(job.recurrence, job.layer.value_heads, team,
                  [&](const Step* steps, int count, int head) { RunHead(job, steps, count, head); });
}
