// Stands in for custom_ops/cuda/tensor_cores.h; runtime.cc has the fragments.
#pragma once

#include "cuda_runtime.h"

namespace predictor::cuda {

void MultiplyBfloat16(float (&sums)[4], uint4 a, uint2 b);
void MultiplyFloat16(float (&sums)[4], uint4 a, uint2 b);
void MultiplyInt8(int (&sums)[4], uint4 a, uint2 b);

}  // namespace predictor::cuda
