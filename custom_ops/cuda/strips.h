// Weights on the GPU: [tile of 64 outputs][step of 64 inputs][strip of 16 outputs][StripBytes], padded with
// zeros. A Matrix counts panels and groups as on the CPU, with the padding.
//
// A strip is the tensor cores' A for four products along k, so each lane holds 16 "fragments" of two inputs.
// A panel's 32 outputs make two strips: A's rows g and g + 8 are outputs g and g + 16 of the first, and g + 8
// and g + 24 of the second. In a gated matrix a lane therefore has a gate and its up.
//
// A lane has one word for each bit of the format. They lie as [4 words][lane][word], and any that are left as
// [lane][word], so each load of a warp is one run. A fragment's two values are 16 bits apart in a word:
//   16 bits   fragment i is word i; in float32, words 2i and 2i + 1
//   int8      the level, in word i / 2 from bit i % 2 * 8
//   int4      the level + 8, in word i / 4 from bit i % 4 * 4
//   int6      the level + 32: its low bits as in int4, and its top two in word 4 + i / 8 from bit i % 8 * 2
//   int1      bit i, set for a negative weight
// Then come the float16 scales, as the file has them: [g][group of 32 inputs; one in int1][rows g and g + 8].
#pragma once

#include <type_traits>

#include "common/weight_layout.h"
#include "cuda/numbers.h"

namespace predictor::cuda {

constexpr int kTileOutputs = 64, kStepInputs = 64, kTileStrips = 4, kFragments = 16;

constexpr int ScaleWords(Format format) { return !IsInteger(format) ? 0 : format == Format::kInt1 ? 1 : 2; }
constexpr int StripBytes(Format format) { return 4 * (kLanes * Bits(format) + 8 * ScaleWords(format)); }

// The product's loop takes this many steps at once, at most, so the inputs are padded to a multiple.
constexpr int UnitSteps(Format format) { return Bits(format) > 4 ? 2 : 4; }

constexpr int Tiles(const Matrix& matrix) { return matrix.panels * kPanel / kTileOutputs; }
constexpr int Steps(const Matrix& matrix) { return matrix.groups * kGroup / kStepInputs; }

// Strips are numbered through the matrix, four to a tile.
ON_DEVICE uint8_t* StripAt(const Matrix& matrix, Format format, int strip, int step) {
  const size_t run = static_cast<size_t>(strip / kTileStrips) * Steps(matrix) + step;
  return matrix.data + (run * kTileStrips + strip % kTileStrips) * StripBytes(format);
}

// The output of a lane's even fragments (`half` 0) or odd ones, and a fragment's first input in the step.
ON_DEVICE int OutputOf(int strip, int lane, int half) {
  return strip / 2 * kPanel + strip % 2 * 8 + lane / 4 + 16 * half;
}
ON_DEVICE int InputOf(int lane, int fragment) { return fragment / 2 * 8 + lane % 4 * 2; }

// One lane's share of a strip.
template <Format kFormat>
struct Strip {
  static constexpr int kBits = Bits(kFormat), kScaleWords = ScaleWords(kFormat), kWide = kBits / 4 * 4;

  uint32_t words[kBits];
  uint32_t scales[2];

  ON_DEVICE void Load(const uint8_t* strip, int lane) {
#pragma unroll
    for (int i = 0; i < kWide; i += 4) Read<4>(words + i, strip + Offset(i, lane));
    if constexpr (kBits > kWide) Read<kBits - kWide>(words + kWide, strip + Offset(kWide, lane));
    if constexpr (kScaleWords > 0) Read<kScaleWords>(scales, strip + ScalesOffset(lane));
  }

  ON_DEVICE void Store(uint8_t* strip, int lane) const {
#pragma unroll
    for (int i = 0; i < kBits; ++i) *reinterpret_cast<uint32_t*>(strip + Offset(i, lane)) = words[i];
    if constexpr (kScaleWords > 0) {
      const int group = lane % 4;
      if (group < kScaleWords)
        reinterpret_cast<uint32_t*>(strip + ScalesOffset(lane))[group] = group ? scales[1] : scales[0];
    }
  }

  // All that a format is to the product: four A fragments for each 16 inputs. Integers become bfloat16.
  ON_DEVICE void Widen(uint32_t (&a)[kFragments]) const {
    using Pair = __nv_bfloat162;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (kScaleWords == 0) {
        a[i] = words[i];
      } else {
        const Pair both = __floats2bfloat162_rn(Scale(i / 2 * 2), Scale(i / 2 * 2 + 1));
        const Pair scale = i % 2 ? __high2bfloat162(both) : __low2bfloat162(both);
        if constexpr (kBits == 1) {
          a[i] = AsBits(scale) ^ (words[0] << (15 - i) & 0x80008000);
        } else {
          a[i] = AsBits(__hmul2_rn(Levels(i), scale));
        }
      }
    }
  }

  // The stored weight, unrounded.
  ON_DEVICE float Value(int i, int second) const {
    if constexpr (kBits == 32) {
      return __uint_as_float(words[2 * i + second]);
    } else if constexpr (kBits == 16) {
      return FromSixteenBits(kFormat == Format::kFloat16, words[i] >> 16 * second);
    } else if constexpr (kBits == 1) {
      return words[0] >> (i + 16 * second) & 1 ? -Scale(i) : Scale(i);
    } else {
      return FromSixteenBits(false, AsBits(Levels(i)) >> 16 * second) * Scale(i);
    }
  }

  // Onto words that start as zeros. For an integer format, `value` is the level.
  ON_DEVICE void Set(int i, int second, float value) {
    if constexpr (kBits == 32) {
      words[2 * i + second] = __float_as_uint(value);
    } else if constexpr (kBits == 16) {
      words[i] |= uint32_t{ToSixteenBits(kFormat == Format::kFloat16, value)} << 16 * second;
    } else if constexpr (kBits == 8) {
      words[i / 2] |= (__float2int_rn(value) & 0xffU) << (i % 2 * 8 + 16 * second);
    } else if constexpr (kBits == 1) {
      words[0] |= uint32_t{value < 0} << (i + 16 * second);
    } else {
      const uint32_t code = __float2int_rn(value) + (1 << (kBits - 1));
      words[i / 4] |= (code & 15) << (i % 4 * 4 + 16 * second);
      if constexpr (kBits == 6) words[4 + i / 8] |= code >> 4 << (i % 8 * 2 + 16 * second);
    }
  }

 private:
  static ON_DEVICE int Offset(int word, int lane) {
    return 4 * (word / 4 * 4 * kLanes + lane * (word < kWide ? 4 : kBits - kWide) + word % 4);
  }
  static ON_DEVICE int ScalesOffset(int lane) { return 4 * (kLanes * kBits + lane / 4 * kScaleWords); }

  template <int kCount>
  static ON_DEVICE void Read(uint32_t* to, const uint8_t* from) {
    if constexpr (kCount == 4) {
      const uint4 own = *reinterpret_cast<const uint4*>(from);
      to[0] = own.x, to[1] = own.y, to[2] = own.z, to[3] = own.w;
    } else if constexpr (kCount == 2) {
      const uint2 own = *reinterpret_cast<const uint2*>(from);
      to[0] = own.x, to[1] = own.y;
    } else {
      to[0] = *reinterpret_cast<const uint32_t*>(from);
    }
  }

  ON_DEVICE float Scale(int i) const {
    const float2 both = __half22float2(AsPair<__half2>(scales[i / 8 % kScaleWords]));
    return i % 2 ? both.y : both.x;
  }

  // Seven bits under 0x4300 are the bfloat16 of 128 + their value, and with the eighth alone it is 256.
  ON_DEVICE __nv_bfloat162 Levels(int i) const {
    constexpr uint32_t k128 = 0x43004300;
    uint32_t over, zero = k128 | 0x10001 << (kBits - 1);
    if constexpr (kBits == 8) {
      const uint32_t word = words[i / 2] >> i % 2 * 8;
      over = MaskAndSet<0x007f007f, k128>(word), zero = MaskAndSet<0x00800080, k128>(word);
    } else {
      over = MaskAndSet<0x000f000f, k128>(words[i / 4] >> i % 4 * 4);
      if constexpr (kBits == 6) {
        const uint32_t top = words[4 + i / 8];
        over |= (i % 8 < 2 ? top << (4 - i % 8 * 2) : top >> (i % 8 * 2 - 4)) & 0x00300030;
      }
    }
    return __hsub2_rn(AsPair<__nv_bfloat162>(over), AsPair<__nv_bfloat162>(zero));
  }
};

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
