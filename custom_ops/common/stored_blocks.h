// The blocks that files store, and the scales that their fields give. A row is a run of blocks, with no
// alignment.
//
// Both devices include this inside their own namespace, where Words, Ints and Floats are one output's number
// on a GPU and a vector of outputs' on the CPU. It needs ToFloats, AsFloats and PREDICTOR_INLINE too.

// `word(at)` gives the four bytes from that one on.
template <Format kFormat, typename Reader>
class StoredBlock {
 public:
  PREDICTOR_INLINE explicit StoredBlock(const Reader& word) : word_(word) {}

  // The bits of d, or of e.
  PREDICTOR_INLINE Words HalfField(int index) const {
    const int first = Is(F::kQ2_K) ? 80 : Is(F::kQ3_K) ? 108 : Is(F::kQ6_K) ? 208 : 0;
    return (word_(first + 2 * index) & 0xffff) ^ (Is(F::kQ2_0) ? 0x8000 : 0);
  }

  // In the low byte: s of part `index`, or with both s and m, one of those of part `index / 2`.
  PREDICTOR_INLINE Words ByteField(int index) const {
    if constexpr (Is(F::kQ3_K)) {
      return (Field(96 + index % 8, index / 8 * 4, 4) | Field(104 + index % 4, index / 4 * 2, 2) << 4) - 32;
    } else if constexpr (Is(F::kIq4Xs)) {
      return (Field(4, 4 * index, 4) | Field(2, 2 * index, 2) << 4) - 32;
    } else if constexpr (Is(F::kQ4_K) || Is(F::kQ5_K)) {
      const int part = index / 2, is_minimum = index % 2, own = 4 + 4 * is_minimum + part % 4;
      return part < 4 ? Field(own, 0, 6) : Field(8 + part, 4 * is_minimum, 4) | Field(own, 6, 2) << 4;
    } else {
      return word_(Is(F::kQ6_K) ? 192 + index : LayoutOf(kFormat).scaling == Scaling::kZero ? 2 : index);
    }
  }

  // A code in each byte. Those of int1 are 0 and 2.
  PREDICTOR_INLINE Words Quad(int group, int quad) const {
    const int at = 4 * quad;
    if constexpr (Is(F::kInt8)) {
      return word_(2 + at) ^ 0x80808080;
    } else if constexpr (Is(F::kInt1)) {
      return FourBits(2 + 4 * group, quad) << 1;
    } else if constexpr (Is(F::kQ2_0)) {  // d * (q - 1) is -d * ((3 - q) - 2)
      const Words four = Field(2 + 8 * group + quad, 0, 8), two = four | four << 12;
      return ~(two | two << 6) & 0x03030303;
    } else if constexpr (Is(F::kQ2_K)) {
      return Plane(16 + group / 4 * 32 + at, group % 4 * 2, 2);
    } else if constexpr (Is(F::kQ3_K)) {
      return Plane(32 + group / 4 * 32 + at, group % 4 * 2, 2) | Plane(at, group, 1) << 2;
    } else if constexpr (Is(F::kQ4_K)) {
      return Plane(16 + group / 2 * 32 + at, group % 2 * 4, 4);
    } else if constexpr (Is(F::kQ5_K)) {
      return Plane(48 + group / 2 * 32 + at, group % 2 * 4, 4) | Plane(16 + at, group, 1) << 4;
    } else if constexpr (Is(F::kQ6_K)) {
      return Plane(group / 4 * 64 + group % 2 * 32 + at, group / 2 % 2 * 4, 4) |
             Plane(128 + group / 4 * 32 + at, group % 4 * 2, 2) << 4;
    } else {  // the block ends with 16 bytes for each group; byte i has input i, and above it input i + 16
      constexpr int kFirst = LayoutOf(kFormat).block_bytes - 16 * Span(kFormat);
      const Words low = Plane(kFirst + 16 * group + at % 16, quad / 4 * 4, 4);
      if constexpr (Bits(kFormat) == 5) return low | FourBits(kFirst - 4, quad) << 4;
      return low;
    }
  }

 private:
  using F = Format;
  static constexpr bool Is(Format format) { return format == kFormat; }

  PREDICTOR_INLINE Words Field(int at, int shift, int bits) const {
    return word_(at) >> shift & ((1U << bits) - 1);
  }
  PREDICTOR_INLINE Words Plane(int at, int shift, int bits) const {
    return word_(at) >> shift & 0x01010101U * ((1U << bits) - 1);
  }
  // From a word with a bit for each input. The product moves bit i to byte i.
  PREDICTOR_INLINE Words FourBits(int at, int quad) const {
    return Field(at, 4 * quad, 4) * 0x00204081 & 0x01010101;
  }

  const Reader& word_;
};

struct Affine {
  Floats scale, offset;
};

// Of one part of a span, whose weights are then scale * (q - centre) + offset. A format without offsets has
// scale * level. `byte(index)` gives a field with its sign extended. Each product here is exact.
template <Format kFormat, typename Byte>
PREDICTOR_INLINE Affine AffineOf(Floats d, Floats e, const Byte& byte, int part, float centre) {
  constexpr Scaling kScaling = LayoutOf(kFormat).scaling;
  Affine own{d, e};
  if constexpr (kScaling == Scaling::kPower) {  // the two powers that float32 has no normal number for are 0
    const Words power = Words(byte(0)) & 0xff;
    own.scale = AsFloats((power ? power - 1 : power) << 23);
  } else if constexpr (kScaling == Scaling::kSubScale) {
    own.scale = d * ToFloats(byte(part));
  } else if constexpr (kScaling == Scaling::kZero) {
    own.offset = -d * ToFloats(byte(0));
  } else if constexpr (kScaling == Scaling::kSubMinimum) {
    own = {d * ToFloats(byte(2 * part)), -e * ToFloats(byte(2 * part + 1))};
  } else if constexpr (kScaling == Scaling::kNibbles) {
    own = {d * ToFloats(byte(part) & 15), -e * ToFloats(byte(part) >> 4 & 15)};
  }
  own.offset += own.scale * centre;
  return own;
}
