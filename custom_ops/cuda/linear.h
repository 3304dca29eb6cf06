// A matrix with its adapter, and the small kernels between products.
#pragma once

#include "common/program.h"
#include "cuda/product.h"

namespace predictor::cuda {

// x @ weight^T + the adapter's product, valid until the next call.
Parts Project(const Activations& x, const Rows& rows, const Matrix& weight, const LowRank& adapter,
              Device& device);

// gate(g) * u of the same, without its padding.
void ProjectGated(const Activations& x, const Rows& rows, const Matrix& weight, const LowRank& adapter,
                  Function gate, const Activations& out, Device& device);

// The residual, RMSNorm and rounding. Each pointer may be null, which leaves its step out.
struct NormJob {
  int rows, width;
  const float* residual;  // [rows][width]
  Parts added;
  float* sum;  // of those two, which may be `residual`; needed if both `added` and `norm` are given
  RmsNorm norm;
  Activations out;
  Activations cleared;  // another product's inputs, whose padding is written
};
void Norm(const NormJob& job, Device& device);

}  // namespace predictor::cuda
