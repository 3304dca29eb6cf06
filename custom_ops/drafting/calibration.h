// Turns the evidence for each candidate into its probability of being emitted: a softmax over linear scores,
// with a score of 0 for "none of these". It learns from every emitted token.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

namespace predictor::drafting {

// predictor/drafters/guessing/prior.py has a starting weight for each, by name.
// clang-format off
#define PREDICTOR_FEATURES(X) \
  X(bias) X(match_1) X(match_2) X(match_3) X(match_4) X(match_long) X(match_length) X(match_shortfall) \
  X(match_count) X(match_share) X(match_share_long) X(match_age) X(match_in_answer) X(match_in_reference) \
  X(match_streak) X(match_absent) X(cursor_next) X(cursor_run) X(cursor_insertion) X(cursor_replacement) \
  X(cursor_near) X(cursor_nearness) X(answer_match) X(answer_length) X(answer_share) X(guess_blend) \
  X(guess_blend_log) X(guess_1) X(guess_1_log) X(guess_2) X(guess_2_log) X(guess_3) X(guess_3_log) \
  X(guess_4) X(guess_4_log) X(guess_absent) X(guess_and_match) X(model_listed) X(model_log) X(model_odds) \
  X(model_drawn) X(drought)
// clang-format on

#define PREDICTOR_ENUMERATOR(name) name,
#define PREDICTOR_SPELLING(name) #name " "
namespace feature {
enum { PREDICTOR_FEATURES(PREDICTOR_ENUMERATOR) kCount };
constexpr char kNames[] = PREDICTOR_FEATURES(PREDICTOR_SPELLING);
}  // namespace feature

using Features = std::array<float, feature::kCount>;

// In the order of SOURCES in predictor/drafters/guessing/guesser.py.
enum class Source : int32_t { kPrompt, kReference, kOutput, kAnswers, kGuesses, kModel };

struct Candidate {
  int32_t token;
  Source source;
  int position, length;  // its best match in the request's own text, if length > 0
  float probability;
  Features features;
};

// Owned by the caller, so that requests can share it.
struct Calibration {
  Features weights;
  Features squared_gradients;

  void Score(std::vector<Candidate>& candidates) const {
    float total = 1;
    for (Candidate& candidate : candidates) {
      float score = 0;
      for (int f = 0; f < feature::kCount; ++f) score += weights[f] * candidate.features[f];
      total += candidate.probability = std::exp(std::clamp(score, -30.0f, 30.0f));
    }
    for (Candidate& candidate : candidates) candidate.probability /= total;
  }

  // AdaGrad on the log loss, with a floor under the step size so that it never stops adapting.
  void Learn(const std::vector<Candidate>& scored, int32_t emitted) {
    constexpr float kRate = 0.3f, kMostSquares = 400;
    Features gradient{};
    for (const Candidate& candidate : scored) {
      const float error = candidate.probability - (candidate.token == emitted);
      for (int f = 0; f < feature::kCount; ++f) gradient[f] += error * candidate.features[f];
    }
    for (int f = 0; f < feature::kCount; ++f) {
      squared_gradients[f] = std::min(squared_gradients[f] + gradient[f] * gradient[f], kMostSquares);
      weights[f] -= kRate * gradient[f] / std::sqrt(squared_gradients[f] + 1);
    }
  }
};

}  // namespace predictor::drafting
