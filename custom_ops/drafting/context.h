// The last tokens before a guess.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace predictor::drafting {

// Stands between two texts, and before the start of one. It matches nothing.
constexpr int32_t kBoundary = -1;

// Saved draft memory is keyed by this hash, so changing it needs a new version of that format.
inline uint64_t ExtendHash(uint64_t hash, int32_t token) {
  hash = (hash + static_cast<uint32_t>(token) + 1) * 0x9e3779b97f4a7c15ULL;
  return hash ^ hash >> 29;
}

struct Context {
  // Longer matches count as this long; a Cursor follows a copy for any length.
  static constexpr int kLength = 32;

  std::array<int32_t, kLength> recent;  // newest first

  Context() { recent.fill(kBoundary); }

  Context Then(int32_t token) const {
    Context next;
    next.recent[0] = token;
    std::copy(recent.begin(), recent.end() - 1, next.recent.begin() + 1);
    return next;
  }
};

}  // namespace predictor::drafting
