// The small instructions, on plain rows of float32.
#pragma once

#include "common/program.h"
#include "cuda/device.h"

namespace predictor::cuda {

struct CopyRowsJob {
  const float* x;          // [any][width]
  const int32_t* indices;  // host, [rows]; null for the first rows
  int rows, width;
  float* out;  // [rows][stride]
  int stride;
};
void CopyRows(CopyRowsJob job, Device& device);

struct PermuteJob {
  const float *x, *columns;
  int rows, inputs, width;
  float* out;
};
void Permute(const PermuteJob& job, Device& device);

struct ElementwiseJob {
  Function function;
  const float *x, *y;
  int y_stride;  // 0 if every row meets the same one
  int rows, width;
  float* out;  // may be x
};
void Elementwise(const ElementwiseJob& job, Device& device);

struct NormRunsJob {
  const float* x;
  RunNorm norm;
  int rows, width;
  float* out;
};
void NormRuns(const NormRunsJob& job, Device& device);

struct TopJob {
  const float *x, *tokens;
  int rows, width, count;
  float* out;  // [rows][2 * count]
};
void Top(const TopJob& job, Device& device);

}  // namespace predictor::cuda
