// All that the CUDA ops need of a GPU build of Paddle. The tests replace this file, to run on a CPU build.
#pragma once

#include <cuda_runtime.h>

#include "bindings/checks.h"

namespace predictor::bindings {

inline phi::Place FirstGpu() { return phi::GPUPlace(0); }

inline cudaStream_t StreamOf(const Tensor& tensor) { return tensor.stream(); }

}  // namespace predictor::bindings
