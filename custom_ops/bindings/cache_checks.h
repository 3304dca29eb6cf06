// The checks of the ops that use the paged KV cache, on any device.
#pragma once

#include <algorithm>

#include "bindings/checks.h"
#include "common/cache_layout.h"

namespace predictor::bindings {

// [blocks, layers, KV heads, pages in a block, keys and values of a page, Cache::Width]
inline Cache AsCache(const Tensor& tensor) {
  const DataType type = TypeOf(tensor, "cache");
  const Format format = type == DataType::UINT8     ? Format::kInt8
                        : type == DataType::FLOAT16 ? Format::kFloat16
                                                    : Format::kFloat32;
  void* data = Data<float>(tensor, "cache", format == Format::kFloat32 ? DataType::FLOAT32 : type,
                           {kAnySize, kAnySize, kAnySize, kAnySize, 2 * kPageTokens, kAnySize});
  const int dims = Size(tensor, 5) - (format == Format::kInt8 ? kCacheScaleBytes : 0);
  const Cache cache{data, format, Size(tensor, 0), Size(tensor, 1), Size(tensor, 2), Size(tensor, 3), dims};
  Require(dims > 0 && dims % 16 == 0 && dims <= kLargestHead, "cache", "has the wrong head size");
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

inline const Move* AsMoves(const Tensor& moves, const Cache& cache) {
  return reinterpret_cast<const Move*>(
      Indices(moves, "moves", {kAnySize, 2}, cache.blocks * cache.BlockTokens()));
}

}  // namespace predictor::bindings
