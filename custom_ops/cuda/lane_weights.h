// Weights on the GPU. Panels, blocks and groups are those of common/weight_layout.h, but the inside of a
// block is in the order that a warp uses it.
//
// With g = lane / 4 and t = lane % 4, a lane owns inputs 8t to 8t + 7 of outputs g, g + 8, g + 16 and g + 24:
// its four "lines". The tensor cores number a lane's inputs otherwise, but a sum doesn't mind, as long as the
// activations are dealt in the same way. A block is [vector][lane][words], so each load of a warp is one run.
//
// An integer span starts with float16 scales, [g][line]. A "quad" is four signed levels, each in the top
// bits of a byte. int4 has a second quad in the low nibbles; int6 spreads every fourth over the three before
// it. int1 has quad q in bit q of its bytes, where 1 is the level 1 and 0 is -1.
#pragma once

#include <type_traits>

#include "common/weight_layout.h"
#include "cuda/numbers.h"

namespace predictor::cuda {

constexpr int kLines = 4;
constexpr int kLaneInputs = 8;

template <Format kFormat>
struct LaneWeights {
  static constexpr int kBits = Bits(kFormat);
  static constexpr bool kIsInteger = IsInteger(kFormat);
  static constexpr int kVectorWords = kBits == 1 ? 1 : kBits == 6 ? 2 : 4;

  uint32_t words[kBits];
  uint32_t scales[2];

  static __device__ __forceinline__ int WordOffset(int lane, int word) {
    return 4 * ((word / kVectorWords * kLanes + lane) * kVectorWords + word % kVectorWords);
  }

  __device__ __forceinline__ void Load(const uint8_t* panel, int block, int lane) {
    if constexpr (kIsInteger) LoadWords<2>(scales, panel + ScalesAt(kFormat, block) + lane / 4 * 8);
#pragma unroll
    for (int word = 0; word < kBits; word += kVectorWords) {
      LoadWords<kVectorWords>(words + word, panel + WeightsAt(kFormat, block) + WordOffset(lane, word));
    }
  }

  __device__ __forceinline__ void Store(uint8_t* panel, int block, int lane) const {
    if (kIsInteger && lane % 4 == 0 && block % Span(kFormat) == 0)
      reinterpret_cast<uint2*>(panel + ScalesAt(kFormat, block))[lane / 4] = make_uint2(scales[0], scales[1]);
#pragma unroll
    for (int word = 0; word < kBits; ++word)
      *reinterpret_cast<uint32_t*>(panel + WeightsAt(kFormat, block) + WordOffset(lane, word)) = words[word];
  }

  // What a quad's byte is multiplied by.
  __device__ __forceinline__ float Scale(int line) const {
    return FromHalf(scales[line / 2] >> (line % 2 * 16)) *
           (kBits == 1 ? 1 : static_cast<float>(1 << kBits) / 256);
  }

  // Line i has quads 2i and 2i + 1.
  __device__ __forceinline__ uint32_t Quad(int quad) const {
    if constexpr (kBits == 8) {
      return words[quad];
    } else if constexpr (kBits == 4) {
      return words[quad / 2] << (quad % 2 * 4) & 0xf0f0f0f0;
    } else if constexpr (kBits == 1) {
      return ~((words[0] >> quad & 0x01010101) * 0xfe);
    } else {
      const int first = quad / 4 * 3;
      if (quad % 4 < 3) return words[first + quad % 4] & 0xfcfcfcfc;
      return (words[first] & 0x03030303) << 2 | (words[first + 1] & 0x03030303) << 4 |
             (words[first + 2] & 0x03030303) << 6;
    }
  }

  // Onto words that start as zeros.
  __device__ __forceinline__ void SetLevel(int line, int input, int level) {
    const int quad = 2 * line + input / 4;
    const uint32_t byte = kBits == 1 ? level > 0 : static_cast<uint32_t>(level) << (8 - kBits) & 0xff;
    const uint32_t bits = byte << (input % 4 * 8);
    if constexpr (kBits == 8) {
      words[quad] |= bits;
    } else if constexpr (kBits == 1) {
      words[0] |= bits << quad;
    } else if constexpr (kBits == 4) {
      words[quad / 2] |= bits >> (quad % 2 * 4);
    } else if (quad % 4 < 3) {
      words[quad / 4 * 3 + quad % 4] |= bits;
    } else {
#pragma unroll
      for (int part = 0; part < 3; ++part) words[quad / 4 * 3 + part] |= bits >> (2 + 2 * part) & 0x03030303;
    }
  }

  __device__ __forceinline__ float Value(int line, int input) const {
    const int index = line * kLaneInputs + input;
    if constexpr (kIsInteger) {
      return static_cast<int8_t>(Quad(index / 4) >> (index % 4 * 8)) * Scale(line);
    } else if constexpr (kBits == 16) {
      const uint32_t bits = words[index / 2] >> (index % 2 * 16);
      return kFormat == Format::kBfloat16 ? FromBfloat16(bits) : FromHalf(bits);
    } else {
      return __uint_as_float(words[index]);
    }
  }
};

template <Format kFormat>
__device__ __forceinline__ uint32_t ToSixteenBits(float value) {
  return kFormat == Format::kBfloat16 ? ToBfloat16(value) : ToHalf(value);
}

// Calls `use` with the format as a compile-time constant.
template <typename Use>
void WithFormat(Format format, const Use& use) {
  switch (format) {
    case Format::kFloat32:
      return use(std::integral_constant<Format, Format::kFloat32>{});
    case Format::kBfloat16:
      return use(std::integral_constant<Format, Format::kBfloat16>{});
    case Format::kFloat16:
      return use(std::integral_constant<Format, Format::kFloat16>{});
    case Format::kInt8:
      return use(std::integral_constant<Format, Format::kInt8>{});
    case Format::kInt6:
      return use(std::integral_constant<Format, Format::kInt6>{});
    case Format::kInt4:
      return use(std::integral_constant<Format, Format::kInt4>{});
    case Format::kInt1:
      return use(std::integral_constant<Format, Format::kInt1>{});
  }
}

}  // namespace predictor::cuda
