// The integer dot products of one group: kRows rows times kVectors vectors of outputs. They are exact, so the
// shape of a tile changes no bit. There is one function for each kind of instruction that does the work.

// Each instruction adds 4 products to a 32-bit lane.
template <int kBits, int kRows, int kVectors, typename Inputs, typename Codes>
PREDICTOR_INLINE void AddWideDots(Ints (&dots)[kRows][kVectors], const Inputs* x, const Codes& load) {
  PREDICTOR_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    Words codes[kVectors];
    load(quad, codes);
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words four = Splat<Words>(Load<uint32_t>(x[r].values + 4 * quad));
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[r][v] = InOrder(Dot(dots[r][v], codes[v], four));
    }
  }
}

// Each instruction gives 2 products in a 16-bit lane, where as many quads are summed as can't overflow.
template <int kBits, int kRows, int kVectors, typename Inputs, typename Codes>
PREDICTOR_INLINE void AddNarrowDots(Ints (&dots)[kRows][kVectors], const Inputs* x, const Codes& load) {
  constexpr int kRun = kBits <= 4 ? 8 : 2;  // 8 * 2 * 15 * 127 and 2 * 2 * 63 * 127; see MagnitudeInputs
  Halves narrow[kRows][kVectors] = {};
  PREDICTOR_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    Words codes[kVectors];
    load(quad, codes);
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Halves products = x[r].Times(codes[v], quad);
        narrow[r][v] = InOrder(quad % kRun ? narrow[r][v] + products : products);
        if (quad % kRun == kRun - 1) dots[r][v] = InOrder(dots[r][v] + AddHalves(narrow[r][v]));
      }
    }
  }
}
