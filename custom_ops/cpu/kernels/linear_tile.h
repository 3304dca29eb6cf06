// The inner loop of the matrix product: kRows rows times kVectors vectors of one panel's outputs.
// Every output adds its inputs in index order, whatever the tile's shape.
constexpr int kPanelVectors = kPanel / kLanes;

// Asks for weights ahead of their use. A panel that takes n tiles moves it at 1/n of the speed of reading,
// so that the next panel arrives during all of this one's arithmetic.
struct Prefetcher {
  uintptr_t address;
  int stride;

  PREDICTOR_INLINE void Lines(int count) {
    PREDICTOR_UNROLL
    for (int line = 0; line < count; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      address += stride;
    }
  }
};

template <int kRows, int kVectors, typename Weights>
PREDICTOR_INLINE void AddInput(Floats (&sums)[kRows][kVectors], const Weights& weights, const FloatGroup* x,
                               int input) {
  PREDICTOR_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats value = Splat<Floats>(x[r].values[input]);
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = MulAdd(weights[v], value, sums[r][v]);
  }
}

template <Format kFormat, int kRows, int kVectors>
PREDICTOR_INLINE void AddBlock(Floats (&sums)[kRows][kVectors], const uint8_t* block, int first_output,
                               const FloatGroup* x, Prefetcher& ahead) {
  constexpr int kPairBytes = 2 * kPanel * Bits(kFormat) / 8;
  constexpr int kLaneBytes = kFormat == Format::kFloat16 ? 2 : 4;
  const uint8_t* pair = block + first_output * kLaneBytes;
#pragma GCC unroll 1
  for (int input = 0; input < kGroup; input += 2, pair += kPairBytes) {
    ahead.Lines(kPairBytes / 64);
    PREDICTOR_UNROLL
    for (int half = 0; half < 2; ++half) {
      Floats weights[kVectors];
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const uint8_t* from = pair + v * kLanes * kLaneBytes;
        if constexpr (kFormat == Format::kBfloat16) {
          weights[v] = Floats(half ? Load<Words>(from) & 0xffff0000 : Load<Words>(from) << 16);
        } else {
          from += half * kPairBytes / 2;
          weights[v] = kFormat == Format::kFloat16 ? LoadHalves(from) : Load<Floats>(from);
        }
      }
      AddInput(sums, weights, x, input + half);
    }
  }
}

template <Format kFormat, int kRows, int kVectors>
PREDICTOR_INLINE void AddBlock(Floats (&sums)[kRows][kVectors], const uint8_t* block, int first_output,
                               const Bf16Group* x, Prefetcher& ahead) {
  const uint8_t* step = block + first_output * 4;
#pragma GCC unroll 2
  for (int input = 0; input < kGroup; input += 2, step += kStepBytes) {
    ahead.Lines(kStepBytes / 64);
    Words weights[kVectors];
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = Load<Words>(step + v * sizeof(Words));
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words pair = Splat<Words>(Load<uint32_t>(x[r].values + input));
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = DotPairs(sums[r][v], weights[v], pair);
    }
  }
}

template <Format kFormat, int kRows, int kVectors>
PREDICTOR_INLINE void AddBlock(Floats (&sums)[kRows][kVectors], const uint8_t* block, int first_output,
                               const Int8Group* x, Prefetcher& ahead) {
  constexpr int kBits = Bits(kFormat);
  const uint8_t* steps = block + kScaleBytes + first_output * 4;
  Ints dots[kRows][kVectors];
  PREDICTOR_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) dots[r][v] = DotBegin<kBits>(x[r].bias);
  }
  PREDICTOR_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    if (quad < kBits) ahead.Lines(kStepBytes / 64);
    Words codes[kVectors];
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) codes[v] = LoadQuad<kBits>(steps + v * sizeof(Words), quad);
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words four = Splat<Words>(Load<uint32_t>(x[r].values + 4 * quad));
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[r][v] = Dot<kBits>(dots[r][v], codes[v], four);
    }
  }
  ahead.Lines(kScaleBytes / 64);
  PREDICTOR_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats scales = LoadHalves(block + (first_output + v * kLanes) * 2);
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r][v] = MulAdd(ToFloats(DotEnd<kBits>(dots[r][v], x[r].bias)), scales * x[r].scale, sums[r][v]);
    }
  }
}

// x is [blocks][kRows], and out is [kRows][kPanel].
template <Format kFormat, int kRows, int kVectors>
__attribute__((noinline)) void MultiplyTile(const uint8_t* panel, int blocks, int first_output,
                                            const GroupFor<kFormat>* x, Prefetcher& prefetcher, float* out) {
  Floats sums[kRows][kVectors] = {};
  Prefetcher ahead = prefetcher;
  for (int block = 0; block < blocks; ++block, panel += BlockBytes(kFormat), x += kRows) {
    AddBlock<kFormat>(sums, panel, first_output, x, ahead);
  }
  prefetcher = ahead;
  PREDICTOR_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(out + r * kPanel + first_output + v * kLanes, sums[r][v]);
  }
}
