// The small instructions, on plain rows.

// Calls visit(row). A task has enough values to be worth handing to another thread.
template <typename Visit>
void ForEachRow(int rows, size_t values_in_row, Team& team, const Visit& visit) {
  const EvenRuns runs(rows, static_cast<int>(std::max<size_t>(16384 / values_in_row, 1)));
  team.ForEach(runs.count, [&](int run) {
    for (int row = runs.Start(run); row < runs.Start(run + 1); ++row) visit(static_cast<size_t>(row));
  });
}

void Norm(const NormJob& job, Team& team) {
  const int size = job.norm.size;
  const float* bias = job.norm.bias;
  ForEachRow(job.rows, job.width, team, [&](size_t row) {
    for (int first = 0; first < job.width; first += size) {
      const float* x = job.x + row * job.width + first;
      float* out = job.out + row * job.width + first;
      if (bias) {
        Floats sum{};
        for (int i = 0; i < size; i += kLanes) sum += LoadUpTo(x + i, size - i);
        const float mean = FoldSum(sum) / size;
        for (int i = 0; i < size; i += kLanes) StoreUpTo(out + i, LoadUpTo(x + i, size - i) - mean, size - i);
        x = out;
      }
      const float factor = NormFactor(x, size, job.norm.norm.epsilon);
      for (int i = 0; i < size; i += kLanes) {
        Floats values =
            LoadUpTo(x + i, size - i) * factor * LoadUpTo(job.norm.norm.weight + first + i, size - i);
        if (bias) values += LoadUpTo(bias + first + i, size - i);
        StoreUpTo(out + i, values, size - i);
      }
    }
  });
}

PREDICTOR_INLINE Floats Apply(Function function, Floats x, Floats y) {
  if (IsBinary(function)) return function == Function::kAdd ? x + y : x * y;
  if (function == Function::kSigmoid) return TimesSigmoid(Splat<Floats>(1.0f), x);
  return function == Function::kTanh ? Tanh(x) : Activate(function, x);
}

void Elementwise(const ElementwiseJob& job, Team& team) {
  ForEachRow(job.rows, job.width, team, [&, job](size_t row) {
    for (int i = 0; i < job.width; i += kLanes) {
      const int count = job.width - i;
      const Floats x = LoadUpTo(job.x + row * job.width + i, count);
      const Floats y = job.y ? LoadUpTo(job.y + row * job.y_stride + i, count) : x;
      StoreUpTo(job.out + row * job.width + i, Apply(job.function, x, y), count);
    }
  });
}

void Mix(const MixJob& job, Team& team) {
  ForEachRow(job.rows, static_cast<size_t>(job.count) * job.width, team, [&, job](size_t row) {
    for (int i = 0; i < job.width; i += kLanes) {
      const int count = job.width - i;
      Floats sum{};
      for (size_t at = row * job.count; at < (row + 1) * job.count; ++at) {
        const Floats own = LoadUpTo(job.x + static_cast<size_t>(job.places[at]) * job.width + i, count);
        sum = MulAdd(own, Splat<Floats>(job.weights[at]), sum);
      }
      if (job.add) sum += LoadUpTo(job.add + row * job.width + i, count);
      StoreUpTo(job.out + row * job.width + i, sum, count);
    }
  });
}

// NaN ranks as the lowest number does.
void Top(const TopJob& job, Team& team) {
  ForEachRow(job.rows, job.width, team, [&, job](size_t row) {
    const float* x = job.x + row * job.width;
    const auto load = [&](int at) PREDICTOR_LAMBDA {
      const Floats lowest = Splat<Floats>(std::numeric_limits<float>::lowest());
      return LaneIndices() < job.width - at ? Max(LoadUpTo(x + at, job.width - at), lowest) : lowest;
    };
    Ranked best[kMostTop];
    std::fill_n(best, job.count, Ranked{-kInfinity, 0});
    for (int i = 0; i < job.width; i += kLanes) {
      const Floats values = load(i);
      if (!Any(values > best[job.count - 1].logit)) continue;
      for (int lane = 0; lane < std::min(kLanes, job.width - i); ++lane) {
        Ranked own{values[lane], i + lane};
        for (int rank = 0; rank < job.count; ++rank)
          if (own < best[rank]) std::swap(own, best[rank]);
      }
    }
    constexpr int kBlock = 1024;  // one float sum over a whole vocabulary would lose its small terms
    double total = 0;
    for (int first = 0; first < job.width; first += kBlock) {
      Floats sum{};
      for (int i = first; i < std::min(first + kBlock, job.width); i += kLanes)
        sum += Exp(Max(load(i) - best[0].logit, Splat<Floats>(-80.0f)));
      total += FoldSum(sum);
    }
    const float log_sum = static_cast<float>(std::log(total));
    float* out = job.out + row * 2 * job.count;
    for (int rank = 0; rank < job.count; ++rank) {
      out[rank] = job.tokens ? job.tokens[best[rank].token] : static_cast<float>(best[rank].token);
      out[job.count + rank] = best[rank].logit - best[0].logit - log_sum;
    }
  });
}
