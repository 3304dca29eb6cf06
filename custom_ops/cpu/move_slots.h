// Moves cached tokens, as when a tree's accepted path takes its place.
#pragma once

#include <cstring>
#include <initializer_list>

#include "common/cache_layout.h"
#include "cpu/team.h"

namespace predictor::cpu {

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
      if constexpr (sizeof(T) == 1) {
        for (int half : {0, kPageTokens})
          cache.Scales(to)[half + to_token] = cache.Scales(from)[half + from_token];
      }
    }
  }
}

// In order, so a move may overwrite a slot that an earlier one has read.
inline void MoveSlots(const Cache& cache, const Move* moves, int count, Team& team) {
  team.ForEach(cache.layers, [&](int layer) {
    cache.WithElement([&](auto element) { MoveInLayer<decltype(element)>(cache, layer, moves, count); });
  });
}

}  // namespace predictor::cpu
