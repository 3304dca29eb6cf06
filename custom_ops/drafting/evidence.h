// Gathers every source's candidates for the token after a context, with the evidence for each.
#pragma once

#include <vector>

#include "drafting/calibration.h"
#include "drafting/memory.h"
#include "drafting/own_text.h"

namespace predictor::drafting {

// Where the answer is copying from. It stays put through an edit, so that copying can resume beside it.
struct Cursor {
  int position = 0;  // of the next token to copy; 0 is none
  int run = 0;       // tokens copied from there without a break
  int gap = 0;       // tokens since the copy broke off
};

// All that a guess depends on, besides the texts and the memory.
struct Place {
  Context context;
  Cursor cursor;
  float streak = 0.5f;  // how often the longest match was right of late
  float recall = 0.4f;  // how often the token was among the candidates at all
};

struct ModelGuesses {
  std::vector<Guess> top;
  int32_t drawn = -1;  // its keyed draw, when the target samples with the same noise
};

void GatherCandidates(const Place& place, const OwnText& text, const Memory& memory,
                      const ModelGuesses& model, std::vector<Candidate>& candidates);

// The place after `token`, given the candidates that were gathered for it.
Place Advance(const Place& place, const OwnText& text, const std::vector<Candidate>& candidates,
              int32_t token);

}  // namespace predictor::drafting
