// The checks of the ops on one packed matrix, on any device.
#pragma once

#include "bindings/checks.h"

namespace predictor::bindings {

template <typename Job>
Job AsPackJob(const Tensor& packed, const Tensor& source, int first_row) {
  const void* data = Data<void>(source, "source", source.dtype(), {kAnySize, kAnySize}, phi::CPUPlace());
  const int rows = Size(source, 0), inputs = Size(source, 1);
  const Matrix weight = AsMatrix(packed, "packed", kAnySize, inputs);
  Require(first_row >= 0 && first_row % kPanel == 0, "first_row", "must start a panel");
  Require(first_row / kPanel + CeilDiv(rows, kPanel) <= weight.panels, "source", "has too many rows");
  return {data, FloatFormat(source, "source"), rows, inputs, weight, first_row / kPanel};
}

// Fills in what both devices' jobs have, apart from `out`.
template <typename Job>
Job AsLinearJob(const Tensor& x, const Tensor& packed, const paddle::optional<Tensor>& norm,
                const paddle::optional<Tensor>& residual, int outputs, float epsilon, bool gated) {
  Job job{};
  job.x = Floats(x, "x", {kAnySize, kAnySize});
  job.rows = Size(x, 0);
  job.inputs = Size(x, 1);
  Require(outputs > 0, "outputs", "must be above 0");
  Require(!(gated && residual), "residual", "does not go with a gate");
  job.weight = AsMatrix(packed, "packed", gated ? 2 * static_cast<int64_t>(outputs) : outputs, job.inputs);
  if (norm) job.norm = Floats(*norm, "norm", {job.inputs});
  if (residual) Floats(*residual, "residual", {job.rows, outputs});
  job.epsilon = epsilon;
  job.outputs = outputs;
  return job;
}

}  // namespace predictor::bindings
