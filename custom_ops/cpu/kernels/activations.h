// One row's 32 activations, in the form that a weight format multiplies by.
struct FloatInputs {
  float values[kGroup];

  PREDICTOR_INLINE void Fill(const Floats* x, float*) { std::memcpy(values, x, sizeof(values)); }
};

struct Bf16Inputs {
  uint16_t values[kGroup];

  PREDICTOR_INLINE void Fill(const Floats* x, float*) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      Store(values + v * kLanes, __builtin_convertvector(RoundToBf16(x[v]) >> 16, Shorts));
    }
  }
};

template <Format kFormat>
using InputsFor = std::conditional_t<
    IsInteger(kFormat), IntegerInputs<LayoutOf(kFormat).LevelBits(), LayoutOf(kFormat).parts>,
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
  for (int group = 0; group < job.weight.groups; ++group, totals += parts) {
    Floats values[kGroupVectors];
    PREDICTOR_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      const int i = std::min(group * kGroup + v * kLanes, job.inputs);
      values[v] = LoadUpTo(x + i, job.inputs - i);
      if (job.norm.weight) values[v] = values[v] * factor * LoadUpTo(job.norm.weight + i, job.inputs - i);
    }
    prepared[static_cast<size_t>(group) * stride].Fill(values, totals);
  }
}
