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
//   int1      bit i, set for a negative weight
//   a table   the code, in word i / 4, as nibble i % 4 / 2 * 4 + i % 2 of the first value and two later
//             of the second; looked up, those are int8's bytes
//   others    the code's low 4 or 2 bits, and then any others, each as a plane. In one of n bits,
//             fragment i is in word i * n / 16 from bit i * n % 16
// Then come the scales and any offsets: [g][part of the step's inputs; one in int1][rows g and g + 8]. They
// are float16 as stored, or where they follow from several fields, already the product's bfloat16.
#pragma once

#include <cstring>

#include "common/weight_layout.h"
#include "cuda/numbers.h"

namespace predictor::cuda {

constexpr int kTileOutputs = 64, kStepInputs = 64, kTileStrips = 4, kFragments = 16;

// Q5_0 has offsets of 0, and so shares the kernels of Q5_1 and Q5_K.
constexpr bool HasOffsets(Format format) { return LayoutOf(format).HasOffsets() || format == Format::kQ5_0; }
constexpr bool HasStoredScales(Format format) { return !IsStoredOnly(format) || format == Format::kQ2_0; }

constexpr bool HaveSameStrips(Format a, Format b) {
  return HaveSameCodes(a, b) && HasOffsets(a) == HasOffsets(b) && HasStoredScales(a) == HasStoredScales(b);
}

constexpr int StepParts(Format format) {
  return !IsInteger(format) ? 0 : format == Format::kInt1 ? 1 : 2 * LayoutOf(format).parts;
}
constexpr int ScaleWords(Format format) { return StepParts(format) * (1 + HasOffsets(format)); }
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

// A format's table, as the kernels take it.
inline uint4 TableOf(Format format) {
  uint4 words;
  std::memcpy(&words, LevelsOf(LayoutOf(format).table).of_code, sizeof(words));
  return words;
}

// One lane's share of a strip.
template <Format kFormat>
struct Strip {
  static constexpr int kBits = Bits(kFormat), kParts = StepParts(kFormat), kScaleWords = ScaleWords(kFormat);
  static constexpr bool kHasTable = LayoutOf(kFormat).HasTable(), kHasOffsets = HasOffsets(kFormat);
  static constexpr bool kHasStoredScales = HasStoredScales(kFormat);

  uint32_t words[kBits];
  uint32_t scales[kScaleWords ? kScaleWords : 1];

  ON_DEVICE void Load(const uint8_t* strip, int lane) {
#pragma unroll
    for (int i = 0; i < kWide; i += 4) Read<4>(words + i, strip + Offset(i, lane));
    if constexpr (kBits > kWide) Read<kBits - kWide>(words + kWide, strip + Offset(kWide, lane));
    if constexpr (kScaleWords > 0) Read<kScaleWords>(scales, strip + ScalesOffset(lane));
  }

  ON_DEVICE void Store(uint8_t* strip, int lane) const {
#pragma unroll
    for (int i = 0; i < kBits; ++i) *reinterpret_cast<uint32_t*>(strip + Offset(i, lane)) = words[i];
#pragma unroll
    for (int i = 0; i < kScaleWords; ++i)
      if (i % 4 == lane % 4) reinterpret_cast<uint32_t*>(strip + ScalesOffset(lane))[i] = scales[i];
  }

  // All that a format is to the product: four A fragments for each 16 inputs. Integers become bfloat16.
  ON_DEVICE void Widen(uint32_t (&a)[kFragments], const uint4& table) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (kScaleWords == 0) {
        a[i] = words[i];
      } else if constexpr (kBits == 1) {
        a[i] = AsBits(Twice(0, i)) ^ (words[0] << (15 - i) & 0x80008000);
      } else if constexpr (kHasOffsets) {
        a[i] = AsBits(__hfma2(Levels(i, table), Twice(PartOf(i), i), Twice(kParts + PartOf(i), i)));
      } else {
        a[i] = AsBits(__hmul2_rn(Levels(i, table), Twice(PartOf(i), i)));
      }
    }
  }

  // The stored weight, unrounded.
  ON_DEVICE float Value(int i, int second, const uint4& table = {}) const {
    if constexpr (kBits == 32) {
      return __uint_as_float(words[2 * i + second]);
    } else if constexpr (kBits == 16) {
      return FromSixteenBits(kFormat == Format::kFloat16, words[i] >> 16 * second);
    } else if constexpr (kBits == 1) {
      return words[0] >> (i + 16 * second) & 1 ? -Scale(0, i) : Scale(0, i);
    } else {
      const float scaled =
          FromSixteenBits(false, AsBits(Levels(i, table)) >> 16 * second) * Scale(PartOf(i), i);
      if constexpr (kHasOffsets) return scaled + Scale(kParts + PartOf(i), i);
      return scaled;
    }
  }

  // Onto words that start as zeros. For an integer format, `value` is the code less 2^(bits-1).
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
      const int at = kHasTable ? 4 * (i % 4 / 2 * 4 + i % 2 + 2 * second) : i * kLow % 16 + 16 * second;
      words[i * kLow / 16] |= code % (1 << kLow) << at;
      if constexpr (kHigh > 0) words[kLow + i * kHigh / 16] |= code >> kLow << (i * kHigh % 16 + 16 * second);
    }
  }

 private:
  static constexpr int kWide = kBits / 4 * 4;                           // words that are read in fours
  static constexpr int kLow = kBits < 4 ? 2 : 4, kHigh = kBits - kLow;  // the bits of the two planes

  static ON_DEVICE int Offset(int word, int lane) {
    return 4 * (word / 4 * 4 * kLanes + lane * (word < kWide ? 4 : kBits - kWide) + word % 4);
  }
  static ON_DEVICE int ScalesOffset(int lane) { return 4 * (kLanes * kBits + lane / 4 * kScaleWords); }
  static ON_DEVICE int PartOf(int fragment) { return fragment * kParts / kFragments; }

  template <int kCount>
  static ON_DEVICE void Read(uint32_t* to, const uint8_t* from) {
    if constexpr (kCount >= 4) {
      const uint4 own = *reinterpret_cast<const uint4*>(from);
      to[0] = own.x, to[1] = own.y, to[2] = own.z, to[3] = own.w;
      if constexpr (kCount > 4) Read<kCount - 4>(to + 4, from + 16);
    } else if constexpr (kCount == 2) {
      const uint2 own = *reinterpret_cast<const uint2*>(from);
      to[0] = own.x, to[1] = own.y;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) to[i] = reinterpret_cast<const uint32_t*>(from)[i];
    }
  }

  // The scale or offset in this word for fragment i's output.
  ON_DEVICE float Scale(int word, int i) const {
    if constexpr (!kHasStoredScales) return FromSixteenBits(false, scales[word] >> i % 2 * 16);
    const float2 both = __half22float2(AsPair<__half2>(scales[word]));
    return i % 2 ? both.y : both.x;
  }

  ON_DEVICE __nv_bfloat162 Twice(int word, int i) const {
    const __nv_bfloat162 both = kHasStoredScales ? __floats2bfloat162_rn(Scale(word, 0), Scale(word, 1))
                                                 : AsPair<__nv_bfloat162>(scales[word]);
    return i % 2 ? __high2bfloat162(both) : __low2bfloat162(both);
  }

  // The table's bytes for the four low nibbles.
  static ON_DEVICE uint32_t LookUp(uint32_t codes, const uint4& table) {
    return __byte_perm(__byte_perm(table.x, table.y, codes & 0x7777),
                       __byte_perm(table.z, table.w, codes & 0x7777), MaskAndSet<0x4444, 0x3210>(codes >> 1));
  }

  // Seven bits under 0x4300 are the bfloat16 of 128 + their value, and with the eighth alone it is 256.
  ON_DEVICE __nv_bfloat162 Levels(int i, const uint4& table) const {
    constexpr uint32_t k128 = 0x43004300;
    uint32_t over, zero = k128 | 0x10001 << (kBits - 1);
    if constexpr (kBits == 8 || kHasTable) {
      const uint32_t four = kHasTable ? LookUp(words[i / 4] >> i % 4 / 2 * 16, table) : words[i * kBits / 16];
      const uint32_t word = four >> i % 2 * 8;
      over = MaskAndSet<0x007f007f, k128>(word), zero = MaskAndSet<0x00800080, k128>(word);
    } else {
      over = MaskAndSet<0x10001 * ((1 << kLow) - 1), k128>(words[i * kLow / 16] >> i * kLow % 16);
      if constexpr (kHigh > 0) {
        const uint32_t top = words[kLow + i * kHigh / 16];
        const int at = i * kHigh % 16;
        over |= (at < kLow ? top << (kLow - at) : top >> (at - kLow)) & 0x10001 * ((1 << kHigh) - 1) << kLow;
      }
    }
    return __hsub2_rn(AsPair<__nv_bfloat162>(over), AsPair<__nv_bfloat162>(zero));
  }
};

// As WithFormat, but with the first format that has the same strips.
template <typename Use>
void WithStrips(Format format, const Use& use) {
  WithFormat(format, [&](auto own) {
    use(std::integral_constant<Format, FirstAlike(decltype(own)::value, HaveSameStrips)>());
  });
}

}  // namespace predictor::cuda
