#include "drafting/evidence.h"

#include <cmath>
#include <cstdlib>

namespace predictor::drafting {
namespace {

constexpr int kOwnMatches = 12, kAnswerMatches = 4;  // places visited for each class of match length
// How far from the cursor a copy is expected to resume, and how long an edit it outlasts.
constexpr int kNearBefore = 4, kNearAfter = 96, kLongestGap = 128;
constexpr int kTrustedRun = 4;

bool IsLost(const Cursor& cursor) { return cursor.gap > 0 && cursor.run >= kTrustedRun; }

bool IsNear(const Cursor& cursor, int position) {
  return IsLost(cursor) && position >= cursor.position - kNearBefore &&
         position < cursor.position + kNearAfter;
}

// 0 for a probability of 0, and about 1 for a sure one.
float LogScale(float probability) { return std::log1p(probability * 400) / 6; }

class Gatherer {
 public:
  Gatherer(const Place& place, std::vector<Candidate>& candidates) : place_(place), candidates_(candidates) {
    candidates_.clear();
  }

  void AddOwnMatches(const OwnText& text) {
    const Cursor& cursor = place_.cursor;
    float total_votes = 0;
    auto add = [&](int position, int length) {
      Candidate& candidate = For(text.Token(position), SourceAt(text, position));
      const float vote = length * length * (1 + 64.0f / (64 + text.size() - position));
      total_votes += vote;
      candidate.features[feature::match_share] += vote;
      candidate.features[feature::match_count] += 1;
      if (Rank(position, length) > Rank(candidate.position, candidate.length)) {
        candidate.position = position;
        candidate.length = length;
        candidate.source = SourceAt(text, position);
      }
      longest_ = std::max(longest_, length);
    };
    text.ForEachMatch(place_.context, 1, kOwnMatches, [&](int position, int length) {
      if (!IsNear(cursor, position) && !IsFollowed(position)) add(position, length);
    });
    // The index lists only the latest places, so those at the cursor are looked at directly.
    const int first = std::max(1, cursor.position - (IsLost(cursor) ? kNearBefore : 0));
    const int end = std::min(text.size(), cursor.position + (IsLost(cursor) ? kNearAfter : cursor.gap == 0));
    for (int position = first; position < end; ++position) {
      const int length = text.MatchLength(place_.context, position);
      if (length > 0 && text.Token(position) != kBoundary) add(position, length);
    }
    for (Candidate& candidate : candidates_) DescribeMatch(candidate, text.size(), total_votes);

    auto guess_at = [&](int position, int which, float strength) {
      if (position < 1 || position >= text.size() || text.Token(position) == kBoundary) return;
      For(text.Token(position), SourceAt(text, position)).features[which] = strength;
    };
    if (cursor.gap == 0) {
      guess_at(cursor.position, feature::cursor_next, 1);
      guess_at(cursor.position, feature::cursor_run, std::log1p(std::min(cursor.run, 128)) / 3);
    } else if (IsLost(cursor)) {
      guess_at(cursor.position, feature::cursor_insertion, 1 / std::sqrt(cursor.gap));
      for (int skipped = 3; skipped >= 1; --skipped) {
        guess_at(cursor.position + skipped, feature::cursor_replacement, 1.0f / (skipped + cursor.gap - 1));
      }
    }
  }

  void AddAnswerMatches(const TextIndex& answers) {
    float total_votes = 0;
    answers.ForEachMatch(place_.context, 2, kAnswerMatches, [&](int position, int length) {
      Features& features = For(answers.tokens()[position], Source::kAnswers).features;
      features[feature::answer_match] = 1;
      features[feature::answer_length] = std::max(features[feature::answer_length], std::log(length / 2.0f));
      features[feature::answer_share] += length * length;
      total_votes += length * length;
    });
    if (total_votes == 0) return;
    for (Candidate& candidate : candidates_) candidate.features[feature::answer_share] /= total_votes;
  }

  // Each longer context refines the blend of the shorter ones, the more so the more often it was seen.
  void AddGuesses(const Memory& memory) {
    const auto entries = memory.Find(place_.context);
    int longest = 0;
    for (int order = 0; order <= Memory::kLongestContext; ++order) {
      if (!entries[order]) continue;
      longest = order;
      const float trust = entries[order]->uses / (entries[order]->uses + 1.0f);
      for (Candidate& candidate : candidates_) candidate.features[feature::guess_blend] *= 1 - 0.8f * trust;
      for (const Guess& guess : entries[order]->guesses) {
        if (guess.probability < 0.01f) continue;
        Features& features = For(guess.token, Source::kGuesses).features;
        features[feature::guess_blend] += 0.8f * trust * guess.probability;
        if (order == 0) continue;
        features[feature::guess_1 + 2 * (order - 1)] = trust * guess.probability;
        features[feature::guess_1_log + 2 * (order - 1)] = LogScale(guess.probability);
      }
    }
    for (Candidate& candidate : candidates_) {
      Features& features = candidate.features;
      features[feature::guess_blend_log] = LogScale(features[feature::guess_blend]);
      features[feature::guess_and_match] = candidate.length > 0 ? features[feature::guess_blend_log] : 0;
      const bool is_passed_over = longest > 0 && features[feature::guess_1_log + 2 * (longest - 1)] == 0;
      features[feature::guess_absent] = is_passed_over ? longest / 2.0f : 0;
    }
  }

  void AddModelGuesses(const ModelGuesses& model) {
    for (const Guess& guess : model.top) {
      Features& features = For(guess.token, Source::kModel).features;
      features[feature::model_listed] = 1;
      features[feature::model_log] = LogScale(guess.probability) * 2;
      features[feature::model_odds] = -std::log(1.01f - guess.probability);
    }
    if (model.drawn >= 0) For(model.drawn, Source::kModel).features[feature::model_drawn] = 2;
  }

  void Finish() {
    // Text that no source foresees lowers every guess within a few dozen tokens; the weights take thousands.
    const float drought = std::max(0.0f, std::log(0.25f / (place_.recall + 0.01f)));
    for (Candidate& candidate : candidates_) {
      candidate.features[feature::drought] = drought;
      if (candidate.length == 0) candidate.features[feature::match_absent] = std::log1p(longest_);
    }
  }

 private:
  static Source SourceAt(const OwnText& text, int position) {
    if (position < text.prompt_start()) return Source::kReference;
    return position < text.answer_start() ? Source::kPrompt : Source::kOutput;
  }

  bool IsFollowed(int position) const { return place_.cursor.gap == 0 && position == place_.cursor.position; }

  // Among one token's matches: the one being copied, then long ones, with a lead for those at the cursor.
  float Rank(int position, int length) const {
    if (length == 0) return 0;
    const Cursor& cursor = place_.cursor;
    if (IsFollowed(position)) return length + 0.5f;
    return IsNear(cursor, position) ? length + 2 + 1.0f / (1 + std::abs(position - cursor.position)) : length;
  }

  void DescribeMatch(Candidate& candidate, int text_size, float total_votes) const {
    Features& features = candidate.features;
    const int length = candidate.length;
    features[feature::match_1 + std::min(length, 5) - 1] = 1;
    features[feature::match_length] = std::log(std::max(length, 5) / 5.0f);
    features[feature::match_shortfall] = std::log(static_cast<float>(longest_) / length);
    features[feature::match_count] = std::log(features[feature::match_count]);
    features[feature::match_share] /= total_votes;
    features[feature::match_share_long] = length > 2 ? features[feature::match_share] : 0;
    // Recent matches get more votes, but an answer avoids repeating what it has only just said.
    const int age = candidate.source == Source::kOutput ? std::min(text_size - candidate.position, 512) : 256;
    features[feature::match_age] = std::log(age / 64.0f) / 3;
    features[feature::match_in_answer] = candidate.source == Source::kOutput;
    features[feature::match_in_reference] = candidate.source == Source::kReference;
    features[feature::match_streak] = length == longest_ ? 4 * (place_.streak - 0.5f) : 0;
    if (IsNear(place_.cursor, candidate.position)) {
      features[feature::cursor_near] = 1;
      features[feature::cursor_nearness] = 4.0f / (4 + std::abs(candidate.position - place_.cursor.position));
    }
  }

  // The token's candidate. The first source to name a token is the one that it is credited to.
  Candidate& For(int32_t token, Source source) {
    for (Candidate& candidate : candidates_) {
      if (candidate.token == token) return candidate;
    }
    candidates_.push_back({token, source, 0, 0, 0, {1}});
    return candidates_.back();
  }

  const Place& place_;
  std::vector<Candidate>& candidates_;
  int longest_ = 0;
};

}  // namespace

void GatherCandidates(const Place& place, const OwnText& text, const Memory& memory,
                      const ModelGuesses& model, std::vector<Candidate>& candidates) {
  memory.Prefetch(place.context);
  Gatherer gatherer(place, candidates);
  gatherer.AddOwnMatches(text);
  gatherer.AddModelGuesses(model);
  gatherer.AddAnswerMatches(memory.answers());
  gatherer.AddGuesses(memory);
  gatherer.Finish();
}

Place Advance(const Place& place, const OwnText& text, const std::vector<Candidate>& candidates,
              int32_t token) {
  int longest = 0, position = 0, length = 0;
  for (const Candidate& candidate : candidates) {
    longest = std::max(longest, candidate.length);
    if (candidate.token != token) continue;
    position = candidate.position;
    length = candidate.length;
  }
  const Cursor& cursor = place.cursor;
  Place next{place.context.Then(token), cursor,
             place.streak + 0.12f * ((length > 0 && length == longest) - place.streak), place.recall};
  const bool is_copied = cursor.position < text.size() && text.Token(cursor.position) == token;
  // A cursor that has copied for a while gives way only to a good match, or to any at all beside it.
  const bool holds_on = cursor.run >= kTrustedRun && cursor.gap < kLongestGap;
  if (cursor.gap == 0 && is_copied && (holds_on || length <= cursor.run)) {
    next.cursor = {cursor.position + 1, cursor.run + 1, 0};
  } else if (length >= 2 && IsNear(cursor, position)) {
    next.cursor = {position + 1, std::max(length + 1, kTrustedRun), 0};
  } else if (length >= (holds_on ? 5 : 1)) {
    next.cursor = {position + 1, length + 1, 0};
  } else if (holds_on) {
    ++next.cursor.gap;
  } else {
    next.cursor = {};
  }
  return next;
}

}  // namespace predictor::drafting
