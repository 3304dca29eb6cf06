// One request's draft tree, grown best node first from all sources at once.
#pragma once

#include <vector>

#include "drafting/evidence.h"

namespace predictor::drafting {

// A node of the tree as Python reads it: doubles, so that the whole tree is one array.
struct DraftNode {
  double token, parent;  // `parent` is an index into the same tree, or -1
  double confidence;     // of being emitted, if its parent is
  double margin;         // log-probability of its parent's best child over the second best
  double source;
  double id;     // names the node until the next Commit
  double doubt;  // 1 - the confidence of its own best child; 0 once a draft model has been asked there
};

class Guesser {
 public:
  // `calibrations` are two: for places without a draft model's guesses, and with them.
  // `references` must outlive it.
  Guesser(Memory& memory, Calibration* calibrations, const TextIndex* const* references, int reference_count,
          const int32_t* prompt, int prompt_count);

  // Adds emitted tokens, and calibrates on each, whether or not it was drafted.
  void Commit(const int32_t* tokens, int count);

  // Remembers the target's guesses in the step that was just committed: before its draft, and after each
  // node. `guesses` is [1 + count][width]. Called after Commit, which must not calibrate on its own answer.
  void Learn(const int32_t* tokens, const int32_t* parents, int count, const Guess* guesses, int width);

  // Gives node `id` (0 is the committed text) a draft model's guesses.
  void Inform(int id, ModelGuesses model);

  // Writes the committed text's node and then up to `limit` more, none less likely than `least_probability`
  // or less sure than `least_confidence`. Returns how many more.
  int Grow(int limit, float least_probability, float least_confidence, bool is_chain, DraftNode* out);

  void RememberAnswer();

 private:
  struct Child {
    int32_t token;
    Source source;
    float confidence;
    int id;  // 0 until it has a node
  };

  struct Node {
    Place place;
    ModelGuesses model;
    bool is_expanded = false;
    std::vector<Candidate> matches;  // the candidates that Advance looks at
    std::vector<Child> children;     // best first
  };

  Calibration& Gather(const Place& place, const ModelGuesses& model);
  void Expand(int id);
  int NodeOf(int parent, int rank);

  Memory& memory_;
  Calibration* calibrations_;
  OwnText text_;
  Context verified_;  // before the last Commit
  std::vector<Node> nodes_;
  std::vector<Candidate> candidates_;
};

}  // namespace predictor::drafting
