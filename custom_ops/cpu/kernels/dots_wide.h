// Integer dot products where an instruction adds 4 products to a 32-bit lane.
#include "cpu/kernels/integer_inputs.h"

// `load(quad, codes)` gives a quad's codes for each vector of outputs. The dots are exact, so the shape of a
// tile changes no bit.
template <int kBits, int kParts, int kCentre, int kRows, int kVectors, typename Codes>
PREDICTOR_INLINE void PartDots(const IntegerInputs<kBits, kParts, kCentre>* x, int part, const Codes& load,
                               Ints (&dots)[kRows][kVectors]) {
  PREDICTOR_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) dots[r][v] = Splat<Ints>(x[r].biases[part]);
  }
  PREDICTOR_UNROLL
  for (int at = 0, quad = part * kQuads / kParts; at < kQuads / kParts; ++at, ++quad) {
    Words codes[kVectors];
    load(quad, codes);
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words four = SplatWord(x[r].values + 4 * quad);
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v)
        dots[r][v] = InOrder(Dot(dots[r][v], kCentresCodes<kBits> ? codes[v] ^ 0x80808080 : codes[v], four));
    }
  }
}
