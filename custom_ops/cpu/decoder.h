// Steps that are the same for every instruction set: adapters, a run of decoder layers, and moving cached
// tokens.
#pragma once

#include <vector>

#include "common/layer.h"
#include "cpu/kernels.h"

namespace predictor::cpu {

struct DecoderJob {
  float* hidden;  // [rows][hidden_size], updated in place
  int hidden_size, intermediate_size, heads, head_dim;
  float epsilon;
  const float* frequencies;  // [head_dim / 2]
  std::vector<Layer> layers;
  int first_layer;
  Plan plan;
  Cache cache;
};

// [rows][cos, sin][head_dim / 2]
std::vector<float> Rotations(const Plan& plan, const float* frequencies, int head_dim);

// The matrix product, with the job's adapter if it has one.
void AdaptedLinear(LinearJob job, const Kernels& kernels, Team& team);

void RunLayers(const DecoderJob& job, const Kernels& kernels, Team& team);

// In order, so a move may overwrite a slot that an earlier one has read.
void MoveSlots(const Cache& cache, const Move* moves, int count, Team& team);

}  // namespace predictor::cpu
