#include "cpu/decoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/scratch.h"

namespace predictor::cpu {
namespace {

template <typename T>
void MoveInLayer(const Cache& cache, int layer, const Move* moves, int count) {
  const int dims = cache.padded_dim, block_tokens = cache.BlockTokens();
  for (int head = 0; head < cache.kv_heads; ++head) {
    for (const Move* move = moves; move != moves + count; ++move) {
      const int32_t from_block = move->from / block_tokens, to_block = move->to / block_tokens;
      const T* from = cache.Page<T>(&from_block, layer, head, move->from % block_tokens);
      T* to = cache.Page<T>(&to_block, layer, head, move->to % block_tokens);
      const int from_token = move->from % kPageTokens, to_token = move->to % kPageTokens;
      for (int d = 0; d < dims; ++d) to[d * kPageTokens + to_token] = from[d * kPageTokens + from_token];
      std::memmove(to + cache.ValueOffset() + to_token * dims, from + cache.ValueOffset() + from_token * dims,
                   dims * sizeof(T));
    }
  }
}

}  // namespace

std::vector<float> Rotations(const Plan& plan, const float* frequencies, int head_dim) {
  const int half = head_dim / 2;
  std::vector<float> rotations(static_cast<size_t>(plan.row_count) * head_dim);
  for (int r = 0; r < plan.row_count; ++r) {
    float* row = rotations.data() + static_cast<size_t>(r) * head_dim;
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(plan.rows[r].position) * frequencies[i];
      row[i] = std::cos(angle);
      row[half + i] = std::sin(angle);
    }
  }
  return rotations;
}

void AdaptedLinear(LinearJob job, const Kernels& kernels, Team& team) {
  if (const LowRank& adapter = job.adapter; adapter.IsPresent()) {
    const int rank = adapter.PaddedRank(), outputs = adapter.PaddedOutputs();
    static thread_local Scratch scratch;
    float* narrow = scratch.Get<float>(static_cast<size_t>(job.rows) * (rank + outputs));
    float* addend = narrow + static_cast<size_t>(job.rows) * rank;
    kernels.linear(
        {job.x, job.rows, job.inputs, job.norm, job.epsilon, adapter.down, LinearJob::kStore, narrow, rank},
        team);
    kernels.linear({narrow, job.rows, rank, nullptr, 0, adapter.up, LinearJob::kStore, addend, outputs},
                   team);
    job.addend = addend;
  }
  kernels.linear(job, team);
}

void RunLayers(const DecoderJob& job, const Kernels& kernels, Team& team) {
  const int rows = job.plan.row_count, hidden = job.hidden_size, inner = job.intermediate_size;
  const int attended_size = job.heads * job.head_dim;
  const int qkv_size = attended_size + 2 * job.cache.kv_heads * job.head_dim;
  static thread_local Scratch wide_scratch, attended_scratch;
  float* wide = wide_scratch.Get<float>(static_cast<size_t>(rows) * std::max(qkv_size, inner));
  float* attended = attended_scratch.Get<float>(static_cast<size_t>(rows) * attended_size);
  const std::vector<float> rotations = Rotations(job.plan, job.frequencies, job.head_dim);

  auto linear = [&](const LinearJob& product) { AdaptedLinear(product, kernels, team); };
  int index = job.first_layer;
  for (const Layer& layer : job.layers) {
    linear({job.hidden, rows, hidden, layer.attention_norm, job.epsilon, layer.qkv, LinearJob::kStore, wide,
            qkv_size, layer.qkv_adapter, layer.qkv_bias});
    kernels.attention({wide, rotations.data(), job.plan, job.cache, index++, job.heads, job.head_dim,
                       attended, layer.variant},
                      team);
    linear({attended, rows, attended_size, nullptr, 0, layer.attention_out, LinearJob::kAdd, job.hidden,
            hidden, layer.attention_out_adapter});
    linear({job.hidden, rows, hidden, layer.mlp_norm, job.epsilon, layer.gate_up, LinearJob::kGated, wide,
            inner, layer.gate_up_adapter});
    linear(
        {wide, rows, inner, nullptr, 0, layer.down, LinearJob::kAdd, job.hidden, hidden, layer.down_adapter});
  }
}

void MoveSlots(const Cache& cache, const Move* moves, int count, Team& team) {
  team.ForEach(cache.layers, [&](int layer) {
    if (cache.is_half) return MoveInLayer<uint16_t>(cache, layer, moves, count);
    MoveInLayer<float>(cache, layer, moves, count);
  });
}

}  // namespace predictor::cpu
