// What a product reads, and what it leaves for the next kernel.
#pragma once

#include "common/weight_layout.h"
#include "cuda/numbers.h"

namespace predictor::cuda {

// Rows in the type that a matrix is multiplied in. Those of float32 are plain, [rows][padded]. The others are
// [tile of rows][step of 64 inputs][rows / 8][8 runs of inputs][8 rows][8 inputs], so that a stage of the
// product is one run of bytes, made of the tensor cores' 8 x 8 matrices.
//
// Inputs from `inputs` to `padded` must be zeros. The rows that fill up the last tile may hold anything.
struct Activations {
  void* data;
  Format type;
  int tile;  // a power of two
  int inputs, padded;

  ON_DEVICE float* Floats(int row) const {
    return static_cast<float*>(data) + static_cast<size_t>(row) * padded;
  }

  ON_DEVICE uint16_t* At(int row, int input) const {
    const int in_tile = row & (tile - 1);
    const size_t first = static_cast<size_t>(row - in_tile) * padded + in_tile / 8 * 512 + in_tile % 8 * 8;
    return static_cast<uint16_t*>(data) + first + Offset(input);
  }

  // Of an input, from its row's first or from any multiple of 64.
  ON_DEVICE unsigned Offset(unsigned input) const {
    return input / 64 * 64 * tile + input % 64 / 8 * 64 + input % 8;
  }

  ON_DEVICE bool IsHalf() const { return type == Format::kFloat16; }

  ON_DEVICE float Load(int row, int input) const {
    return type == Format::kFloat32 ? Floats(row)[input] : FromSixteenBits(IsHalf(), *At(row, input));
  }

  // `input` is a multiple of kCount, which is 1, 2 or 8.
  template <int kCount>
  ON_DEVICE void Store(int row, int input, const float (&values)[kCount]) const {
    if (type == Format::kFloat32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) Floats(row)[input + i] = values[i];
    } else if constexpr (kCount == 1) {
      *At(row, input) = ToSixteenBits(IsHalf(), values[0]);
    } else {
      auto pair = [&](int i) { return ToPair(IsHalf(), values[i], values[i + 1]); };
      if constexpr (kCount == 2) *reinterpret_cast<uint32_t*>(At(row, input)) = pair(0);
      if constexpr (kCount == 8)
        *reinterpret_cast<uint4*>(At(row, input)) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // By a whole block. Attention and the fused gate write no padding, so the small kernel before them does.
  ON_DEVICE void ClearPadding(int row) const {
#pragma unroll 1
    for (int input = inputs + threadIdx.x; input < padded; input += blockDim.x) Store(row, input, {0.0f});
  }
};

inline Activations PlainRows(float* data, int width) { return {data, Format::kFloat32, 1, width, width}; }

constexpr int kMostParts = 8;

// A product's result is the sum of these, in order: [count][rows][stride].
struct Parts {
  const float* data;
  int count, stride;
  size_t step;  // from a part to the next

  // Four columns, as LoadFour gives them. Every load is asked for before the first is used.
  template <bool kIsAligned>
  ON_DEVICE void Sum(float* sum, int row, int column, int existing) const {
    const float* from = data + static_cast<size_t>(row) * stride + column;
    float own[kMostParts][4] = {};
#pragma unroll
    for (int i = 0; i < kMostParts; ++i, from += step)
      if (i < count) LoadFour<kIsAligned>(own[i], from, existing);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      sum[j] = 0;
#pragma unroll
      for (int i = 0; i < kMostParts; ++i) sum[j] += own[i][j];
    }
  }
};

}  // namespace predictor::cuda
