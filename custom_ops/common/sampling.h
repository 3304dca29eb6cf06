// What the sampling op reads and writes, and the noise of the keyed draw.
#pragma once

#include <cstdint>

#include "common/qualifiers.h"

namespace predictor {

// A range of the op's token pool. Doubles, so that a row's whole request is one line of one tensor.
struct TokenSpan {
  double start, count;
};

struct RowSettings {
  double temperature;  // 0 is greedy
  double top_k, top_p, min_p;
  double repetition_penalty, presence_penalty, frequency_penalty;
  double key_low, key_high;        // 32 bits each: the noise key of this request and output position
  TokenSpan prompt, output, path;  // what the penalties count; `path` is the row's draft ancestors
  TokenSpan banned, asked;
  TokenSpan biased;  // distinct tokens, whose logits first gain the op's biases from `first_bias` on
  double first_bias;
  // Unless 0, llama.cpp's order: min-p follows top-p, and what is kept is weighed again at this temperature.
  double late_temperature;
  double late_biases;  // how many of the last of `biased` gain theirs only after the penalties
  double mask;         // unless 0, which of the op's masks, from 1, has the tokens that the row may draw
  // Unless 0, the summary's last entry is {-1, the entropy of the final distribution, that of the raw one}.
  double wants_entropy;
};

// A mask has a bit for each token, from the lowest of its first word.
PREDICTOR_ANYWHERE constexpr int MaskWords(int vocabulary) { return (vocabulary + 31) / 32; }

// A row's summary is entries: the draw, the top tokens after and before penalties, then those asked for.
struct Entry {
  double token;        // -1 where there is none
  double probability;  // in the distribution that the draw is made from
  double raw_logprob;  // before penalties, temperature and filters
};

// 32 random bits for a token, as a pure function of the key. `Word` is uint32_t or a vector of them.
// Each round is an xor-shift-multiply bijection; the key enters before each.
template <typename Word>
PREDICTOR_ANYWHERE inline __attribute__((always_inline)) void NoiseBits(Word& word, uint32_t key_low,
                                                                        uint32_t key_high) {
  const uint32_t keys[] = {key_low, key_high};
  for (uint32_t key : keys) {
    word ^= key;
    word = (word ^ (word >> 16)) * 0x7feb352dU;
    word = (word ^ (word >> 15)) * 0x846ca68bU;
    word ^= word >> 16;
  }
}

}  // namespace predictor
