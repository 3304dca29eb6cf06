// GGUF's Q8_0, Q4_0 and Q1_0 blocks, which fit int8, int4 and int1 unchanged.
//
// A row is a run of blocks, with no alignment. Each is a float16 scale, and then:
//   Q8_0   32 signed levels
//   Q4_0   32 codes of level + 8; byte i holds input i in its low nibble and input i + 16 in its high one
//   Q1_0   128 signs, lowest bit first; 1 is +scale and 0 is -scale
#pragma once

#include "common/qualifiers.h"
#include "common/weight_layout.h"

namespace predictor {

constexpr bool HasGgufBlocks(Format format) { return IsInteger(format) && format != Format::kInt6; }

constexpr int GgufBlockBytes(Format format) { return Span(format) * GroupBytes(format) / kPanel; }

constexpr size_t GgufRowBytes(Format format, int inputs) {
  return static_cast<size_t>(inputs / kGroup / Span(format)) * GgufBlockBytes(format);
}

// One group of one row.
template <Format kFormat>
class GgufGroup {
 public:
  PREDICTOR_ANYWHERE GgufGroup(const uint8_t* row, int group)
      : block_(row + static_cast<size_t>(group / Span(kFormat)) * GgufBlockBytes(kFormat)),
        codes_(block_ + 2 + group % Span(kFormat) * (kGroup / 8)) {}

  PREDICTOR_ANYWHERE uint16_t Scale() const { return static_cast<uint16_t>(block_[0] | block_[1] << 8); }

  // Of inputs 4 * quad on: a byte each, holding the level + 2^(bits-1).
  PREDICTOR_ANYWHERE uint32_t Quad(int quad) const {
    if constexpr (kFormat == Format::kInt8) {
      return Word(codes_ + 4 * quad) ^ 0x80808080;
    } else if constexpr (kFormat == Format::kInt4) {
      return Word(codes_ + quad % 4 * 4) >> (quad / 4 * 4) & 0x0f0f0f0f;
    } else {
      // The product moves bit i to bit 1 of byte i.
      return (codes_[quad / 2] >> (quad % 2 * 4) & 0xfU) * 0x00408102 & 0x02020202;
    }
  }

 private:
  static PREDICTOR_ANYWHERE uint32_t Word(const uint8_t* at) {
    return at[0] | at[1] << 8 | at[2] << 16 | static_cast<uint32_t>(at[3]) << 24;
  }

  const uint8_t *block_, *codes_;
};

}  // namespace predictor
