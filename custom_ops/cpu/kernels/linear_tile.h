// The inner loop of the matrix product: kRows rows times kVectors vectors of one panel's outputs.
// Every output adds its inputs in index order, whatever the tile's shape.

// Where vector v of a tile lies in the panel. bfloat16 vectors come in twos, half a panel apart (compact.h).
template <Format kFormat>
constexpr int OutputOf(int first_output, int v) {
  return first_output + (kFormat == Format::kBfloat16 ? v / 2 * kLanes + v % 2 * (kPanel / 2) : v * kLanes);
}

// How many times a tile asks, for each step of weights that it reads a part of.
constexpr int StepLines(int vectors) { return std::max(kStepBytes / 64 * vectors / kPanelVectors, 1); }

constexpr int GroupLines(Format format, int vectors) { return Bits(format) * StepLines(vectors); }

template <int kRows, int kVectors, typename Weights>
PREDICTOR_INLINE void AddInput(Floats (&sums)[kRows][kVectors], const Weights& weights, const FloatInputs* x,
                               int input) {
  PREDICTOR_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats value = Splat<Floats>(x[r].values[input]);
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = AddProduct(sums[r][v], weights[v], value);
  }
}

// Adds inputs `input` and `input + 1`, given each output's two bfloat16 weights.
template <int kRows, int kVectors>
PREDICTOR_INLINE void AddPair(Floats (&sums)[kRows][kVectors], const Words* pairs, const FloatInputs* x,
                              int input) {
  PREDICTOR_UNROLL
  for (int half = 0; half < 2; ++half) {
    Floats weights[kVectors];
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = Floats(half ? pairs[v] & 0xffff0000 : pairs[v] << 16);
    AddInput(sums, weights, x, input + half);
  }
}

template <int kRows, int kVectors>
PREDICTOR_INLINE void AddPair(Floats (&sums)[kRows][kVectors], const Words* pairs, const Bf16Inputs* x,
                              int input) {
  PREDICTOR_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Words pair = SplatWord(x[r].values + input);
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = DotPairs(sums[r][v], pairs[v], pair);
  }
}

// With kKeeps, it also writes its part of the plain group to `kept`.
template <bool kKeeps, int kRows, int kVectors, typename Group, typename Inputs>
PREDICTOR_INLINE void AddBf16Group(Floats (&sums)[kRows][kVectors], const Group& group, int first_output,
                                   const Inputs* x, Prefetcher& ahead, uint8_t* kept) {
#pragma GCC unroll 1
  for (int unit = 0; unit < kUnits; ++unit) {
    PREDICTOR_UNROLL
    for (int step = 0; step < 2; ++step) {
      ahead.Lines(StepLines(kVectors));
      Words pairs[kVectors];
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; v += 2) {
        const int at = OutputOf<Format::kBfloat16>(first_output, v) * 4;
        const TwoWords both = group.Pairs(unit, step, at);
        if constexpr (kKeeps) StorePairs(kept, unit, step, at, both);
        pairs[v] = both.first;
        pairs[v + 1] = both.second;
      }
      AddPair(sums, pairs, x, 4 * unit + 2 * step);
    }
  }
}

template <Format kFormat, int kRows, int kVectors>
PREDICTOR_INLINE void AddGroup(Floats (&sums)[kRows][kVectors], const uint8_t* group, int first_output,
                               const FloatInputs* x, Prefetcher& ahead) {
  constexpr int kBytes = Bits(kFormat) / 8;
  const uint8_t* line = group + first_output * kBytes;
#pragma GCC unroll 1
  for (int pair = 0; pair < kGroup; pair += 2) {
    ahead.Lines(kBytes / 2 * StepLines(kVectors));
    PREDICTOR_UNROLL
    for (int half = 0; half < 2; ++half, line += kPanel * kBytes) {
      Floats weights[kVectors];
      PREDICTOR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const uint8_t* from = line + v * kLanes * kBytes;
        weights[v] = kFormat == Format::kFloat16 ? LoadHalves(from) : Load<Floats>(from);
      }
      AddInput(sums, weights, x, pair + half);
    }
  }
}

// `scales` is [parts][kPanel]. `levels` is the format's table, if it has one.
template <Format kFormat, int kRows, int kVectors>
PREDICTOR_INLINE void AddCodes(Floats (&sums)[kRows][kVectors], const uint8_t* steps, const float* scales,
                               const uint8_t* levels, const InputsFor<kFormat>* x, Prefetcher& ahead) {
  constexpr Layout kLayout = LayoutOf(kFormat);
  const auto load = [&](int quad, Words* codes) PREDICTOR_LAMBDA {
    if (quad * kLayout.bits % kQuads < kLayout.bits) ahead.Lines(StepLines(kVectors));
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      codes[v] = LoadQuad<kLayout.bits>(steps + v * sizeof(Words), quad);
      if constexpr (kLayout.HasTable()) codes[v] = LookUp(LoadTable(levels), codes[v]);
    }
  };
  PREDICTOR_UNROLL
  for (int part = 0; part < kLayout.parts; ++part) {
    Ints dots[kRows][kVectors];
    PartDots(x, part, load, dots);
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats own = Load<Floats>(scales + part * kPanel + v * kLanes);
      PREDICTOR_UNROLL
      for (int r = 0; r < kRows; ++r)
        sums[r][v] = MulAdd(ToFloats(dots[r][v]), x->kHasRowScale ? own : own * x[r].scale, sums[r][v]);
    }
  }
}

enum class Reading { kPlain, kCompact, kCompactAndKeep };

// What the tiles of one panel read.
struct PanelView {
  const uint8_t* weights;  // or codes
  int groups;
  const uint8_t* spill;  // if it is compact
  uint8_t* kept;
  const float* scales;    // if it is an integer one
  const uint8_t* levels;  // as 8-bit codes
};

// x is [groups][kRows], and out is [kRows][kPanel].
template <Format kFormat, Reading kReading, int kRows, int kVectors>
__attribute__((noinline)) void MultiplyTile(const PanelView& panel, int first_output,
                                            const InputsFor<kFormat>* x, Prefetcher& prefetcher, float* out) {
  if constexpr (kVectors == kPanelVectors) first_output = 0;  // known, so that offsets fold
  auto [group, groups, spill, kept, scales, levels] = panel;
  constexpr bool kIsCompact = kReading != Reading::kPlain, kKeeps = kReading == Reading::kCompactAndKeep;
  Floats sums[kRows][kVectors] = {};
  Prefetcher ahead = prefetcher;
  for (const auto* end = x + static_cast<size_t>(groups) * kRows; x != end; x += kRows) {
    if constexpr (kIsCompact) {
      // A spill lies far off, so it is asked for as soon as its group's first bytes have arrived.
      constexpr int kLead = 3;
      if (end - x > kLead * kRows && __builtin_expect(IsSpilled(group + kLead * kCompactBytes), 0)) {
        Prefetcher{reinterpret_cast<uintptr_t>(spill) + kLead * kSpillBytes, 64}.Lines(kSpillBytes / 64 + 1);
      }
      if (__builtin_expect(IsSpilled(group), 0)) {
        AddBf16Group<kKeeps>(sums, SpilledGroup{group, spill}, first_output, x, ahead, kept);
      } else {
        AddBf16Group<kKeeps>(sums, CompactGroup(group), first_output, x, ahead, kept);
      }
      spill += kSpillBytes;
      if constexpr (kKeeps) kept += kPlainBytes;
    } else if constexpr (kFormat == Format::kBfloat16) {
      AddBf16Group<false>(sums, PlainGroup{group}, first_output, x, ahead, nullptr);
    } else if constexpr (IsInteger(kFormat)) {
      AddCodes<kFormat>(sums, group + first_output * 4, scales + first_output, levels, x, ahead);
      scales += LayoutOf(kFormat).parts * kPanel;
    } else {
      AddGroup<kFormat>(sums, group, first_output, x, ahead);
    }
    group += kIsCompact ? kCompactBytes : CodeBytes(kFormat);
  }
  prefetcher = ahead;
  PREDICTOR_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (InputsFor<kFormat>::kHasRowScale) sums[r][v] *= x[r - kRows].scale;
      Store(out + r * kPanel + OutputOf<kFormat>(first_output, v), sums[r][v]);
    }
  }
}
