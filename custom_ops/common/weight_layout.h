// How a weight matrix [outputs, inputs] lies in the CPU's memory: [panel][group][bytes of one group].
//
// A panel is 32 outputs and a group is 32 of its inputs; both axes are padded with zeros. Inside a group,
// the 32 outputs are side by side, so that a vector lane is an output. No kernel ever adds lanes together,
// and the order of a sum is therefore the same however many rows share the pass.
//
//   float32, float16   [32 inputs][32 outputs]
//   bfloat16           [16 steps][32 outputs][2 inputs]
//   integer formats    [a step for each bit][32 outputs][4 bytes]; cpu/kernels/codes.h places the quads
//   int1               as cpu/kernels/sign_codes.h has it
//
// An integer panel begins with the fields that its scales come from, as stored: [span][field][32 outputs].
//
// On the CPU a bfloat16 matrix may be compact: the very same values in 12.1 bits each, which makes a pass a
// quarter quicker. A weight's high byte is its sign and most of its exponent, so few different ones occur in
// a group. A compact group is a sorted table of up to 16, each weight's low byte, and a 4-bit index. The rare
// group with more starts with 0xffff, and keeps half of its high bytes in a spill area after the last panel.
#pragma once

#include "common/formats.h"

namespace predictor {

constexpr int kPanel = 32;
constexpr int kStepBytes = kPanel * 4;

// Where a field lies among those of a span.
constexpr int HalfFieldAt(int index) { return 2 * kPanel * index; }
constexpr int ByteFieldAt(Format format, int index) {
  return HalfFieldAt(LayoutOf(format).HalfFields()) + kPanel * index;
}
constexpr int FieldBytes(Format format) { return ByteFieldAt(format, LayoutOf(format).ByteFields()); }

// Of a group: its weights or codes alone, and with its share of the fields.
constexpr int CodeBytes(Format format) { return Bits(format) * kStepBytes; }
constexpr int GroupBytes(Format format) { return CodeBytes(format) + FieldBytes(format) / Span(format); }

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
  int experts = 1;  // each has `panels`, after those of the one before

  int GroupStride() const { return is_compact ? kCompactBytes : GroupBytes(format); }
  size_t PanelBytes() const { return static_cast<size_t>(groups) * GroupStride(); }
  uint8_t* Panel(int panel) const { return data + panel * PanelBytes(); }
  uint8_t* Fields(int panel, int span) const {
    return Panel(panel) + static_cast<size_t>(span) * FieldBytes(format);
  }
  uint8_t* Codes(int panel, int group) const {
    return Fields(panel, groups / Span(format)) + static_cast<size_t>(group) * CodeBytes(format);
  }
  uint8_t* CompactGroup(int panel, int group) const {
    return Panel(panel) + static_cast<size_t>(group) * kCompactBytes;
  }
  uint8_t* Spill(int panel, int group) const {
    return Panel(experts * panels) + (static_cast<size_t>(panel) * groups + group) * kSpillBytes;
  }
};

}  // namespace predictor
