// A request's references, prompt and answer, in that order, as one text. The references' indexes are only
// read, so requests share them.
#pragma once

#include <limits>
#include <stdexcept>

#include "drafting/text_index.h"

namespace predictor::drafting {

class OwnText {
 public:
  // Each of `references` ends with kBoundary, which is also the next part's position 0.
  OwnText(const TextIndex* const* references, int reference_count, const int32_t* prompt, int prompt_count) {
    for (int i = 0; i < reference_count; ++i) {
      if (references[i]->size() > std::numeric_limits<int>::max() / 2 - own_start_) {
        throw std::invalid_argument("the references are too long");
      }
      parts_.push_back({references[i], own_start_});
      own_start_ += references[i]->size() - 1;
    }
    parts_.push_back({&own_, own_start_});
    own_.Append(kBoundary);
    prompt_start_ = size();
    for (int i = 0; i < prompt_count; ++i) own_.Append(prompt[i]);
    answer_start_ = size();
  }
  OwnText(const OwnText&) = delete;  // `parts_` points into it

  int size() const { return own_start_ + own_.size(); }
  int prompt_start() const { return prompt_start_; }
  int answer_start() const { return answer_start_; }

  void Append(int32_t token) { own_.Append(token); }

  int32_t Token(int position) const {
    const TextIndex::Part& part = PartAt(position);
    return part.index->tokens()[position - part.start];
  }

  // The tokens from a position of the prompt or the answer to the end.
  const int32_t* From(int position) const { return own_.tokens().data() + (position - own_start_); }

  int MatchLength(const Context& context, int position) const {
    const TextIndex::Part& part = PartAt(position);
    return part.index->MatchLength(context, position - part.start);
  }

  template <typename Visit>
  void ForEachMatch(const Context& context, int shortest, int most, const Visit& visit) const {
    TextIndex::ForEachMatchIn(parts_.data(), static_cast<int>(parts_.size()), context, shortest, most, visit);
  }

 private:
  // A boundary that two parts share counts as the first one's, where it has tokens before it.
  const TextIndex::Part& PartAt(int position) const {
    if (position > own_start_) return parts_.back();
    return *(std::partition_point(parts_.begin() + 1, parts_.end(),
                                  [&](const TextIndex::Part& part) { return part.start < position; }) -
             1);
  }

  TextIndex own_;
  std::vector<TextIndex::Part> parts_;
  int own_start_ = 0, prompt_start_ = 0, answer_start_ = 0;
};

}  // namespace predictor::drafting
