// All work across the vocabulary, one block a row: biases, penalties, a mask, temperature, top-k, min-p,
// top-p and the keyed draw. A greedy row is read once, a sampled one twice, and top-k and top-p add two reads
// each.
#include <cfloat>

#include "cuda/kernels.h"
#include "cuda/ranking.h"

namespace predictor::cuda {
namespace {

constexpr float kDeepest = 60;       // in nats below the best token; beyond it a weight is 0
constexpr float kTopMass = 0x1p31f;  // of the best token, for top-p
constexpr float kDeepestMass = 23;   // beyond which a mass rounds to 0

struct Pass {
  SampleJob job;
  // [rows][logits, marks][vocabulary], if any row is adjusted. A mark is 1 if the token is in the prompt,
  // plus 2 for each use in the answer.
  float* scores;
};

PREDICTOR_ANYWHERE bool IsPenalised(const RowSettings& row) {
  return row.repetition_penalty != 1 || row.presence_penalty != 0 || row.frequency_penalty != 0;
}
PREDICTOR_ANYWHERE bool IsAdjusted(const RowSettings& row) {
  return IsPenalised(row) || row.biased.count > 0 || row.banned.count > 0 || row.mask != 0;
}

ON_DEVICE float Sharpness(double temperature) {
  return static_cast<float>(Clamp(1 / temperature, 1e-30, 1e30));
}

template <typename Visit>
ON_DEVICE void ForEachIn(const SampleJob& job, const TokenSpan& span, const Visit& visit) {
  const int32_t* tokens = job.tokens + static_cast<size_t>(span.start);
  for (int i = threadIdx.x; i < static_cast<int>(span.count); i += kRowThreads) visit(tokens[i], i);
}

// Biases, penalties and bans, which touch only the tokens that they name, and the mask.
ON_DEVICE void Adjust(const SampleJob& job, const RowSettings& settings, float* logits, int* marks) {
  const double* biases = job.biases + static_cast<size_t>(settings.first_bias);
  const int early = static_cast<int>(settings.biased.count) - static_cast<int>(settings.late_biases);
  auto bias = [&](bool is_late) {
    ForEachIn(job, settings.biased, [&](int token, int i) {
      if ((i >= early) == is_late)
        logits[token] = fminf(logits[token] + static_cast<float>(biases[i]), 1e30f);
    });
    __syncthreads();
  };
  bias(false);
  if (IsPenalised(settings)) {
    auto for_each_seen = [&](const auto& visit) {
      ForEachIn(job, settings.prompt, [&](int token, int) { visit(token, false); });
      ForEachIn(job, settings.output, [&](int token, int) { visit(token, true); });
      ForEachIn(job, settings.path, [&](int token, int) { visit(token, true); });
      __syncthreads();
    };
    for_each_seen([&](int token, bool) { marks[token] = 0; });
    for_each_seen(
        [&](int token, bool is_use) { is_use ? atomicAdd(marks + token, 2) : atomicOr(marks + token, 1); });
    for_each_seen([&](int token, bool) {
      const int mark = atomicExch(marks + token, 0);  // so that one thread penalises the token
      if (!mark || logits[token] == -INFINITY) return;
      double logit = logits[token];
      logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
      if (const int uses = mark / 2) logit -= settings.presence_penalty + settings.frequency_penalty * uses;
      logits[token] = static_cast<float>(Clamp(logit, -1e30, 1e30));
    });
  }
  if (settings.late_biases != 0) bias(true);
  ForEachIn(job, settings.banned, [&](int token, int) { logits[token] = -INFINITY; });
  __syncthreads();
  if (settings.mask == 0) return;
  const uint32_t* mask = job.masks + static_cast<size_t>(settings.mask - 1) * MaskWords(job.vocabulary);
  for (int token = threadIdx.x; token < job.vocabulary; token += kRowThreads) {
    if (!(mask[token / 32] >> (token % 32) & 1)) logits[token] = -INFINITY;
  }
  __syncthreads();
}

struct Scan {
  Rank own_best, best;   // of this thread's tokens, and of all
  float largest, total;  // the log-sum-exp is largest + log(total)
};

template <typename Row>
ON_DEVICE Scan ScanRow(const Row& row) {
  float best = -INFINITY, total = 0;
  int winner = 0;
  auto finite = [](float value) { return fmaxf(value, -FLT_MAX); };
  row.ForEachBatch([&](const float (&x)[Row::kBatch], int first) {
    const float before = finite(best);
#pragma unroll
    for (int i = 0; i < Row::kBatch; ++i)
      if (x[i] > best) best = x[i], winner = Row::TokenAt(first, i);
    total *= __expf(before - finite(best));
#pragma unroll
    for (float logit : x) total += __expf(logit - finite(best));
  });
  Scan scan{RankOf(best, winner), 0, 0, 0};
  scan.best = AcrossBlock(scan.own_best, Larger{});
  scan.largest = scan.best ? row.data[TokenOf(scan.best)] : 0;
  scan.total = AcrossBlock(total * __expf(best - scan.largest), Add{});
  return scan;
}

// The distribution that a row is drawn from, unnormalised: the best token weighs 1.
struct Weights {
  float largest, sharpness;
  float least;  // min-p, if it comes before the other filters
  // The last token that top-k and top-p keep.
  float edge_logit = -INFINITY;
  int edge_token = -1;

  ON_DEVICE float Depth(float logit) const { return (largest - logit) * sharpness; }

  ON_DEVICE float Of(float logit, int token) const {
    if (Depth(logit) > kDeepest || logit < edge_logit || (logit == edge_logit && token > edge_token))
      return 0;
    const float weight = __expf(-Depth(logit));
    return weight >= least ? weight : 0;
  }
};

template <typename Row>
ON_DEVICE void Filter(const Row& row, const RowSettings& settings, Weights& weights) {
#pragma unroll 1
  for (int is_top_p = 0; is_top_p < 2; ++is_top_p) {
    if (is_top_p ? settings.top_p >= 1 : settings.top_k == 0 || settings.top_k >= row.size) continue;
    using Mass = EdgeSearch::Mass;
    const float scale = 1 / (is_top_p ? kDeepestMass : kDeepest + 1);
    const Rank edge = EdgeSearch().Find(
        row,
        [&](float logit, int token) {
          const float weight = weights.Of(logit, token);
          return is_top_p ? __float2uint_rn(weight * kTopMass) : weight > 0;
        },
        [&](float logit) { return weights.Depth(logit) * scale; },
        [&](Mass total) {
          return static_cast<Mass>(is_top_p ? fmax(1.0, ceil(settings.top_p * total)) : settings.top_k);
        });
    if (edge) weights.edge_token = TokenOf(edge), weights.edge_logit = row.data[TokenOf(edge)];
  }
}

// The Gumbel-max draw, as a race: the largest weight / E wins, where E = -ln(1 - u) and u is the token's
// uniform noise. As E >= u, most tokens are ruled out without a logarithm. Also adds up the weights.
template <typename Row, typename WeightOf>
ON_DEVICE int Draw(const Row& row, const RowSettings& settings, const WeightOf& weight_of, int top,
                   float& total) {
  const uint32_t low = static_cast<uint32_t>(settings.key_low),
                 high = static_cast<uint32_t>(settings.key_high);
  auto uniform_of = [&](uint32_t bits) {
    NoiseBits(bits, low, high);
    return fminf((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  };
  float best = 1 / -log1pf(-uniform_of(top)), own_total = 0;
  int winner = top;
  row.ForEach([&](float logit, int token) {
    const float weight = weight_of(logit, token);
    if (weight == 0) return;
    own_total += weight;
    const float uniform = uniform_of(token);
    if (weight <= 0.999f * best * uniform) return;
    if (const float score = weight / -log1pf(-uniform); score > best) best = score, winner = token;
  });
  total = AcrossBlock(own_total, Add{});
  return TokenOf(AcrossBlock(RankOf(best, winner), Larger{}));
}

// Grid: [rows].
template <bool kIsAligned>
__global__ void __launch_bounds__(kRowThreads, 1) SampleKernel(Pass pass) {
  const SampleJob& job = pass.job;
  const size_t index = blockIdx.x;
  const RowSettings& settings = job.settings[index];
  Entry* out = job.out + index * job.Width();
  for (int i = threadIdx.x; i < job.Width(); i += kRowThreads) out[i] = {-1, 0, -INFINITY};

  const Logits<kIsAligned> raw{job.logits + index * job.vocabulary, job.vocabulary};
  const Scan of_raw = ScanRow(raw);
  const double normaliser = static_cast<double>(of_raw.largest) + logf(of_raw.total);
  if (!(fabs(normaliser) < INFINITY)) return;
  Logits<kIsAligned> row = raw;
  Scan scan = of_raw;
  if (IsAdjusted(settings)) {
    float* copy = pass.scores + 2 * index * row.size;
#pragma unroll 8
    for (int token = threadIdx.x; token < row.size; token += kRowThreads) copy[token] = raw.data[token];
    __syncthreads();
    Adjust(job, settings, copy, reinterpret_cast<int*>(copy + row.size));
    row.data = copy;
    scan = ScanRow(row);
    if (!scan.best) return;
  }

  const bool is_greedy = settings.temperature == 0, is_late = settings.late_temperature != 0;
  const float min_p = static_cast<float>(settings.min_p), late = Sharpness(settings.late_temperature);
  Weights weights{scan.largest, Sharpness(settings.temperature), is_late ? 0 : min_p};
  auto weight_of = [&](float logit, int token) {
    const float weight = weights.Of(logit, token);
    if (!is_late || weight == 0) return weight;
    return Weights{weights.largest, late, 0}.Of(logit, token);
  };
  int drawn = TokenOf(scan.best);
  float total = 1;
  if (!is_greedy) {
    Filter(row, settings, weights);
    weights.least = min_p;
    drawn = Draw(row, settings, weight_of, drawn, total);
  }

  auto describe = [&](int token) {
    const double weight = is_greedy ? token == drawn : weight_of(row.data[token], token);
    return Entry{static_cast<double>(token), weight / total, raw.data[token] - normaliser};
  };
  if (threadIdx.x == 0) out[0] = describe(drawn);
  // Unless the row is adjusted, the list after the penalties is also the one before them.
  const int lists = row.data == raw.data ? 1 : 2;
#pragma unroll 1
  for (int list = 0; list < lists; ++list) {
    Rank own_best = list ? of_raw.own_best : scan.own_best, best = list ? of_raw.best : scan.best;
    for (int i = 0; best;
         best = Logits<kIsAligned>{list ? raw.data : row.data, row.size}.After(best, own_best)) {
      if (static_cast<int>(threadIdx.x) < 3 - lists)
        out[1 + (list + threadIdx.x) * job.top_count + i] = describe(TokenOf(best));
      if (++i == job.top_count) break;
    }
  }
  ForEachIn(job, settings.asked, [&](int token, int i) { out[1 + 2 * job.top_count + i] = describe(token); });
  if (!kIsAligned && settings.wants_entropy) {
    float own = 0, own_raw = 0;
#pragma unroll 1
    for (int token = threadIdx.x; token < row.size; token += kRowThreads) {
      const float chance = is_greedy ? 0 : weight_of(row.data[token], token) / total;
      const float logprob = raw.data[token] - static_cast<float>(normaliser);
      if (chance > 0) own -= chance * logf(chance);
      if (logprob > -kDeepest) own_raw -= __expf(logprob) * logprob;
    }
    const float entropy = AcrossBlock(own, Add{}), raw_entropy = AcrossBlock(own_raw, Add{});
    if (threadIdx.x == 0) out[job.Width() - 1] = {-1, entropy, raw_entropy};
  }
}

}  // namespace

void Sample(SampleJob job, Device& device) {
  const size_t rows = job.rows, entries = rows * job.Width();
  const bool is_adjusted = std::any_of(job.settings, job.settings + rows, IsAdjusted);
  // Only the plainer kernel has registers to spare for the entropy, which is asked of one row by itself.
  const bool wants_entropy = std::any_of(job.settings, job.settings + rows,
                                         [](const RowSettings& row) { return row.wants_entropy != 0; });
  size_t masks = 0;
  for (size_t row = 0; row < rows; ++row)
    masks = std::max(masks, static_cast<size_t>(job.settings[row].mask));
  Entry* host = job.out;
  job.out = device.Get<Entry>(Scratch::kResult, entries);
  std::tie(job.settings, job.tokens, job.biases, job.masks) =
      device.Stage(HostSpan<RowSettings>{job.settings, rows},
                   HostSpan<int32_t>{job.tokens, static_cast<size_t>(job.token_count)},
                   HostSpan<double>{job.biases, static_cast<size_t>(job.bias_count)},
                   HostSpan<uint32_t>{job.masks, masks * MaskWords(job.vocabulary)});
  const Pass pass{job,
                  is_adjusted ? device.Get<float>(Scratch::kScores, 2 * rows * job.vocabulary) : nullptr};
  const bool is_aligned = job.vocabulary % 4 == 0 && AreAligned(job.logits) && !wants_entropy;
  device.Launch("sampling", is_aligned ? SampleKernel<true> : SampleKernel<false>, dim3(job.rows),
                kRowThreads, pass);
  device.Fetch(host, job.out, entries * sizeof(Entry));
}

}  // namespace predictor::cuda
