// The bit packing of a group's integer codes. `steps` points at its first step, moved along to the first
// output wanted. A quad has one code in each byte of a lane.
//
// Each quad is made of up to three pieces, each a run of bits in the bytes of a step. As many quads as can be
// are one piece that starts at bit 0, and so take one instruction.
struct Piece {
  int step, shift, bits;
};

// Counting from the code's lowest bits. One of 0 bits ends the list.
PREDICTOR_INLINE constexpr Piece PieceOf(int bits, int quad, int index) {
  if (bits == 6) {  // three steps hold three quads, and their top bits a fourth
    const int first = quad / 4 * 3;
    if (quad % 4 == 3) return {first + index, 6, 2};
    return {first + quad % 4, 0, index ? 0 : 6};
  }
  if (bits == 5) {  // five steps hold five quads, and their top bits the others
    if (quad < 5 || index == 0) return {quad % 5, quad < 5 ? 0 : 5, index ? 0 : quad < 5 ? 5 : 3};
    return quad < 7 ? Piece{quad - 2, 5, index == 1 ? 2 : 0} : Piece{2 + index, 7, 1};
  }
  if (bits == 3) {  // three steps hold six quads, and their top bits the others
    if (quad < 6) return {quad / 2, quad % 2 * 3, index ? 0 : 3};
    return index == 0 ? Piece{quad - 6, 6, 2} : Piece{2, quad, index == 1 ? 1 : 0};
  }
  return {quad * bits / 8, quad * bits % 8, index ? 0 : bits};
}

PREDICTOR_INLINE constexpr uint32_t MaskOf(const Piece& piece, int at) {
  return 0x01010101U * ((1U << piece.bits) - 1) << at;
}

PREDICTOR_INLINE Words Shifted(Words bits, int left) { return left < 0 ? bits >> -left : bits << left; }

// `quad` must be known to the compiler for this to be quick.
template <int kBits>
PREDICTOR_INLINE Words LoadQuad(const uint8_t* steps, int quad) {
  Words codes{};
  PREDICTOR_UNROLL
  for (int index = 0, at = 0; index < 3; ++index) {
    const Piece piece = PieceOf(kBits, quad, index);
    if (!piece.bits) continue;
    codes |= Shifted(Load<Words>(steps + piece.step * kStepBytes), at - piece.shift) & MaskOf(piece, at);
    at += piece.bits;
  }
  return codes;
}

template <int kBits>
PREDICTOR_INLINE void StoreQuads(uint8_t* steps, const Words* quads) {
  Words packed[kBits] = {};
  PREDICTOR_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    PREDICTOR_UNROLL
    for (int index = 0, at = 0; index < 3; ++index) {
      const Piece piece = PieceOf(kBits, quad, index);
      if (!piece.bits) continue;
      packed[piece.step] |= Shifted(quads[quad] & MaskOf(piece, at), piece.shift - at);
      at += piece.bits;
    }
  }
  PREDICTOR_UNROLL
  for (int step = 0; step < kBits; ++step) Store(steps + step * kStepBytes, packed[step]);
}
