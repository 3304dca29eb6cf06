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

struct ElementwiseJob {
  bool multiplies;  // or adds
  const float *x, *y;
  int y_stride;  // 0 if every row meets the same one
  int rows, width;
  float* out;  // may be x
};
void Elementwise(const ElementwiseJob& job, Device& device);

// The RMSNorm of each run of `size` values.
struct NormRunsJob {
  const float* x;
  RmsNorm norm;  // its weight is [width]
  int rows, width, size;
  float* out;
};
void NormRuns(const NormRunsJob& job, Device& device);

}  // namespace predictor::cuda
