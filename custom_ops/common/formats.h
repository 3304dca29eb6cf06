// The formats of a weight matrix, as in predictor/ops/formats.py.
//
// An integer weight is scale * level + offset. A "group" is 32 inputs of one output, and its weights share a
// scale and an offset, unless the format cuts it into two "parts". A "span" is the groups of one stored
// block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace predictor {

enum class Format {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,  // GGUF's Q8_0
  kInt6,
  kInt4,  // Q4_0
  kInt1,  // Q1_0
  // These only ever come from stored blocks.
  kQ2_0,
  kQ2_K,
  kQ3_K,
  kQ4_1,
  kQ4_K,
  kQ5_0,
  kQ5_1,
  kQ5_K,
  kQ6_K,
  kIq4Nl,
  kIq4Xs,
  kMxfp4,
  kUint4_32,  // AWQ's and GPTQ's
  kUint4_128,
};
constexpr Format kLastFormat = Format::kUint4_128;

constexpr int kGroup = 32;
constexpr int kQuads = kGroup / 4;  // a quad is the codes of 4 consecutive inputs

// How a span's fields give a weight from its code q. d and e are float16, and s and m are bytes of each part.
enum class Scaling {
  kNone,
  kScale,       // d * level
  kPower,       // 2^(s - 128) * level
  kSubScale,    // d * s * level
  kMinimum,     // d * q + e
  kZero,        // d * (q - z), with one byte z
  kSubMinimum,  // d * s * q - e * m
  kNibbles,     // the same, with s and m in one byte
};

// A level is the code less 2^(bits-1), or the code's entry in a table.
enum class Table { kNone, kIq4, kFp4 };

struct Layout {
  int bits;
  Scaling scaling = Scaling::kNone;
  int block_bytes = 0;  // of a stored span; 0 if no file has the format
  int span = 1, parts = 1;
  Table table = Table::kNone;

  constexpr bool HasOffsets() const { return scaling >= Scaling::kMinimum; }
  constexpr bool HasTable() const { return table != Table::kNone; }
  constexpr int LevelBits() const { return HasTable() ? 8 : bits; }

  // What the CPU takes off each code. Short codes' sums fit 16 bits as they are, and an offset can take the
  // rest.
  constexpr int Centre() const { return HasOffsets() && bits <= 4 ? 0 : 1 << (LevelBits() - 1); }

  constexpr int HalfFields() const {
    if (scaling == Scaling::kNone || scaling == Scaling::kPower) return 0;
    return HasOffsets() && scaling != Scaling::kZero ? 2 : 1;
  }

  constexpr int ByteFields() const {
    if (scaling == Scaling::kPower || scaling == Scaling::kZero) return 1;
    if (scaling == Scaling::kSubScale || scaling == Scaling::kNibbles) return span * parts;
    return scaling == Scaling::kSubMinimum ? 2 * span * parts : 0;
  }
};

constexpr Layout LayoutOf(Format format) {
  using F = Format;
  using S = Scaling;
  // clang-format off
  switch (format) {
    case F::kFloat32:   return {32};
    case F::kBfloat16:
    case F::kFloat16:   return {16};
    case F::kInt8:      return {8, S::kScale, 34};
    case F::kInt6:      return {6, S::kScale};
    case F::kInt4:      return {4, S::kScale, 18};
    case F::kInt1:      return {1, S::kScale, 18, 4};
    case F::kQ2_0:      return {2, S::kScale, 18, 2};
    case F::kQ2_K:      return {2, S::kNibbles, 84, 8, 2};
    case F::kQ3_K:      return {3, S::kSubScale, 110, 8, 2};
    case F::kQ4_1:      return {4, S::kMinimum, 20};
    case F::kQ4_K:      return {4, S::kSubMinimum, 144, 8};
    case F::kQ5_0:      return {5, S::kScale, 22};
    case F::kQ5_1:      return {5, S::kMinimum, 24};
    case F::kQ5_K:      return {5, S::kSubMinimum, 176, 8};
    case F::kQ6_K:      return {6, S::kSubScale, 210, 8, 2};
    case F::kIq4Nl:     return {4, S::kScale, 18, 1, 1, Table::kIq4};
    case F::kIq4Xs:     return {4, S::kSubScale, 136, 8, 1, Table::kIq4};
    case F::kMxfp4:     return {4, S::kPower, 17, 1, 1, Table::kFp4};
    case F::kUint4_32:  return {4, S::kZero, 19};
    case F::kUint4_128: return {4, S::kZero, 67, 4};
  }
  // clang-format on
  return {};
}

constexpr bool IsInteger(Format format) { return format >= Format::kInt8; }
constexpr bool IsStoredOnly(Format format) { return format > Format::kInt1; }
constexpr int Bits(Format format) { return LayoutOf(format).bits; }
constexpr int Span(Format format) { return LayoutOf(format).span; }

constexpr size_t StoredRowBytes(Format format, int inputs) {
  return static_cast<size_t>(inputs / kGroup / Span(format)) * LayoutOf(format).block_bytes;
}

struct alignas(16) Levels {
  int8_t of_code[16];
};

constexpr Levels LevelsOf(Table table) {
  if (table == Table::kFp4) return {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
  return {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// Calls visit(std::integral_constant<Format, format>).
template <Format kFirst = Format::kFloat32, typename Visit>
void WithFormat(Format format, const Visit& visit) {
  if (format == kFirst) return visit(std::integral_constant<Format, kFirst>());
  if constexpr (kFirst != kLastFormat) WithFormat<Format(static_cast<int>(kFirst) + 1)>(format, visit);
}

constexpr bool HaveSameCodes(Format a, Format b) {
  const Layout first = LayoutOf(a), second = LayoutOf(b);
  return first.bits == second.bits && first.parts == second.parts && first.HasTable() == second.HasTable() &&
         first.Centre() == second.Centre();
}

// The first format that `are_alike` can't tell from this one. They share their kernels.
template <typename AreAlike>
constexpr Format FirstAlike(Format format, AreAlike are_alike) {
  Format first = Format::kInt8;
  while (first < format && !are_alike(first, format)) first = Format(static_cast<int>(first) + 1);
  return IsInteger(format) ? first : format;
}

}  // namespace predictor
