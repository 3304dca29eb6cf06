// Which experts each row goes to, and the pairs of a row and an expert, sorted by expert.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "cpu/kernels.h"

namespace predictor::cpu {

struct Routes {
  std::vector<float> weights;    // [rows][chosen], the best expert first
  std::vector<int32_t> places;   // [rows][chosen]: among the sorted pairs
  std::vector<int32_t> sources;  // each sorted pair's row
  std::vector<ExpertRun> runs;

  // `logits` is [rows][experts].
  Routes(const float* logits, int rows, const Router& router) {
    std::vector<int> counts(router.experts), chosen;
    for (size_t row = 0; row < static_cast<size_t>(rows); ++row)
      Choose(logits + row * router.experts, router, chosen);
    for (int expert : chosen) ++counts[expert];
    for (int expert = 0, first = 0; expert < router.experts; ++expert) {
      if (counts[expert]) runs.push_back({expert, first, counts[expert]});
      first += std::exchange(counts[expert], first);
    }
    sources.resize(chosen.size());
    for (int expert : chosen) {
      sources[counts[expert]] = places.size() / router.chosen;
      places.push_back(counts[expert]++);
    }
  }

 private:
  // Of equal scores, the first wins. A NaN reaches the result through the weights.
  void Choose(const float* logits, const Router& router, std::vector<int>& chosen) {
    float chances[kMostExperts], scores[kMostExperts], total = 0, kept = 0;
    const float largest = *std::max_element(logits, logits + router.experts);
    for (int e = 0; e < router.experts; ++e) total += chances[e] = std::exp(logits[e] - largest);
    for (int e = 0; e < router.experts; ++e) {
      chances[e] /= total;
      scores[e] = RouterScore(chances[e], router, e);
    }
    for (int rank = 0; rank < router.chosen; ++rank) {
      const int best = std::max_element(scores, scores + router.experts) - scores;
      scores[best] = -INFINITY;
      chosen.push_back(best);
      kept += weights.emplace_back(chances[best]);
    }
    for (int rank = 1; router.renormalises && rank <= router.chosen; ++rank) weights.end()[-rank] /= kept;
  }
};

}  // namespace predictor::cpu
