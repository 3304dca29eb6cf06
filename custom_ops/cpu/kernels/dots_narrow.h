// Integer dot products where an instruction gives the sum of 2 products in a 16-bit lane, as in AVX2.
//
// Widening each of those would double the multiplications. So a run of quads is summed in 16 bits, and the
// activations are rounded so that the sum fits. A "set" is the inputs of one such sum: the first two, or the
// last two, of each quad of the run. The instruction that widens the sum multiplies it by the set's own scale
// at no cost, so an outlier coarsens only its set, and the row's scale is needed only once, at the end.
template <int kBits, int kParts, int kCentre>
struct IntegerInputs {
  static constexpr int kRun = kBits == 8 || kParts == 2 ? 4 : 8, kRuns = kQuads / kRun;
  static constexpr bool kHasRowScale = true;

  int8_t values[kGroup];
  // A sum starts at -kCentre * sum(values), and may wrap around on its way: its end fits.
  uint16_t starts[kRuns][2];
  uint16_t multipliers[kRuns][2];  // of `scale`, from 1 to 2^14, so that four sets' sums fit 32 bits
  float scale;

  // `totals` gets the sum of each part's rounded activations. `largest` is the row's magnitude, or NaN.
  PREDICTOR_INLINE void Fill(const Floats* x, float* totals, float largest) {
    static_assert(kLanes == 8, "a vector is two quads");
    constexpr int kRunVectors = kRun / 2;
    constexpr float kMostTotal = 32767 / (kCentre ? kCentre : 15) - kRun;  // rounding may add a half to each
    constexpr float kUnit = std::max(2 * kRun / kMostTotal, 1.0f / 127) / 16380;
    scale = largest * kUnit;
    const float inverse = scale > 1e-35f ? 1 / scale : 0;
    PREDICTOR_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Floats total{}, most{}, sum{};
      PREDICTOR_UNROLL
      for (int v = run * kRunVectors; v < (run + 1) * kRunVectors; ++v) {
        total += Abs(x[v]);
        most = Max(most, Abs(x[v]));
        // The instruction's own sum saturates, so two 8-bit codes may meet no more than 128 together.
        if constexpr (kBits == 8) most = Max(most, Abs(x[v] + SwapLanes<1>(x[v])));
      }
      most = Max(most, SwapLanes<1>(most));
      // The finest that each lane's set allows.
      const Floats step =
          Max(SumOfSet(total) * (1 / kMostTotal), Max(most, SwapLanes<4>(most)) * (1.0f / 127));
      const Floats multiplier = Round(step * inverse + 0.51f), factor = inverse / multiplier;
      PREDICTOR_UNROLL
      for (int v = run * kRunVectors; v < (run + 1) * kRunVectors; ++v) {
        Store(values + v * kLanes, Narrow(RoundToInts(x[v] * factor)));
        sum += Round(x[v] * factor);
      }
      sum = SumOfSet(sum);
      const Floats of_sets = sum * multiplier;
      totals[run % kParts] = (run < kParts ? 0 : totals[0]) + (of_sets[0] + of_sets[2]) * scale;
      const Words start = Words(RoundToInts(sum)) * static_cast<uint32_t>(-kCentre);
      for (int set = 0; set < 2; ++set) {
        starts[run][set] = static_cast<uint16_t>(start[2 * set]);
        multipliers[run][set] = static_cast<uint16_t>(RoundToInts(multiplier)[2 * set]);
      }
    }
  }

  static PREDICTOR_INLINE Floats SumOfSet(Floats a) {
    a += SwapLanes<1>(a);
    return a + SwapLanes<4>(a);
  }
};

template <int kBits, int kParts, int kCentre, int kRows, int kVectors, typename Codes>
PREDICTOR_INLINE void PartDots(const IntegerInputs<kBits, kParts, kCentre>* x, int part, const Codes& load,
                               Ints (&dots)[kRows][kVectors]) {
  constexpr int kRun = IntegerInputs<kBits, kParts, kCentre>::kRun;
  Halves sums[kRows][kVectors] = {};
  PREDICTOR_UNROLL
  for (int at = 0, quad = part * kQuads / kParts; at < kQuads / kParts; ++at, ++quad) {
    const int run = quad / kRun;
    Words codes[kVectors];
    load(quad, codes);
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Halves before = quad % kRun ? sums[r][v]
                              : kCentre   ? Halves(SplatWord(x[r].starts[run]))
                                          : Halves{};
        sums[r][v] = InOrder(before + MultiplyBytes(codes[v], SplatWord(x[r].values + 4 * quad)));
      }
    }
    if (quad % kRun < kRun - 1) continue;
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Ints wide = MultiplyHalves(sums[r][v], Halves(SplatWord(x[r].multipliers[run])));
        dots[r][v] = at >= kRun ? Ints(Words(dots[r][v]) + Words(wide)) : wide;  // after a NaN, it may wrap
      }
    }
  }
}
