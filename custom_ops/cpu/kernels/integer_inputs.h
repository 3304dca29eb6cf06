// One row's 32 activations, for integer weights whose products are summed in 32 bits.
template <int kBits>
constexpr bool kCentresCodes = kBits == 8 && !kHasUnsignedDot;

// A scale for each group, not each row: one outlier would otherwise flatten the rest of its row.
template <int kBits, int kParts, int kCentre>
struct IntegerInputs {
  static constexpr bool kHasRowScale = false;

  int8_t values[kGroup];
  float scale;
  int32_t biases[kParts];  // -kCentre * sum(values)

  // `totals` gets the sum of each part's rounded activations.
  PREDICTOR_INLINE void Fill(const Floats* x, float* totals, float) {
    Floats magnitudes = Abs(x[0]), poison = x[0] * 0.0f;
    PREDICTOR_UNROLL
    for (int v = 1; v < kGroupVectors; ++v) {
      magnitudes = Max(magnitudes, Abs(x[v]));
      poison += x[v] * 0.0f;
    }
    const float largest = FoldMax(magnitudes);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    Floats sums[kParts] = {};
    PREDICTOR_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      Store(values + v * kLanes, Narrow(RoundToInts(x[v] * inverse)));
      sums[v * kParts / kGroupVectors] += Round(x[v] * inverse);
    }
    // Rounding would hide a NaN or an infinity, so the scale carries it on.
    const bool is_finite = !Any(poison != poison);
    scale = is_finite ? largest / 127 : std::numeric_limits<float>::quiet_NaN();
    for (int part = 0; part < kParts; ++part) {
      const float sum = is_finite ? FoldSum(sums[part]) : 0;
      biases[part] = kCentresCodes<kBits> ? 0 : -static_cast<int32_t>(sum) * kCentre;
      totals[part] = sum * scale;
    }
  }
};
