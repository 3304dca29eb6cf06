// The checks of the op that packs a matrix, on any device.
#pragma once

#include "bindings/checks.h"

namespace predictor::bindings {

// A source of bytes is stored blocks of the matrix's own format.
template <typename Job>
Job AsPackJob(const Tensor& packed, const Tensor& source, int format, int inputs, int first_row) {
  const void* data =
      Data<uint8_t>(source, "source", TypeOf(source, "source"), {kAnySize, kAnySize}, phi::CPUPlace());
  const int rows = Size(source, 0);
  const Matrix weight = AsMatrix(packed, "packed", AsFormat(format), kAnySize, inputs);
  const bool is_blocks = source.dtype() == DataType::UINT8;
  Require(!is_blocks || (LayoutOf(weight.format).block_bytes && inputs % kGroup == 0), "packed",
          "does not take blocks");
  Require(is_blocks || !IsStoredOnly(weight.format), "packed", "takes only blocks");
  const size_t width = is_blocks ? StoredRowBytes(weight.format, inputs) : inputs;
  Require(static_cast<size_t>(Size(source, 1)) == width, "source", "has the wrong shape");
  Require(first_row >= 0 && first_row % kPanel == 0, "first_row", "must start a panel");
  Require(first_row / kPanel + CeilDiv(rows, kPanel) <= weight.panels, "source", "has too many rows");
  return {data,   is_blocks ? weight.format : FloatFormat(source, "source"),
          rows,   inputs,
          weight, first_row / kPanel};
}

}  // namespace predictor::bindings
