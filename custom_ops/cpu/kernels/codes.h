// The bit packing of integer weights (common/weight_layout.h). `steps` points at a group's first step,
// moved along to the first output wanted. A quad has one code in each byte of a lane.
constexpr int kQuads = kGroup / 4;

// `quad` may count on into the later groups of a span.
template <int kBits>
PREDICTOR_INLINE Words LoadQuad(const uint8_t* steps, int quad) {
  if constexpr (kBits == 8) return Load<Words>(steps + quad * kStepBytes);
  if constexpr (kBits == 4) return Load<Words>(steps + quad / 2 * kStepBytes) >> (quad % 2 * 4) & 0x0f0f0f0f;
  if constexpr (kBits == 1) {
    const Words bits = Load<Words>(steps + quad / kQuads * kStepBytes);
    return (quad % kQuads ? bits >> (quad % kQuads - 1) : bits << 1) & 0x02020202;
  }
  const uint8_t* three = steps + quad / 4 * 3 * kStepBytes;
  if (quad % 4 < 3) return Load<Words>(three + quad % 4 * kStepBytes) & 0x3f3f3f3f;
  return (Load<Words>(three) >> 6 & 0x03030303) | (Load<Words>(three + kStepBytes) >> 4 & 0x0c0c0c0c) |
         (Load<Words>(three + 2 * kStepBytes) >> 2 & 0x30303030);
}

template <int kBits>
PREDICTOR_INLINE void StoreQuads(uint8_t* steps, const Words* quads) {
  for (int step = 0; step < kBits; ++step) {
    Words word = quads[step];
    if constexpr (kBits == 4) word = quads[2 * step] | quads[2 * step + 1] << 4;
    if constexpr (kBits == 6) {
      const Words* four = quads + step / 3 * 4;
      word = four[step % 3] | (four[3] >> (step % 3 * 2) & 0x03030303) << 6;
    }
    if constexpr (kBits == 1) {
      word >>= 1;
      for (int quad = 1; quad < kQuads; ++quad) word |= quads[quad] << (quad - 1);
    }
    Store(steps + step * kStepBytes, word);
  }
}
