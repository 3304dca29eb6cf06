// Integer dot products where an instruction multiplies 2 outputs by 2 rows over 8 inputs, as in Arm's i8mm.
#include "cpu/kernels/integer_inputs.h"

// As in dots_wide.h. The dots are exact, so the odd row, which has no mate, gets the same bits from Dot.
template <int kBits, int kParts, int kCentre, int kRows, int kVectors, typename Codes>
PREDICTOR_INLINE void PartDots(const IntegerInputs<kBits, kParts, kCentre>* x, int part, const Codes& load,
                               Ints (&dots)[kRows][kVectors]) {
  // For two rows r and s, [r] is (r0 s0 r1 s1) and [s] is (r2 s2 r3 s3), by output.
  Ints sums[kRows][kVectors] = {};
  PREDICTOR_UNROLL
  for (int at = 0, quad = part * kQuads / kParts; at < kQuads / kParts; at += 2, quad += 2) {
    Words first[kVectors], second[kVectors];
    load(quad, first);
    load(quad + 1, second);
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const TwoWords outputs = InterleaveWords(first[v], second[v]);
      PREDICTOR_UNROLL
      for (int r = 0; r + 1 < kRows; r += 2) {
        const Words rows = LoadEights(x[r].values + 4 * quad, x[r + 1].values + 4 * quad);
        sums[r][v] = MatrixDot(sums[r][v], outputs.first, rows);
        sums[r + 1][v] = MatrixDot(sums[r + 1][v], outputs.second, rows);
      }
      if constexpr (kRows % 2) {
        const int8_t* odd = x[kRows - 1].values + 4 * quad;
        sums[kRows - 1][v] =
            Dot(Dot(sums[kRows - 1][v], first[v], SplatWord(odd)), second[v], SplatWord(odd + 4));
      }
    }
  }
  PREDICTOR_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    PREDICTOR_UNROLL
    for (int r = 0; r + 1 < kRows; r += 2) {
      const TwoWords rows = SeparateWords(Words(sums[r][v]), Words(sums[r + 1][v]));
      dots[r][v] = Ints(rows.first) + x[r].biases[part];
      dots[r + 1][v] = Ints(rows.second) + x[r + 1].biases[part];
    }
    if constexpr (kRows % 2) dots[kRows - 1][v] = sums[kRows - 1][v] + x[kRows - 1].biases[part];
  }
}
