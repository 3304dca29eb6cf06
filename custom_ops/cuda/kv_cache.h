// The KV cache on the GPU, and the kernels that write it.
//
// It has the bytes of common/cache_layout.h in another order, [layer][KV head][keys, values][cache
// slot][padded head size], so that a key is a plain row and a block's keys are one run. In int8, a head's
// keys are followed by their scales, and so are its values. A scale is a float16 twice over. A code is its
// level plus 128, and four codes lie in the order 0, 2, 1, 3, so that a mask takes out two neighbours.
#pragma once

#include "common/program.h"
#include "cuda/activations.h"
#include "cuda/attention_plan.h"

namespace predictor::cuda {

// One layer's. T is as in Cache::WithElement.
struct LayerCache {
  void* data;
  size_t value_offset;  // from a key to its value
  int kv_heads, dims, block_tokens, slots;

  template <typename T>
  ON_DEVICE T* Key(int head, int cache_slot) const {
    return static_cast<T*>(data) + 2 * head * value_offset + static_cast<size_t>(cache_slot) * dims;
  }

  ON_DEVICE uint32_t* KeyScale(int head, int cache_slot) const {
    return reinterpret_cast<uint32_t*>(Key<int8_t>(head, slots)) + cache_slot;
  }
};

inline LayerCache LayerOf(const Cache& cache, int layer) {
  const int slots = cache.blocks * cache.BlockTokens();
  const size_t run = static_cast<size_t>(slots) * cache.Width();
  const size_t offset = 2 * run * cache.kv_heads * layer * (Bits(cache.format) / 8);
  return {static_cast<uint8_t*>(cache.data) + offset,
          run,
          cache.kv_heads,
          cache.padded_dim,
          cache.BlockTokens(),
          slots};
}

// What all the layers of a pass share.
struct AttentionPass {
  StagedPlan plan;
  Cache cache;
  int heads, head_dim;
  const float* rotations;  // [rows][cos, sin][head_dim / 2]
  const Token* in_order;   // for an int8 cache: each row's cache slot is its own number
};
// It is valid until the next one with the same `copy` of the scratch memory.
AttentionPass BeginAttention(const program::Attention& like, std::vector<int> windows, int copy,
                             Device& device);

// The bias, the norm of each head, RoPE and the cache write. It also writes the padding of `cleared`.
// Returns the queries, in float16 unless the cache is float32, [rows][heads][KernelHead], scaled for a
// softmax in base 2.
const void* Rotate(const AttentionPass& pass, int layer, const Parts& qkv, const float* bias,
                   const AttentionVariant& variant, const Activations& cleared, Device& device);

}  // namespace predictor::cuda
