// Finds where a context has occurred in a text. A look-up visits a fixed number of places, however long the
// text is and however often it repeats.
#pragma once

#include <vector>

#include "drafting/context.h"

namespace predictor::drafting {

class TextIndex {
 public:
  TextIndex() : heads_(1024, 0) { Append(kBoundary); }

  const std::vector<int32_t>& tokens() const { return tokens_; }
  int size() const { return static_cast<int>(tokens_.size()); }

  void Append(int32_t token) {
    tokens_.push_back(token);
    earlier_.emplace_back();
    if (tokens_.size() * 8 <= heads_.size()) return Link(size() - 1);
    heads_.assign(heads_.size() * 4, 0);
    for (int position = 1; position < size(); ++position) Link(position);
  }

  // How many tokens before `position` equal the context's.
  int MatchLength(const Context& context, int position) const {
    int length = 0;
    while (length < Context::kLength && tokens_[position - 1 - length] == context.recent[length] &&
           context.recent[length] != kBoundary) {
      ++length;
    }
    return length;
  }

  // Calls visit(position, length) for places whose `length` tokens before match the context: for each class
  // of lengths, the latest `most` of them. No place is visited twice.
  template <typename Visit>
  void ForEachMatch(const Context& context, int shortest, int most, const Visit& visit) const {
    const Part whole{this, 0};
    ForEachMatchIn(&whole, 1, context, shortest, most, visit);
  }

  // An index as a piece of a longer text, in which its position 0 is `start`.
  struct Part {
    const TextIndex* index;
    int start;
  };

  // Like ForEachMatch, in the text that `count` parts make.
  template <typename Visit>
  static void ForEachMatchIn(const Part* parts, int count, const Context& context, int shortest, int most,
                             const Visit& visit) {
    uint64_t hash = 0;
    for (int order = 0, hashed = 0; order < kOrderCount; ++order) {
      while (hashed < kOrders[order]) hash = ExtendHash(hash, context.recent[hashed++]);
      if (hashed < shortest) continue;
      const int next_class = order + 1 < kOrderCount ? kOrders[order + 1] : Context::kLength + 1;
      bool may_have_longer = false;
      // Places that merely share the bucket use up their own part's turns, and not those of the next.
      for (int part = count - 1, found = 0; part >= 0; --part) {
        const TextIndex& index = *parts[part].index;
        int position = index.heads_[index.Bucket(hash, order)];
        for (int seen = found; position > 0 && seen < most;
             position = index.earlier_[position][order], ++seen) {
          const int length = index.MatchLength(context, position);
          found += length >= hashed;
          if (length >= next_class) {
            may_have_longer = true;
          } else if (length >= hashed) {
            visit(parts[part].start + position, length);
          }
        }
        may_have_longer |= position > 0;
      }
      if (!may_have_longer) return;
    }
  }

 private:
  static constexpr int kOrderCount = 5;
  static constexpr int kOrders[kOrderCount] = {1, 2, 3, 6, 16};

  // Chains `position` under each length of context before it. Orders get buckets of their own, so that a
  // chain is only ever followed through one order's links.
  void Link(int position) {
    earlier_[position].fill(0);
    if (tokens_[position] == kBoundary) return;
    uint64_t hash = 0;
    for (int order = 0, hashed = 0; order < kOrderCount; ++order) {
      while (hashed < kOrders[order]) {
        const int32_t token = tokens_[position - ++hashed];
        if (token == kBoundary) return;
        hash = ExtendHash(hash, token);
      }
      int32_t& head = heads_[Bucket(hash, order)];
      earlier_[position][order] = head;
      head = position;
    }
  }

  size_t Bucket(uint64_t hash, int order) const { return ((hash << 3) + order) & (heads_.size() - 1); }

  std::vector<int32_t> tokens_;  // starts with a boundary, so position 0 can mean "none"
  std::vector<int32_t> heads_;
  std::vector<std::array<int32_t, kOrderCount>> earlier_;
};

}  // namespace predictor::drafting
