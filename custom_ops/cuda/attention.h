// Paged attention over prompts, chains and trees. attention_plan.h says how the work is cut.
#pragma once

#include "cuda/kv_cache.h"

namespace predictor::cuda {

// Rotates queries and keys, stores keys and values, and attends. `out` gets [rows][heads * head_dim].
void Attend(const AttentionPass& pass, int layer, const Parts& qkv, const float* bias,
            const AttentionVariant& variant, const Activations& out, Device& device);

constexpr float kLowestScore = -1e30f;  // finite, so that a segment with every key masked weighs zero

// Segments' results, taken in order.
struct Merge {
  float largest = kLowestScore, total = 0, kept, added;

  ON_DEVICE void Take(float own_largest, float own_total) {
    const float next = fmaxf(largest, own_largest);
    kept = Exp2(largest - next), added = Exp2(own_largest - next), largest = next;
    total = Mix(total, own_total);
  }
  ON_DEVICE float Mix(float old, float own) const { return fmaf(own, added, old * kept); }
};

// Grid: [KV heads][items][runs of an item's pairs]. A pair is a row and one of the query heads of the KV
// head.
struct ItemJob {
  const Item* items;
  const Token* tokens;
  const int32_t *tables, *extras;
  const void* queries;
  LayerCache cache;
  int heads, sharing, head_dim;
  unsigned window;              // above any length if there is none
  float soft_cap, inverse_cap;  // in base 2, or 0
  float* partials;              // [partial][heads][KernelHead]
  float2* weights;              // [partial][heads]: the largest score and the total weight
  Activations out;

  ON_DEVICE int InTable(int table, unsigned position) const {
    const unsigned size = cache.block_tokens;
    return tables[table + position / size] * size + position % size;
  }

  ON_DEVICE int CacheSlot(const Item& item, int position) const {
    return position < item.prefix ? InTable(item.table, position)
                                  : extras[item.extra_start + position - item.prefix];
  }

  ON_DEVICE float Capped(float score) const { return Tanh(score * inverse_cap) * soft_cap; }

  ON_DEVICE bool Hides(int length, int position) const {
    return static_cast<unsigned>(length - 1 - position) >= window;
  }
};

void AttendInFloat32(const ItemJob& job, int items, bool is_whole, Device& device);

}  // namespace predictor::cuda
