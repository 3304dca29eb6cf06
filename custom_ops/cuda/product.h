// The matrix product. K is cut into parts by the matrix's shape alone, a part is summed from zero in the
// order of k, and whoever reads the result adds the parts in order. So no row count or tile shape changes a
// bit.
#pragma once

#include "cuda/activations.h"
#include "cuda/device.h"

namespace predictor::cuda {

struct ProductJob {
  Matrix weight;
  Activations x;
  int rows, part_count;
  float* parts;  // [part_count][rows][stride]
  int stride;    // even; later outputs are dropped
  // If this has data, silu(gate) * up goes here instead. It has x's 16-bit type, and there is one part.
  Activations gated;
};
void Multiply(const ProductJob& job, Device& device);
void MultiplyFloat32(const ProductJob& job, Device& device);

// How many parts give a large card a block on each multiprocessor.
int PartsFor(const Matrix& weight);

// Scratch memory for the rows that `weight` will multiply.
Activations InputsFor(const Matrix& weight, int rows, int inputs, Scratch use, Device& device);

}  // namespace predictor::cuda
