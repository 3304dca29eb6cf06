// Stands in for custom_ops/bindings/cuda_place.h, so that the CUDA ops run on a CPU build of Paddle.
#pragma once

#include "bindings/checks.h"
#include "cuda_runtime.h"

namespace predictor::bindings {

inline phi::Place FirstGpu() { return phi::CPUPlace(); }

inline cudaStream_t StreamOf(const Tensor&) { return nullptr; }

}  // namespace predictor::bindings
