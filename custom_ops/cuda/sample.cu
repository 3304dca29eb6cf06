// All work across the vocabulary, one block a row: biases, penalties, temperature, top-k, min-p, top-p and
// the keyed draw. Thread t owns tokens t, t + kThreads, ...; every thread takes the same branches around a
// reduction.
#include "cuda/kernels.h"
#include "cuda/numbers.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 512;
// Most filters end within this many top tokens, and are found without another look at the whole row.
constexpr int kUsualNucleus = 64;

// A token's place in the order: a higher logit, and then a lower id, is larger. 0 is no token, or a banned
// one.
using Rank = unsigned long long;

struct Pass {
  SampleJob job;
  float* scores;  // [rows][logits after penalties, weights][vocabulary]
  int* marks;     // [rows][vocabulary]: 1 if in the prompt, plus 2 for each use in the answer
};

__device__ __forceinline__ float Weight(float exponent) { return exponent < -60 ? 0 : expf(exponent); }

__device__ __forceinline__ float Sharpness(double temperature) {
  return static_cast<float>(Clamp(1 / temperature, 1e-30, 1e30));
}

// Hands out a row's tokens, best first.
class Ranking {
 public:
  __device__ Ranking(const float* logits, int vocabulary) : logits_(logits), vocabulary_(vocabulary) {
#pragma unroll 4
    for (int token = threadIdx.x; token < vocabulary; token += kThreads)
      own_best_ = Larger{}(own_best_, Of(token));
  }

  __device__ Rank Of(int token) const {
    const float logit = logits_[token];
    const uint32_t bits = logit == 0 ? 0 : __float_as_uint(logit);  // -0 ties with 0
    const Rank order = bits >> 31 ? ~bits : bits | 0x80000000;
    return logit == -INFINITY ? 0 : order << 32 | (vocabulary_ - 1 - token);
  }

  __device__ int Token(Rank rank) const { return vocabulary_ - 1 - static_cast<int>(rank & 0xffffffff); }

  __device__ Rank Next() {
    const Rank best = AcrossBlock<kThreads>(own_best_, Larger{});
    if (!best) return 0;
    // The whole block looks for the next best among the tokens of the thread that had this one.
    const int owner = Token(best) % kThreads;
    Rank next = 0;
    for (int token = owner + threadIdx.x * kThreads; token < vocabulary_; token += kThreads * kThreads) {
      if (Of(token) < best) next = Larger{}(next, Of(token));
    }
    next = AcrossBlock<kThreads>(next, Larger{});
    if (static_cast<int>(threadIdx.x) == owner) own_best_ = next;
    return best;
  }

 private:
  const float* logits_;
  int vocabulary_;
  Rank own_best_ = 0;
};

class RowSampler {
 public:
  __device__ RowSampler(const Pass& pass, size_t row)
      : settings_(pass.job.settings[row]),
        tokens_(pass.job.tokens),
        biases_(pass.job.biases),
        vocabulary_(pass.job.vocabulary),
        raw_(pass.job.logits + row * vocabulary_),
        logits_(pass.scores + 2 * row * vocabulary_),
        weights_(logits_ + vocabulary_),
        marks_(pass.marks + row * vocabulary_) {}

  __device__ __forceinline__ void Summarise(Entry* out, int width, int top_count) {
    for (int i = threadIdx.x; i < width; i += kThreads) out[i] = {-1, 0, -INFINITY};
    if (!ReadLogits()) return;
    Penalise();
    const Ranking ranking(logits_, vocabulary_);
    const Rank top = Ranking(ranking).Next();
    if (!top) return;
    drawn_ = ranking.Token(top);
    if (settings_.temperature > 0) {
      Filter(ranking);
      Draw();
    }
    if (threadIdx.x == 0) out[0] = Describe(drawn_);
    List(ranking, out + 1, top_count);
    List(Ranking(raw_, vocabulary_), out + 1 + top_count, top_count);
    ForEachIn(settings_.asked, [&](int token, int i) { out[1 + 2 * top_count + i] = Describe(token); });
  }

 private:
  template <typename Visit>
  __device__ __forceinline__ void ForEachIn(const TokenSpan& span, const Visit& visit) const {
    const int32_t* tokens = tokens_ + static_cast<size_t>(span.start);
    for (int i = threadIdx.x; i < static_cast<int>(span.count); i += kThreads) visit(tokens[i], i);
  }

  template <typename Visit>
  __device__ __forceinline__ void ForEachOwn(const Visit& visit) const {
#pragma unroll 4
    for (int token = threadIdx.x; token < vocabulary_; token += kThreads) visit(token);
  }

  template <typename Term>
  __device__ __forceinline__ double Sum(const Term& term) const {
    double sum = 0;
    ForEachOwn([&](int token) { sum += term(token); });
    return AcrossBlock<kThreads>(sum, Add{});
  }

  __device__ Entry Describe(int token) const {
    const double probability = settings_.temperature > 0 ? weights_[token] / total_ : token == drawn_;
    return {static_cast<double>(token), probability, raw_[token] - log_normaliser_};
  }

  __device__ __forceinline__ void List(Ranking ranking, Entry* out, int count) const {
    for (int i = 0; i < count; ++i) {
      const Rank rank = ranking.Next();
      if (!rank) return;
      if (threadIdx.x == 0) out[i] = Describe(ranking.Token(rank));
    }
  }

  // Copies the row and finds its log-sum-exp. False if that is not a number.
  __device__ __forceinline__ bool ReadLogits() {
    float largest = -INFINITY;
    ForEachOwn([&](int token) { largest = fmaxf(largest, logits_[token] = raw_[token]); });
    largest = AcrossBlock<kThreads>(largest, Larger{});
    log_normaliser_ = largest + log(Sum([&](int token) { return Weight(raw_[token] - largest); }));
    return fabs(log_normaliser_) < INFINITY;
  }

  __device__ __forceinline__ void Penalise() {
    const double* biases = biases_ + static_cast<size_t>(settings_.first_bias);
    ForEachIn(settings_.biased, [&](int token, int i) {
      logits_[token] = fminf(logits_[token] + static_cast<float>(biases[i]), 1e30f);
    });
    __syncthreads();
    const double repetition = settings_.repetition_penalty;
    if (repetition != 1 || settings_.presence_penalty != 0 || settings_.frequency_penalty != 0) {
      ForEachOwn([&](int token) { marks_[token] = 0; });
      __syncthreads();
      // Integer atomics give the same result in any order.
      ForEachIn(settings_.prompt, [&](int token, int) { atomicOr(marks_ + token, 1); });
      ForEachIn(settings_.output, [&](int token, int) { atomicAdd(marks_ + token, 2); });
      ForEachIn(settings_.path, [&](int token, int) { atomicAdd(marks_ + token, 2); });
      __syncthreads();  // every use is counted
      ForEachOwn([&](int token) {
        if (!marks_[token] || logits_[token] == -INFINITY) return;
        double logit = logits_[token];
        logit = logit > 0 ? logit / repetition : logit * repetition;
        if (const int uses = marks_[token] / 2)
          logit -= settings_.presence_penalty + settings_.frequency_penalty * uses;
        logits_[token] = static_cast<float>(Clamp(logit, -1e30, 1e30));
      });
      __syncthreads();
    }
    ForEachIn(settings_.banned, [&](int token, int) { logits_[token] = -INFINITY; });
    __syncthreads();
  }

  // Sets `weights_` to the unnormalised probabilities, 0 where a filter removed the token.
  __device__ __forceinline__ void Filter(const Ranking& ranking) {
    const float largest = logits_[drawn_], min_p = static_cast<float>(settings_.min_p);
    const float least = settings_.late_temperature == 0 ? min_p : 0;
    const float sharpness = Sharpness(settings_.temperature);
    total_ = Sum([&](int token) {
      const float weight = Weight((logits_[token] - largest) * sharpness);
      return weights_[token] = weight >= least ? weight : 0;
    });
    if (settings_.top_k > 0 && settings_.top_k < vocabulary_) {
      KeepUntil(ranking, floor(settings_.top_k), [](int) { return 1.0f; });
    }
    if (settings_.top_p < 1)
      KeepUntil(ranking, settings_.top_p * total_, [&](int token) { return weights_[token]; });
    if (settings_.late_temperature == 0) return;
    const float late = Sharpness(settings_.late_temperature);
    __syncthreads();  // no thread still reads a weight that is about to change
    total_ = Sum([&](int token) {
      const bool is_kept = weights_[token] > 0 && weights_[token] >= min_p;
      return weights_[token] = is_kept ? Weight((logits_[token] - largest) * late) : 0;
    });
  }

  // Keeps the best tokens, up to the one at which their running mass reaches `goal`.
  template <typename Mass>
  __device__ __forceinline__ void KeepUntil(Ranking ranking, double goal, const Mass& mass) {
    Rank last = 0;
    double reached = 0;
    for (int i = 0; i < kUsualNucleus && !last; ++i) {
      const Rank rank = ranking.Next();
      if (!rank) return;
      reached += mass(ranking.Token(rank));
      if (reached >= goal) last = rank;
    }
    if (!last) {  // found bit by bit: the highest rank such that it and those above it are enough
      for (Rank bit = 1ULL << 63; bit; bit >>= 1) {
        if (bit >> 32 == 0 && bit >= static_cast<Rank>(vocabulary_)) continue;
        if (Sum([&](int token) { return ranking.Of(token) >= (last | bit) ? mass(token) : 0; }) >= goal)
          last |= bit;
      }
    }
    __syncthreads();  // no thread still reads a weight that is about to change
    total_ =
        Sum([&](int token) { return weights_[token] = ranking.Of(token) >= last ? weights_[token] : 0; });
  }

  // The Gumbel-max draw, as a race: the largest weight / E wins, where E = -ln(1 - u) and u is the token's
  // uniform noise. As E >= u, most tokens are ruled out without a logarithm.
  __device__ __forceinline__ void Draw() {
    const uint32_t low = static_cast<uint32_t>(settings_.key_low),
                   high = static_cast<uint32_t>(settings_.key_high);
    double best = 0;
    int winner = 0;
    ForEachOwn([&](int token) {
      uint32_t bits = token;
      NoiseBits(bits, low, high);
      const double uniform = (bits + 0.5) * 0x1p-32;
      if (weights_[token] <= 0.999 * best * uniform) return;
      const double score = weights_[token] / -log1p(-uniform);
      if (score > best) best = score, winner = token;
    });
    const bool has_won = best == AcrossBlock<kThreads>(best, Larger{});
    drawn_ = -AcrossBlock<kThreads>(has_won ? -winner : -vocabulary_, Larger{});
  }

  const RowSettings& settings_;
  const int32_t* tokens_;
  const double* biases_;
  const int vocabulary_;
  const float* raw_;
  float *logits_, *weights_;
  int* marks_;
  double log_normaliser_ = 0, total_ = 1;
  int drawn_ = -1;
};

// Grid: [rows].
__global__ void __launch_bounds__(kThreads, 1) SampleKernel(Pass pass) {
  const size_t row = blockIdx.x;
  RowSampler(pass, row).Summarise(pass.job.out + row * pass.job.Width(), pass.job.Width(),
                                  pass.job.top_count);
}

}  // namespace

void Sample(SampleJob job, Device& device) {
  const size_t rows = job.rows, entries = rows * job.Width();
  Entry* host = job.out;
  job.out = device.Get<Entry>(Scratch::kResult, entries);
  std::tie(job.settings, job.tokens, job.biases) =
      device.Stage(HostSpan<RowSettings>{job.settings, rows},
                   HostSpan<int32_t>{job.tokens, static_cast<size_t>(job.token_count)},
                   HostSpan<double>{job.biases, static_cast<size_t>(job.bias_count)});
  const Pass pass{job, device.Get<float>(Scratch::kScores, 2 * rows * job.vocabulary),
                  device.Get<int>(Scratch::kMarks, rows * job.vocabulary)};
  device.Launch("sampling", SampleKernel, dim3(job.rows), kThreads, pass);
  device.Fetch(host, job.out, entries * sizeof(Entry));
}

}  // namespace predictor::cuda
