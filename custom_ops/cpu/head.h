// A draft head's two steps, each a run of kernels. They are the same for every instruction set.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace predictor::cpu {

struct HeadLayer {
  Matrix gate_up, down;
};

struct HeadBlocksJob {
  const float* hidden;    // [rows][depths][hidden_size]
  const int32_t* tokens;  // [rows]
  int rows, depths, hidden_size, block, width;
  float epsilon;
  Matrix embedding;
  const float *mean, *scale;  // [depths + 1][hidden_size]
  Matrix input;
  std::vector<HeadLayer> layers;
  Matrix slots;
  const float* slot_bias;  // [block][width]
  float* out;              // [rows][block][width]
};

struct HeadGuessesJob {
  const float* blocks;      // [any][width]
  const float* token_bias;  // [listed + 1][width]
  const int32_t* places;    // [rows][2]: a row of each of those
  int rows, width, listed, top_count;
  Matrix output;              // its last row stands for all tokens that are not listed
  const int32_t* vocabulary;  // [listed]
  Entry* out;                 // [rows][1 + top_count]
};

void HeadBlocks(const HeadBlocksJob& job, const Kernels& kernels, Team& team);

void HeadGuesses(const HeadGuessesJob& job, const Kernels& kernels, Team& team);

}  // namespace predictor::cpu
