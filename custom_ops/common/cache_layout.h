// The paged KV cache. On the CPU it is [block][layer][KV head][page][keys, values], in float32, float16 or
// int8. cuda/kv_cache.h has its order on a GPU.
//
// A page is 16 tokens. Its keys are [padded head size][16 tokens], so that a vector lane is a token and a
// score does not depend on where its key is stored. Its values are [16 tokens][padded head size].
//
// In int8 each key and each value has a scale of its own, its largest magnitude over 127, rounded to float16.
// So a token's bytes depend on no other token. A page ends with its keys' scales and its values', as floats.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/weight_layout.h"

namespace predictor {

constexpr int kPageTokens = 16;
constexpr int kLargestHead = 512;
constexpr int kCacheScaleBytes = 4;

struct Cache {
  void* data;
  Format format;
  int blocks, layers, kv_heads, block_pages, padded_dim;

  int BlockTokens() const { return block_pages * kPageTokens; }
  int ValueOffset() const { return kPageTokens * padded_dim; }
  // The elements that a key or a value takes, with any scale.
  int Width() const { return padded_dim + (format == Format::kInt8 ? kCacheScaleBytes : 0); }

  // The page that holds `slot` of the sequence with this block table.
  template <typename T>
  T* Page(const int32_t* table, int layer, int head, int slot) const {
    const int page = slot / kPageTokens;
    const size_t run = (static_cast<size_t>(table[page / block_pages]) * layers + layer) * kv_heads + head;
    return static_cast<T*>(data) + (run * block_pages + page % block_pages) * 2 * kPageTokens * Width();
  }

  // [keys, values][16 tokens]
  float* Scales(int8_t* page) const { return reinterpret_cast<float*>(page + 2 * ValueOffset()); }
  const float* Scales(const int8_t* page) const {
    return reinterpret_cast<const float*>(page + 2 * ValueOffset());
  }

  // Calls visit(T{}) with the type of an element, which is uint16_t for float16.
  template <typename Visit>
  void WithElement(const Visit& visit) const {
    format == Format::kInt8      ? visit(int8_t{})
    : format == Format::kFloat16 ? visit(uint16_t{})
                                 : visit(float{});
  }
};

// One token of a pass. A slot is an index into its sequence's blocks. The row attends to slots
// [0, prefix) and then to its extra slots, which count as the next logical positions. A row that is
// turned by LongRoPE's long frequencies has the complement of its position.
struct Row {
  int32_t sequence, position, slot, prefix, extra_start, extra_count;

  int Length() const { return prefix + extra_count; }
  // The first logical position that a sliding window shows. A window of 0 shows all.
  int First(int window) const { return window && window < Length() ? Length() - window : 0; }
};

struct Plan {
  const Row* rows;
  int row_count;
  const int32_t* tables;  // [sequences][table_width]
  int table_width;
  const int32_t* extras;

  const int32_t* Table(const Row& row) const {
    return tables + static_cast<size_t>(row.sequence) * table_width;
  }
};

// Copies one token's keys and values, in every layer, between two slots of the whole cache.
struct Move {
  int32_t from, to;
};

}  // namespace predictor
