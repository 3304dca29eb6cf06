// How a weight matrix [outputs, inputs] lies in the CPU's memory: [panel][group][bytes of one group].
//
// A panel is 32 outputs and a group is 32 of its inputs; both axes are padded with zeros. Inside a group,
// the 32 outputs are side by side, so that a vector lane is an output. No kernel ever adds lanes together,
// and the order of a sum is therefore the same however many rows share the pass.
//
//   float32, float16   [32 inputs][32 outputs]
//   bfloat16           [16 steps][32 outputs][2 inputs]
//   integer formats    32 float16 scales, then [steps][32 outputs][4 bytes]
//
// An integer weight is scale * (code - 2^(bits-1)). A "quad" is the codes of 4 consecutive inputs.
//   int8   step s is quad s
//   int4   step s holds quad 2s in its low nibbles and quad 2s+1 in its high ones
//   int6   steps 3s..3s+2 hold quads 4s..4s+2 in their low 6 bits; their top 2 bits make up quad 4s+3
//   int1   one step, with quad q in bit q of its bytes. A bit stands for the code 0 or 2: -scale or +scale
// In int1 a "span" of 4 groups shares its scales, which come first; in other formats a span is one group.
// The groups are those of GGUF's Q8_0, Q4_0 and Q1_0, whose values fit unchanged.
//
// On the CPU a bfloat16 matrix may be compact: the very same values in 12.1 bits each, which makes a pass a
// quarter quicker. A weight's high byte is its sign and most of its exponent, so few different ones occur in
// a group. A compact group is a sorted table of up to 16, each weight's low byte, and a 4-bit index. The rare
// group with more starts with 0xffff, and keeps half of its high bytes in a spill area after the last panel.
#pragma once

#include <cstddef>
#include <cstdint>

namespace predictor {

enum class Format { kFloat32, kBfloat16, kFloat16, kInt8, kInt6, kInt4, kInt1 };

constexpr int kPanel = 32;
constexpr int kGroup = 32;
constexpr int kScaleBytes = kPanel * 2;
constexpr int kStepBytes = kPanel * 4;

constexpr bool IsInteger(Format format) { return format >= Format::kInt8; }

constexpr int Bits(Format format) {
  if (format == Format::kFloat32) return 32;
  if (!IsInteger(format)) return 16;
  return format == Format::kInt8 ? 8 : format == Format::kInt6 ? 6 : format == Format::kInt4 ? 4 : 1;
}

constexpr int Span(Format format) { return format == Format::kInt1 ? 4 : 1; }

constexpr int GroupBytes(Format format) {
  return kPanel * kGroup * Bits(format) / 8 + (IsInteger(format) ? kScaleBytes / Span(format) : 0);
}

// Where a group's scales and its weights start in a panel that is not compact.
constexpr size_t ScalesAt(Format format, int group) {
  return static_cast<size_t>(group - group % Span(format)) * GroupBytes(format);
}

constexpr size_t WeightsAt(Format format, int group) {
  return ScalesAt(format, group) + (IsInteger(format) ? kScaleBytes : 0) + group % Span(format) * kStepBytes;
}

template <typename T>
constexpr T CeilDiv(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, int multiple) {
  return CeilDiv(value, multiple) * multiple;
}

constexpr int kTableBytes = 16;
constexpr int kSpillBytes = kPanel * kGroup / 2;
constexpr int kCompactBytes = kTableBytes + 3 * kSpillBytes;

struct Matrix {
  uint8_t* data;
  Format format;
  int panels;
  int groups;
  bool is_compact = false;

  int GroupStride() const { return is_compact ? kCompactBytes : GroupBytes(format); }
  size_t PanelBytes() const { return static_cast<size_t>(groups) * GroupStride(); }
  uint8_t* Panel(int panel) const { return data + panel * PanelBytes(); }
  uint8_t* Spill(int panel, int group) const {
    return Panel(panels) + (static_cast<size_t>(panel) * groups + group) * kSpillBytes;
  }
};

}  // namespace predictor
