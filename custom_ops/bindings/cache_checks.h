// The checks of the ops that use the paged KV cache, on any device.
#pragma once

#include <algorithm>
#include <vector>

#include "bindings/checks.h"
#include "common/cache_layout.h"
#include "common/layer.h"

namespace predictor::bindings {

// [blocks, layers, KV heads, pages in a block, keys and values of a page, padded head size]
inline Cache AsCache(const Tensor& tensor) {
  const bool is_half = TypeOf(tensor, "cache") == DataType::FLOAT16;
  void* data = Data<float>(tensor, "cache", is_half ? DataType::FLOAT16 : DataType::FLOAT32,
                           {kAnySize, kAnySize, kAnySize, kAnySize, 2 * kPageTokens, kAnySize});
  const Cache cache{
      data, is_half, Size(tensor, 0), Size(tensor, 1), Size(tensor, 2), Size(tensor, 3), Size(tensor, 5)};
  Require(cache.padded_dim % 16 == 0 && cache.padded_dim <= kLargestHead, "cache", "has the wrong head size");
  Require(static_cast<int64_t>(cache.blocks) * cache.block_pages <= kLongestAxis / kPageTokens, "cache",
          "has too many slots");
  return cache;
}

inline Plan AsPlan(const Tensor& rows, const Tensor& tables, const Tensor& extras, const Cache& cache,
                   int row_count) {
  Plan plan{};
  plan.rows =
      Data<Row>(rows, "rows", DataType::INT32, {row_count, sizeof(Row) / sizeof(int32_t)}, phi::CPUPlace());
  plan.row_count = row_count;
  plan.tables = Indices(tables, "tables", {kAnySize, kAnySize}, cache.blocks);
  plan.table_width = Size(tables, 1);
  const int64_t slots = std::min(kLongestAxis, static_cast<int64_t>(plan.table_width) * cache.BlockTokens());
  plan.extras = Indices(extras, "extras", {kAnySize}, slots);
  for (const Row* row = plan.rows; row != plan.rows + row_count; ++row) {
    Require(row->sequence >= 0 && row->sequence < Size(tables, 0), "rows", "names a missing sequence");
    Require(row->slot >= 0 && row->slot < slots && row->prefix >= 0 && row->prefix <= slots, "rows",
            "reaches past its block table");
    Require(row->extra_start >= 0 && row->extra_count >= 0 &&
                row->extra_count <= Size(extras, 0) - row->extra_start,
            "rows", "reaches past the extra slots");
    Require(row->Length() > 0, "rows", "has a row that sees nothing");
  }
  return plan;
}

// Checks the heads against the cache, and returns their size.
inline int HeadSize(const Tensor& frequencies, int heads, const Cache& cache) {
  Floats(frequencies, "frequencies", {kAnySize});
  const int head_dim = 2 * Size(frequencies, 0);
  Require(RoundUp(head_dim, 16) == cache.padded_dim, "frequencies", "does not match the cache's head size");
  Require(heads > 0 && heads <= kLongestAxis / kLargestHead && heads % cache.kv_heads == 0, "heads",
          "must be a multiple of the KV heads");
  return head_dim;
}

inline int AsWindow(int window) {
  Require(window >= 0, "window", "must not be negative");
  return window;
}

// For each layer, `weights` holds its six tensors and then its optional ones. The bits of its `parts` say
// which those are, from the lowest: the bias, the query norm, the key norm, and each matrix's adapter (two
// tensors).
inline std::vector<Layer> AsLayers(const std::vector<Tensor>& weights, const std::vector<int>& parts,
                                   const std::vector<int>& windows, const Cache& cache, int first_layer,
                                   int size, int intermediate_size, int heads, int head_dim, float epsilon) {
  const int count = static_cast<int>(parts.size()), qkv_size = (heads + 2 * cache.kv_heads) * head_dim;
  Require(windows.size() == parts.size(), "windows", "must have one entry a layer");
  Require(first_layer >= 0 && first_layer <= cache.layers - count, "first_layer", "is not in the cache");
  auto unread = weights.begin();
  auto next = [&]() -> const Tensor& {
    Require(unread != weights.end(), "weights", "holds too few tensors");
    return *unread++;
  };
  std::vector<Layer> layers;
  layers.reserve(count);
  for (int index = 0; index < count; ++index) {
    Layer layer{Floats(next(), "attention_norm", {size}),
                AsMatrix(next(), "qkv", qkv_size, size),
                AsMatrix(next(), "attention_out", size, heads * head_dim),
                Floats(next(), "mlp_norm", {size}),
                AsMatrix(next(), "gate_up", 2 * static_cast<int64_t>(intermediate_size), size),
                AsMatrix(next(), "down", size, intermediate_size)};
    int bit = 0;
    auto has_next = [&] { return (parts[index] >> bit++ & 1) != 0; };
    auto floats = [&](const char* name, int length) {
      return has_next() ? Floats(next(), name, {length}) : nullptr;
    };
    auto adapter = [&](const Matrix& base, int inputs) {
      if (!has_next()) return LowRank{};
      const Tensor& down = next();
      return AsLowRank(down, next(), base, inputs);
    };
    layer.qkv_bias = floats("qkv_bias", qkv_size);
    layer.variant = {floats("query_norm", head_dim), floats("key_norm", head_dim), epsilon,
                     AsWindow(windows[index])};
    layer.qkv_adapter = adapter(layer.qkv, size);
    layer.attention_out_adapter = adapter(layer.attention_out, heads * head_dim);
    layer.gate_up_adapter = adapter(layer.gate_up, size);
    layer.down_adapter = adapter(layer.down, intermediate_size);
    Require(parts[index] >> bit == 0, "parts", "names a part that no layer has");
    layers.push_back(layer);
  }
  Require(unread == weights.end(), "weights", "holds too many tensors");
  return layers;
}

}  // namespace predictor::bindings
