// The checks of the ops on one packed matrix, on any device.
#pragma once

#include "bindings/checks.h"
#include "common/gguf_blocks.h"

namespace predictor::bindings {

// A source of bytes is GGUF blocks of the matrix's own format.
template <typename Job>
Job AsPackJob(const Tensor& packed, const Tensor& source, int inputs, int first_row) {
  const void* data =
      Data<uint8_t>(source, "source", TypeOf(source, "source"), {kAnySize, kAnySize}, phi::CPUPlace());
  const int rows = Size(source, 0);
  const Matrix weight = AsMatrix(packed, "packed", kAnySize, inputs);
  const bool is_gguf = source.dtype() == DataType::UINT8;
  Require(!is_gguf || (HasGgufBlocks(weight.format) && inputs % kGroup == 0), "packed",
          "does not take GGUF blocks");
  const size_t width = is_gguf ? GgufRowBytes(weight.format, inputs) : inputs;
  Require(static_cast<size_t>(Size(source, 1)) == width, "source", "has the wrong shape");
  Require(first_row >= 0 && first_row % kPanel == 0, "first_row", "must start a panel");
  Require(first_row / kPanel + CeilDiv(rows, kPanel) <= weight.panels, "source", "has too many rows");
  return {data,   is_gguf ? weight.format : FloatFormat(source, "source"),
          rows,   inputs,
          weight, first_row / kPanel};
}

// Fills in what both devices' jobs have, apart from `out`.
template <typename Job>
Job AsLinearJob(const Tensor& x, const Tensor& packed, const paddle::optional<Tensor>& norm,
                const paddle::optional<Tensor>& residual, const paddle::optional<Tensor>& adapter_down,
                const paddle::optional<Tensor>& adapter_up, int outputs, float epsilon, bool gated) {
  Job job{};
  job.x = Floats(x, "x", {kAnySize, kAnySize});
  job.rows = Size(x, 0);
  job.inputs = Size(x, 1);
  Require(outputs > 0, "outputs", "must be above 0");
  Require(!(gated && residual), "residual", "does not go with a gate");
  job.weight = AsMatrix(packed, "packed", gated ? 2 * static_cast<int64_t>(outputs) : outputs, job.inputs);
  if (norm) job.norm = Floats(*norm, "norm", {job.inputs});
  if (residual) Floats(*residual, "residual", {job.rows, outputs});
  Require(!adapter_down == !adapter_up, "an adapter", "needs both of its matrices");
  if (adapter_down) job.adapter = AsLowRank(*adapter_down, *adapter_up, job.weight, job.inputs);
  job.epsilon = epsilon;
  job.outputs = outputs;
  return job;
}

}  // namespace predictor::bindings
