// One row's 32 activations, in the form that a weight format multiplies by.
struct FloatInputs {
  static constexpr bool kHasRowScale = false;

  float values[kGroup];

  PREDICTOR_INLINE void Fill(const Floats* x, float*, float) { std::memcpy(values, x, sizeof(values)); }
};

struct Bf16Inputs {
  static constexpr bool kHasRowScale = false;

  uint16_t values[kGroup];

  PREDICTOR_INLINE void Fill(const Floats* x, float*, float) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      Store(values + v * kLanes, __builtin_convertvector(RoundToBf16(x[v]) >> 16, Shorts));
    }
  }
};

template <Format kFormat>
using InputsFor = std::conditional_t<
    IsInteger(kFormat),
    IntegerInputs<LayoutOf(kFormat).LevelBits(), LayoutOf(kFormat).parts, LayoutOf(kFormat).Centre()>,
    std::conditional_t<kFormat == Format::kBfloat16 && kHasBf16Dot, Bf16Inputs, FloatInputs>>;

// What an RMSNorm multiplies these values by, before its weights.
PREDICTOR_INLINE float NormFactor(const float* x, int count, float epsilon) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = LoadUpTo(x + i, count - i);
    squares = MulAdd(values, values, squares);
  }
  return 1 / std::sqrt(FoldSum(squares) / count + epsilon);
}

// Normalises a row if the job asks for it, and writes group b of it to prepared[b * stride]. For integer
// weights, `totals` gets the sum of each part.
template <typename Inputs>
void PrepareRow(const LinearJob& job, int row, Inputs* prepared, int stride, float* totals) {
  const float* x = job.x + static_cast<size_t>(job.sources ? job.sources[row] : row) * job.inputs;
  const float factor = job.norm.weight ? NormFactor(x, job.inputs, job.norm.epsilon) : 1;
  const int parts = LayoutOf(job.weight.format).parts;
  const auto load = [&, inputs = job.inputs, weight = job.norm.weight](int at) PREDICTOR_LAMBDA {
    const int i = std::min(at, inputs);
    const Floats values = LoadUpTo(x + i, inputs - i);
    return weight ? values * factor * LoadUpTo(weight + i, inputs - i) : values;
  };
  Floats largest{}, poison{};  // rounding would hide a NaN or an infinity, so the scale carries it on
  for (int i = 0; Inputs::kHasRowScale && i < job.inputs; i += 2 * kLanes) {
    const Floats first = load(i), second = load(i + kLanes);
    largest = Max(largest, Max(Abs(first), Abs(second)));
    poison += first * 0.0f + second * 0.0f;
  }
  const float magnitude = FoldMax(largest) + FoldSum(poison);
  for (int group = 0; group < job.weight.groups; ++group, totals += parts) {
    Floats values[kGroupVectors];
    PREDICTOR_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) values[v] = load(group * kGroup + v * kLanes);
    prepared[static_cast<size_t>(group) * stride].Fill(values, totals, magnitude);
  }
}
