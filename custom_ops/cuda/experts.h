// A mixture of experts. The host never learns the routes, so it launches for as many tiles as there could be.
//
// Each pair of a row and one of its experts gets a "slot", and an expert's slots fill whole tiles of the
// usual product. Which slot a pair gets varies from run to run, and changes no bit.
#pragma once

#include "common/program.h"
#include "cuda/device.h"

namespace predictor::cuda {

struct ExpertRows {
  const float *x, *logits, *add;  // `add` may be null
  int rows, inputs, width;
  float* out;
};
void RunExperts(const program::Experts& own, const ExpertRows& rows, Device& device);

}  // namespace predictor::cuda
