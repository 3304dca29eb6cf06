// What is kept from one answer to the next, in bounded space: the answers themselves, and the target's top
// guesses after each short context.
#pragma once

#include <stdexcept>
#include <vector>

#include "drafting/text_index.h"

namespace predictor::drafting {

struct Guess {
  int32_t token;
  float probability;
};

// The running mean of the target's distribution after one context. One cache line, and one record of a file.
struct Guesses {
  static constexpr int kCount = 7;

  uint32_t key;
  uint32_t uses;          // 0 marks a free entry
  Guess guesses[kCount];  // unused ones have probability 0

  void Blend(const Guess* fresh, int count) {
    uses = std::min(uses, (1U << 20) - 1) + 1;
    const float share = std::max(1.0f / uses, 0.04f);
    for (Guess& guess : guesses) guess.probability *= 1 - share;
    for (const Guess* one = fresh; one != fresh + count; ++one) {
      Guess *weakest = guesses, *same = nullptr;
      for (Guess& guess : guesses) {
        if (guess.token == one->token) same = &guess;
        if (guess.probability < weakest->probability) weakest = &guess;
      }
      const float added = share * one->probability;
      if (same) {
        same->probability = std::min(1.0f, same->probability + added);
      } else if (added > weakest->probability) {
        *weakest = {one->token, added};
      }
    }
  }
};

class Memory {
 public:
  static constexpr int kLongestContext = 4;  // contexts are 0 to this many tokens

  Memory(int entries, int answer_tokens) : answer_tokens_(answer_tokens) {
    if (entries < 2 || (entries & (entries - 1)) || answer_tokens < 8) {
      throw std::invalid_argument("a memory needs 2, 4, 8... entries, and 8 or more answer tokens");
    }
    table_.resize(entries);
  }

  const TextIndex& answers() const { return answers_; }
  const std::vector<Guesses>& table() const { return table_; }

  // When full, the older half is forgotten.
  void AddAnswer(const int32_t* tokens, int count) {
    const int kept = std::min(count, answer_tokens_ / 2 - 2);
    if (answers_.size() + kept + 1 > answer_tokens_) {
      TextIndex newer;
      const std::vector<int32_t>& all = answers_.tokens();
      for (auto token = all.end() - answer_tokens_ / 2; token != all.end(); ++token) newer.Append(*token);
      answers_ = std::move(newer);
    }
    for (int i = count - kept; i < count; ++i) answers_.Append(tokens[i]);
    answers_.Append(kBoundary);
  }

  // The entries for the context's last 0, 1, ... tokens; null where there is none.
  std::array<const Guesses*, kLongestContext + 1> Find(const Context& context) const {
    std::array<const Guesses*, kLongestContext + 1> found{};
    const auto keys = Keys(context);
    for (size_t order = 0; order < keys.size(); ++order) {
      const Guesses& entry = table_[Place(keys[order])];
      if (entry.uses > 0 && entry.key == keys[order]) found[order] = &entry;
    }
    return found;
  }

  void Learn(const Context& context, const Guess* guesses, int count) {
    for (uint32_t key : Keys(context)) {
      Guesses& entry = table_[Place(key)];
      if (entry.key != key) entry = {key, 0, {}};
      entry.Blend(guesses, count);
    }
  }

  void Prefetch(const Context& context) const { Keys(context); }

  void Restore(const Guesses& entry) { table_[Place(entry.key)] = entry; }

 private:
  std::array<uint32_t, kLongestContext + 1> Keys(const Context& context) const {
    std::array<uint32_t, kLongestContext + 1> keys{1};
    uint64_t hash = 0;
    for (int order = 1; order <= kLongestContext; ++order) {
      hash = ExtendHash(hash, context.recent[order - 1]);
      keys[order] = static_cast<uint32_t>(hash >> 32);
      for (size_t other : {0, 1}) __builtin_prefetch(&table_[(keys[order] & (table_.size() - 1)) ^ other]);
      asm volatile("");  // GCC drops a call that only prefetches
    }
    return keys;
  }

  // A key has two places: the one that holds it, or else the less used.
  size_t Place(uint32_t key) const {
    const size_t first = key & (table_.size() - 1), second = first ^ 1;
    if (table_[first].key == key) return first;
    return table_[second].key == key || table_[second].uses < table_[first].uses ? second : first;
  }

  std::vector<Guesses> table_;
  TextIndex answers_;
  int answer_tokens_;
};

}  // namespace predictor::drafting
