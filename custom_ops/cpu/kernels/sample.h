// All work across the vocabulary, for one row at a time: biases, penalties, a mask, temperature, top-k,
// min-p, top-p and the keyed draw, in that order. Nothing here depends on how large a summary was asked for.
class RowSampler {
 public:
  RowSampler(const SampleJob& job, int row)
      : job_(job),
        settings_(job.settings[row]),
        raw_(job.logits + static_cast<size_t>(row) * job.vocabulary),
        padded_(RoundUp(job.vocabulary, 4 * kLanes)) {
    static thread_local Scratch scratch;
    logits_ = scratch.Get<float>(2 * static_cast<size_t>(padded_));
    weights_ = logits_ + padded_;
  }

  void Summarise(Entry* out) {
    std::fill(out, out + job_.Width(), Entry{-1, 0, -kInfinity});
    if (!ReadLogits()) return;
    const double raw_entropy = settings_.wants_entropy ? RawEntropy() : 0;
    const int count = settings_.temperature > 0 ? std::max(job_.top_count, kUsualNucleus) : job_.top_count;
    const std::vector<Ranked> raw_top = Top(count);
    const std::vector<Ranked> top = Penalise() ? Top(count) : raw_top;
    if (top.empty()) return;
    drawn_ = top[0].token;
    if (settings_.temperature > 0) {
      Filter(top);
      Draw();
    }
    if (settings_.wants_entropy) out[job_.Width() - 1] = {-1, Entropy(top[0].logit), raw_entropy};
    *out++ = Describe(drawn_);
    for (const std::vector<Ranked>* list : {&top, &raw_top}) {
      const int known = std::min<int>(job_.top_count, list->size());
      for (int i = 0; i < known; ++i) out[i] = Describe((*list)[i].token);
      out += job_.top_count;
    }
    ForEachToken(settings_.asked, [&](int token) { *out++ = Describe(token); });
  }

 private:
  // Most nuclei end within this many top tokens, and are found without another look at the row.
  static constexpr int kUsualNucleus = 32;

  template <typename Visit>
  void ForEachToken(const TokenSpan& span, const Visit& visit) const {
    const int32_t* tokens = job_.tokens + static_cast<size_t>(span.start);
    for (size_t i = 0; i < static_cast<size_t>(span.count); ++i) visit(tokens[i]);
  }

  Entry Describe(int token) const {
    const double probability = settings_.temperature > 0 ? weights_[token] / total_ : token == drawn_;
    return {static_cast<double>(token), probability, raw_[token] - log_normaliser_};
  }

  // Before the penalties.
  double RawEntropy() const {
    const float normaliser = static_cast<float>(log_normaliser_);
    return Sum([&](int i) {
      const Floats logprobs = Load<Floats>(logits_ + i) - normaliser, chances = Exp(logprobs);
      return chances > 0.0f ? -chances * logprobs : Floats{};
    });
  }

  // After Filter, which gave the largest logit a weight of 1.
  double Entropy(float largest) const {
    if (settings_.temperature == 0) return 0;
    const float sharpness =
        Sharpness(settings_.late_temperature ? settings_.late_temperature : settings_.temperature);
    const double depths = Sum([&](int i) {
      const Floats weights = Load<Floats>(weights_ + i);
      return weights > 0.0f ? weights * ((largest - Load<Floats>(logits_ + i)) * sharpness) : Floats{};
    });
    return std::log(total_) + depths / total_;
  }

  // Copies the row and finds its log-sum-exp. False if that is not a number.
  bool ReadLogits() {
    std::memcpy(logits_, raw_, job_.vocabulary * sizeof(float));
    std::fill(logits_ + job_.vocabulary, logits_ + padded_, -kInfinity);
    Floats largest = Splat<Floats>(-kInfinity);
    for (int i = 0; i < padded_; i += 4 * kLanes) largest = Max(largest, MaxOfFour(i));
    const float max = FoldMax(largest);
    log_normaliser_ = max + std::log(Sum([&](int i) { return Exp(Load<Floats>(logits_ + i) - max); }));
    return std::isfinite(log_normaliser_);
  }

  PREDICTOR_INLINE Floats MaxOfFour(int i) const {
    const float* at = logits_ + i;
    return Max(Max(Load<Floats>(at), Load<Floats>(at + kLanes)),
               Max(Load<Floats>(at + 2 * kLanes), Load<Floats>(at + 3 * kLanes)));
  }

  // Short runs are added in float and the runs in double, so a large vocabulary loses no precision.
  template <typename Term>
  PREDICTOR_INLINE double Sum(const Term& term) const {
    double total = 0;
    for (int start = 0; start < padded_; start += 32 * kLanes) {
      Floats run{};
      const int end = std::min(padded_, start + 32 * kLanes);
      for (int i = start; i < end; i += kLanes) run += term(i);
      total += FoldSum(run);
    }
    return total;
  }

  // The best `count` tokens in order; fewer if the rest are banned.
  std::vector<Ranked> Top(int count) const {
    std::vector<Ranked> best;
    best.reserve(2 * count + 4 * kLanes);
    float bar = -kInfinity;  // a later token that only equals it loses the tie
    for (int i = 0; i < padded_; i += 4 * kLanes) {
      if (!Any(MaxOfFour(i) > bar)) continue;
      for (int token = i; token < i + 4 * kLanes; ++token) {
        if (logits_[token] > bar) best.push_back({logits_[token], token});
      }
      if (best.size() >= 2 * static_cast<size_t>(count)) {
        std::nth_element(best.begin(), best.begin() + count - 1, best.end());
        best.resize(count);
        bar = best.back().logit;
      }
    }
    std::sort(best.begin(), best.end());
    best.resize(std::min<size_t>(count, best.size()));
    return best;
  }

  // True if any logit may have changed.
  bool Penalise() {
    const int biased = static_cast<int>(settings_.biased.count);
    const int early = biased - static_cast<int>(settings_.late_biases);
    Bias(0, early);
    const bool has_penalty = settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
                             settings_.frequency_penalty != 0;
    if (has_penalty) {
      // `weights_` is free until Filter, and counts each token's uses in the answer; -1 marks it done.
      float* uses = weights_;
      std::fill(uses, uses + padded_, 0.0f);
      for (const TokenSpan& span : {settings_.output, settings_.path}) {
        ForEachToken(span, [&](int token) { ++uses[token]; });
      }
      for (const TokenSpan& span : {settings_.prompt, settings_.output, settings_.path}) {
        ForEachToken(span, [&](int token) {
          if (uses[token] < 0 || logits_[token] == -kInfinity) return;
          double logit = logits_[token];
          logit = logit > 0 ? logit / settings_.repetition_penalty : logit * settings_.repetition_penalty;
          if (uses[token] > 0)
            logit -= settings_.presence_penalty + settings_.frequency_penalty * uses[token];
          logits_[token] = static_cast<float>(std::clamp(logit, -1e30, 1e30));
          uses[token] = -1;
        });
      }
    }
    Bias(early, biased);
    ForEachToken(settings_.banned, [&](int token) { logits_[token] = -kInfinity; });
    if (settings_.mask) Mask();
    return has_penalty || settings_.banned.count > 0 || settings_.biased.count > 0 || settings_.mask;
  }

  void Bias(int first, int end) {
    const int32_t* tokens = job_.tokens + static_cast<size_t>(settings_.biased.start);
    const double* biases = job_.biases + static_cast<size_t>(settings_.first_bias);
    for (int i = first; i < end; ++i) {
      logits_[tokens[i]] = std::min(logits_[tokens[i]] + static_cast<float>(biases[i]), 1e30f);
    }
  }

  void Mask() {
    const uint32_t* mask = job_.masks + static_cast<size_t>(settings_.mask - 1) * MaskWords(job_.vocabulary);
    const Words bits = Splat<Words>(1u) << Words(LaneIndices());
    for (int i = 0; i < job_.vocabulary; i += kLanes) {
      const Words allowed = bits & (mask[i / 32] >> (i % 32));
      Store(logits_ + i, allowed != 0 ? Load<Floats>(logits_ + i) : Splat<Floats>(-kInfinity));
    }
  }

  // Sets `weights_` to the unnormalised probabilities, 0 where a filter removed the token.
  void Filter(const std::vector<Ranked>& top) {
    const float max = top[0].logit, sharpness = Sharpness(settings_.temperature);
    const float min_p = static_cast<float>(settings_.min_p);
    const float least = settings_.late_temperature == 0 ? min_p : 0;
    total_ = Sum([&](int i) {
      Floats weights = Exp((Load<Floats>(logits_ + i) - max) * sharpness);
      weights = weights >= least ? weights : Floats{};
      Store(weights_ + i, weights);
      return weights;
    });
    if (settings_.top_k > 0 && settings_.top_k < job_.vocabulary) {
      const size_t k = static_cast<size_t>(settings_.top_k);
      KeepThrough(k <= top.size() ? top[k - 1] : Top(static_cast<int>(k)).back());
    }
    if (settings_.top_p < 1) KeepThrough(NucleusEnd(top));
    if (settings_.late_temperature == 0) return;
    const float late = Sharpness(settings_.late_temperature);
    total_ = Sum([&](int i) {
      const Floats all = Exp((Load<Floats>(logits_ + i) - max) * late);
      const Floats early = Load<Floats>(weights_ + i);
      const Floats weights = (early >= min_p ? early : Floats{}) > 0.0f ? all : Floats{};
      Store(weights_ + i, weights);
      return weights;
    });
  }

  static float Sharpness(double temperature) {
    return static_cast<float>(std::clamp(1 / temperature, 1e-30, 1e30));
  }

  Ranked NucleusEnd(const std::vector<Ranked>& top) const {
    const double goal = settings_.top_p * total_;
    double mass = 0;
    for (size_t i = 0; i < std::min<size_t>(kUsualNucleus, top.size()); ++i) {
      mass += weights_[top[i].token];
      if (mass >= goal) return top[i];
    }
    // The end's weight is in (low, high]: all tokens under `low` hold less than what the nucleus leaves out.
    // Vector passes narrow that band, so that only a few tokens need ranking.
    float low = static_cast<float>((total_ - goal) / job_.vocabulary / 2), high = 1;
    double above = 0;
    for (int halving = 0; halving < 9; ++halving) {
      const float middle = std::sqrt(low * high);
      mass = Sum([&](int i) {
        const Floats weights = Load<Floats>(weights_ + i);
        return weights > middle ? weights : Floats{};
      });
      (mass >= goal ? low : high) = middle;
      if (mass < goal) above = mass;
    }
    std::vector<Ranked> band;
    for (int i = 0; i < padded_; i += kLanes) {
      const Floats weights = Load<Floats>(weights_ + i);
      if (!Any((weights <= high ? weights : Floats{}) > low)) continue;
      for (int token = i; token < i + kLanes; ++token) {
        if (weights_[token] > low && weights_[token] <= high) band.push_back({logits_[token], token});
      }
    }
    // Only rounding can leave the band empty, and then the nucleus is as good as the whole row.
    return band.empty() ? Ranked{-kInfinity, 0} : FindByMass(band, weights_, goal - above);
  }

  void KeepThrough(Ranked last) {
    total_ = Sum([&](int i) {
      const Floats logits = Load<Floats>(logits_ + i);
      const Floats all = Load<Floats>(weights_ + i);
      const Floats tied = LaneIndices() + i <= last.token ? all : Floats{};
      const Floats weights = logits > last.logit ? all : logits == last.logit ? tied : Floats{};
      Store(weights_ + i, weights);
      return weights;
    });
  }

  // The Gumbel-max draw, as a race: the largest weight / E wins, where E = -ln(1 - u) and u is the token's
  // uniform noise. As E >= u, most tokens are ruled out without a logarithm.
  void Draw() {
    const uint32_t low = static_cast<uint32_t>(settings_.key_low),
                   high = static_cast<uint32_t>(settings_.key_high);
    double best = 0;
    for (int i = 0; i < padded_; i += kLanes) {
      const Floats weights = Load<Floats>(weights_ + i);
      if (!Any(weights > 0.0f)) continue;
      Words bits = Words(LaneIndices() + i);
      NoiseBits(bits, low, high);
      const Ints hopeful = weights > ToFloats(Ints(bits >> 8)) * static_cast<float>(best * 0x1p-24 * 0.999);
      if (!Any(hopeful)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!hopeful[lane]) continue;
        const double score = weights[lane] / -std::log1p(-(bits[lane] + 0.5) * 0x1p-32);
        if (score > best) {
          best = score;
          drawn_ = i + lane;
        }
      }
    }
  }

  const SampleJob& job_;
  const RowSettings& settings_;
  const float* raw_;
  const int padded_;
  float *logits_, *weights_;
  double log_normaliser_ = 0, total_ = 1;
  int drawn_ = -1;
};

void Sample(const SampleJob& job, Team& team) {
  team.ForEach(job.rows, [&](int row) {
    RowSampler(job, row).Summarise(job.out + static_cast<size_t>(row) * job.Width());
  });
}
