// The matrix product. K is cut into parts by the matrix's shape alone, a part is summed from zero in the
// order of k, and whoever reads the result adds the parts in order. So no row count or tile shape changes a
// bit.
#pragma once

#include "common/program.h"
#include "cuda/activations.h"
#include "cuda/device.h"

namespace predictor::cuda {

// The rows of a product. For a matrix of experts, each run of them meets one expert, or none if that is -1.
struct Rows {
  int count;
  const int32_t* experts = nullptr;  // written by an earlier kernel of the chain
  int run = 0;                       // a tile: a power of two, from kFewestExpertRows up
};
constexpr int kFewestExpertRows = 16, kMostExpertRows = 128;

struct ProductJob {
  Matrix weight;
  Activations x;
  Rows rows;
  int part_count;
  float* parts;  // [part_count][rows][stride]
  int stride;    // even; later outputs are dropped
  // If this has data, gate(g) * u goes here instead. It has x's 16-bit type, and there is one part.
  Activations gated{};
  Function gate = Function::kSilu;
};
void Multiply(const ProductJob& job, Device& device);
void MultiplyFloat32(const ProductJob& job, Device& device);

// How many parts give a large card a block on each multiprocessor.
int PartsFor(const Matrix& weight);

// Scratch memory for the rows that `weight` will multiply.
Activations InputsFor(const Matrix& weight, const Rows& rows, int inputs, Scratch use, Device& device);

}  // namespace predictor::cuda
