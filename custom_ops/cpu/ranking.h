// Tokens in order of score. Ties go to the lowest id.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace predictor::cpu {

struct Ranked {
  float logit;
  int32_t token;

  // "Less" is "comes first".
  bool operator<(const Ranked& other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

// The token at which the running sum of weights, in rank order, first reaches `goal`; the last one if it
// never does. Halving by selection takes linear time, where a sort of a flat row would take milliseconds.
inline Ranked FindByMass(std::vector<Ranked>& tokens, const float* weights, double goal) {
  auto first = tokens.begin(), last = tokens.end();
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last);
    double mass = 0;
    for (auto it = first; it != middle; ++it) mass += weights[it->token];
    if (mass >= goal) {
      last = middle;
    } else {
      goal -= mass;
      first = middle;
    }
  }
  return *first;
}

}  // namespace predictor::cpu
