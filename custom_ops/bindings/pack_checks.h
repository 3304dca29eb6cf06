// The checks of the op that packs a matrix, on any device.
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

}  // namespace predictor::bindings
