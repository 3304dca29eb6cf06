// The recurrent layers. A token's arithmetic is the same whether it is a prompt's, a draft's or replayed.
//
// A layer's part of a frame is written by that layer alone, once in a pass. So it was there before the chain
// began, and the kernels fetch it before they wait.
#pragma once

#include "cuda/recurrence_plan.h"

namespace predictor::cuda {

struct ConvolutionJob {
  const float* x;
  ConvolutionLayer layer;
  Recurrence recurrence;
  StagedSteps plan;
  float* out;
};
void Convolve(const ConvolutionJob& job, Device& device);

struct DeltaJob {
  const float *qkv, *beta_alpha;
  DeltaLayer layer;
  Recurrence recurrence;
  StagedSteps plan;
  float* out;
};
void RunDeltaRule(const DeltaJob& job, Device& device);

}  // namespace predictor::cuda
