#include "cpu/head.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/scratch.h"

namespace predictor::cpu {
namespace {

void Standardise(const float* x, int size, float epsilon, const float* mean, const float* scale, float* out) {
  float squares = 0;
  for (int i = 0; i < size; ++i) squares += x[i] * x[i];
  const float inverse_rms = 1 / std::sqrt(squares / size + epsilon);
  for (int i = 0; i < size; ++i) out[i] = (x[i] * inverse_rms - mean[i]) * scale[i];
}

}  // namespace

void HeadBlocks(const HeadBlocksJob& job, const Kernels& kernels, Team& team) {
  const size_t rows = job.rows, size = job.hidden_size, depths = job.depths;
  const int width = job.width, inputs = (job.depths + 1) * job.hidden_size;
  static thread_local Scratch scratch;
  float* embedded = scratch.Get<float>(rows * (size + inputs + 2 * width) + width);
  float *joined = embedded + rows * size, *x = joined + rows * inputs, *inner = x + rows * width;
  float* ones = inner + rows * width;
  std::fill(ones, ones + width, 1.0f);

  kernels.embed({job.tokens, job.rows, job.hidden_size, job.embedding, embedded}, team);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t part = 0; part <= depths; ++part) {
      const float* source = part < depths ? job.hidden + (row * depths + part) * size : embedded + row * size;
      Standardise(source, job.hidden_size, job.epsilon, job.mean + part * size, job.scale + part * size,
                  joined + row * inputs + part * size);
    }
  }
  kernels.linear({joined, job.rows, inputs, nullptr, 0, job.input, LinearJob::kStore, x, width}, team);
  for (const HeadLayer& layer : job.layers) {
    kernels.linear({x, job.rows, width, ones, job.epsilon, layer.gate_up, LinearJob::kGated, inner, width},
                   team);
    kernels.linear({inner, job.rows, width, nullptr, 0, layer.down, LinearJob::kAdd, x, width}, team);
  }
  kernels.linear({x, job.rows, width, ones, job.epsilon, job.slots, LinearJob::kStore, job.out,
                  job.block * width, LowRank{}, job.slot_bias},
                 team);
}

void HeadGuesses(const HeadGuessesJob& job, const Kernels& kernels, Team& team) {
  const size_t rows = job.rows, width = job.width;
  const int outputs = job.listed + 1;
  static thread_local Scratch float_scratch, entry_scratch;
  float* biased = float_scratch.Get<float>(rows * (width + outputs));
  float* logits = biased + rows * width;
  for (size_t row = 0; row < rows; ++row) {
    const float* slot = job.blocks + job.places[2 * row] * width;
    const float* bias = job.token_bias + job.places[2 * row + 1] * width;
    for (size_t i = 0; i < width; ++i) biased[row * width + i] = slot[i] + bias[i];
  }
  kernels.linear({biased, job.rows, job.width, nullptr, 0, job.output, LinearJob::kStore, logits, outputs},
                 team);

  RowSettings greedy{};
  greedy.top_p = greedy.repetition_penalty = 1;
  const std::vector<RowSettings> settings(rows, greedy);
  const int32_t no_token = 0;
  const double no_bias = 0;
  // One more than is wanted, as the last row is among the top ones or not.
  SampleJob sample{logits,   job.rows,          outputs, settings.data(), &no_token,
                   &no_bias, job.top_count + 1, 0,       nullptr};
  sample.out = entry_scratch.Get<Entry>(rows * sample.Width());
  kernels.sample(sample, team);

  for (size_t row = 0; row < rows; ++row) {
    const Entry* top = sample.out + row * sample.Width() + 1;
    Entry* out = job.out + row * (1 + job.top_count);
    std::fill(out, out + 1 + job.top_count, Entry{-1, 0, -std::numeric_limits<double>::infinity()});
    for (int rank = 0, kept = 0; rank < sample.top_count && kept < job.top_count; ++rank) {
      const int index = static_cast<int>(top[rank].token);
      if (index < 0 || index == job.listed) continue;
      out[1 + kept] = {static_cast<double>(job.vocabulary[index]), kept ? 0.0 : 1.0, top[rank].raw_logprob};
      ++kept;
    }
    out[0] = out[1];
  }
}

}  // namespace predictor::cpu
