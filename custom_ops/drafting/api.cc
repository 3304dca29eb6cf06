// The C interface that predictor/drafters/guessing/guesser.py calls. This library needs neither Paddle nor a
// device.
#include <cmath>
#include <memory>

#include "common/sampling.h"
#include "drafting/guesser.h"
#include "drafting/raising.h"

using predictor::Entry;
using namespace predictor::drafting;

#pragma GCC visibility push(default)
extern "C" {

const char* feature_names() { return feature::kNames; }

Memory* memory_new(int entries, int answer_tokens) {
  return Raising([&] { return new Memory(entries, answer_tokens); });
}
void memory_free(Memory* memory) { delete memory; }

// Copies out the answers and the table, which have room for the memory's bounds. Returns the answers' length.
int memory_export(const Memory* memory, int32_t* answers, Guesses* table) {
  const std::vector<int32_t>& tokens = memory->answers().tokens();
  std::copy(tokens.begin(), tokens.end(), answers);
  std::copy(memory->table().begin(), memory->table().end(), table);
  return memory->answers().size();
}

void memory_import(Memory* memory, const int32_t* answers, int token_count, const Guesses* entries,
                   int entry_count) {
  Raising([&] {
    for (const int32_t *start = answers, *end = answers + token_count; start < end;) {
      const int32_t* stop = std::find(start, end, kBoundary);
      if (stop > start) memory->AddAnswer(start, static_cast<int>(stop - start));
      start = stop == end ? end : stop + 1;
    }
    for (int i = 0; i < entry_count; ++i) memory->Restore(entries[i]);
  });
}

// `tokens` are one or more references, with kBoundary between them.
TextIndex* references_new(const int32_t* tokens, int count) {
  return Raising([&] {
    auto index = std::make_unique<TextIndex>();
    for (int i = 0; i < count; ++i) index->Append(tokens[i]);
    index->Append(kBoundary);
    return index.release();
  });
}
void references_free(TextIndex* index) { delete index; }

Guesser* guesser_new(Memory* memory, Calibration* calibrations, const TextIndex* const* references,
                     int reference_count, const int32_t* prompt, int prompt_count) {
  return Raising(
      [&] { return new Guesser(*memory, calibrations, references, reference_count, prompt, prompt_count); });
}

void guesser_free(Guesser* guesser) { delete guesser; }
void guesser_remember_answer(Guesser* guesser) {
  Raising([&] { guesser->RememberAnswer(); });
}

// `numbers` holds the emitted tokens, then the draft's tokens, then its parents. `entries` is [rows][width],
// and a row lists its top tokens from index 1.
void guesser_observe(Guesser* guesser, const int32_t* numbers, int emitted, int nodes, const Entry* entries,
                     int rows, int width, int top_count) {
  Raising([&] {
    Require(rows > nodes && top_count >= 0 && top_count < width, "the rows do not cover the draft");
    guesser->Commit(numbers, emitted);
    std::vector<Guess> guesses;
    for (int row = 0; row <= nodes; ++row) {
      for (int rank = 0; rank < top_count; ++rank) {
        const Entry& entry = entries[row * width + 1 + rank];
        // Halfway between the model's own probability and that of being emitted, which under greedy decoding
        // says nothing of the runners-up.
        const double probability = (std::exp(entry.raw_logprob) + entry.probability) / 2;
        guesses.push_back({std::max(0, static_cast<int32_t>(entry.token)), static_cast<float>(probability)});
      }
    }
    guesser->Learn(numbers + emitted, numbers + emitted + nodes, nodes, guesses.data(), top_count);
  });
}

// `entries` is a draft model's row: its draw, then its top tokens.
void guesser_inform(Guesser* guesser, int id, const Entry* entries, int width, int top_count,
                    int draw_is_shared) {
  Raising([&] {
    Require(top_count >= 0 && top_count < width, "the row is shorter than its top tokens");
    ModelGuesses model;
    for (const Entry* entry = entries + 1; entry <= entries + top_count && entry->token >= 0; ++entry) {
      model.top.push_back(
          {static_cast<int32_t>(entry->token), static_cast<float>(std::exp(entry->raw_logprob))});
    }
    if (draw_is_shared) model.drawn = static_cast<int32_t>(entries[0].token);
    guesser->Inform(id, std::move(model));
  });
}

int guesser_grow(Guesser* guesser, int limit, float least_probability, float least_confidence, int is_chain,
                 DraftNode* out) {
  return Raising([&] {
    Require(limit >= 0, "the limit is negative");
    return guesser->Grow(limit, least_probability, least_confidence, is_chain, out);
  });
}

}  // extern "C"
#pragma GCC visibility pop
