// Plain rows to packed groups, quantizing on the way.

// One group of the source, transposed so that a lane is an output.
class SourceGroup {
 public:
  SourceGroup(const PackJob& job, int panel, int group) : format_(job.source_format) {
    const int width = Bits(format_) / 8, count = std::min(kGroup, job.inputs - group * kGroup);
    for (int output = 0; output < kPanel; output += kLanes) {
      const uint8_t* rows[kLanes];
      uint8_t padded[kLanes][kGroup * 4];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = panel * kPanel + output + lane;
        const size_t first = static_cast<size_t>(row) * job.inputs + group * kGroup;
        rows[lane] = static_cast<const uint8_t*>(job.source) + (row < job.rows ? first * width : 0);
        Prefetcher{reinterpret_cast<uintptr_t>(rows[lane]) + 256, 64}.Lines(1);
        if (row < job.rows && count == kGroup) continue;
        std::memset(padded[lane], 0, sizeof(padded[lane]));
        std::memcpy(padded[lane], rows[lane], row < job.rows ? count * width : 0);
        rows[lane] = padded[lane];
      }
      for (int word = 0; word < kGroup * width / 4; word += kLanes) {
        Words square[kLanes];
        PREDICTOR_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = Load<Words>(rows[i] + 4 * word);
        Transpose(square);
        PREDICTOR_UNROLL
        for (int i = 0; i < kLanes; ++i) Store(words_[word + i] + output, square[i]);
      }
    }
  }

  // Each input's weights, for the vector of outputs that starts at `output`.
  PREDICTOR_INLINE void Read(int output, Floats (&weights)[kGroup]) const {
    if (format_ == Format::kFloat32) {
      for (int i = 0; i < kGroup; ++i) weights[i] = Load<Floats>(words_[i] + output);
      return;
    }
    for (int i = 0; i < kGroup; i += 2) {
      const Words pairs = Load<Words>(words_[i / 2] + output);
      if (format_ == Format::kBfloat16) {
        weights[i] = Floats(pairs << 16);
        weights[i + 1] = Floats(pairs & 0xffff0000);
      } else {
        const Shorts low = __builtin_convertvector(pairs, Shorts),
                     high = __builtin_convertvector(pairs >> 16, Shorts);
        weights[i] = LoadHalves(&low);
        weights[i + 1] = LoadHalves(&high);
      }
    }
  }

 private:
  alignas(64) uint32_t words_[kGroup][kPanel];  // each is one input, or two of 16 bits
  Format format_;
};

PREDICTOR_INLINE Floats Reciprocal(Floats a) { return Abs(a) > 1e-30f ? 1.0f / a : Floats{}; }

// The scale of each lane's group. The largest weight is tried at several places around the lowest level;
// each try's rounding gets its least-squares scale, and the one with the least error wins. At 4 bits that
// clips the largest weights, which matter most, and raised a model's KL divergence by 40%; so they are kept
// exact.
template <int kBits>
Floats ChooseScales(const Floats* weights) {
  constexpr float kHalf = 1 << (kBits - 1);
  constexpr float kOffsets[] = {0.0f, -0.25f, 0.25f, -0.5f, 0.5f, -0.75f, 0.75f, -1.0f};
  Floats largest{};
  for (int i = 0; i < kGroup; ++i) largest = Abs(weights[i]) > Abs(largest) ? weights[i] : largest;
  if constexpr (kBits == 4) return largest / -kHalf;
  Floats best_scale{}, best_error = Splat<Floats>(kInfinity);
  constexpr int kTogether = 4;  // so that their sums hide each other's latency
  for (const float* offsets = kOffsets; offsets != std::end(kOffsets); offsets += kTogether) {
    Floats inverses[kTogether], scales[kTogether], levels[kGroup][kTogether];
    Floats crosses[kTogether] = {}, squares[kTogether] = {}, errors[kTogether] = {};
    for (int t = 0; t < kTogether; ++t) inverses[t] = -(kHalf + offsets[t]) * Reciprocal(largest);
    for (int i = 0; i < kGroup; ++i) {
      PREDICTOR_UNROLL
      for (int t = 0; t < kTogether; ++t) {
        const Floats level = levels[i][t] = Round(Clamp(weights[i] * inverses[t], -kHalf, kHalf - 1));
        crosses[t] = MulAdd(weights[i], level, crosses[t]);
        squares[t] = MulAdd(level, level, squares[t]);
      }
    }
    PREDICTOR_UNROLL
    for (int t = 0; t < kTogether; ++t) scales[t] = crosses[t] * Reciprocal(squares[t]);
    for (int i = 0; i < kGroup; ++i) {
      PREDICTOR_UNROLL
      for (int t = 0; t < kTogether; ++t) {
        const Floats miss = MulAdd(-scales[t], levels[i][t], weights[i]);
        errors[t] = MulAdd(miss, miss, errors[t]);
      }
    }
    PREDICTOR_UNROLL
    for (int t = 0; t < kTogether; ++t) {
      best_scale = errors[t] >= best_error ? best_scale : scales[t];
      best_error = errors[t] >= best_error ? best_error : errors[t];
    }
  }
  return best_scale;
}

// Writes one vector of outputs, starting at `output`, of one group.
template <Format kFormat>
void WriteOutputs(const Floats* weights, uint8_t* scales, uint8_t* group, int output) {
  if constexpr (IsInteger(kFormat)) {
    constexpr int kBits = Bits(kFormat), kHalf = 1 << (kBits - 1);
    StoreHalves(scales + output * 2, Clamp(ChooseScales<kBits>(weights), -kLargestHalf, kLargestHalf));
    const Floats inverse = Reciprocal(LoadHalves(scales + output * 2));
    Words quads[kQuads] = {};
    PREDICTOR_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const Words code = Words(RoundToInts(Clamp(weights[i] * inverse, -kHalf, kHalf - 1))) + kHalf;
      quads[i / 4] |= (code & (2 * kHalf - 1)) << (i % 4 * 8);
    }
    StoreQuads<kBits>(group + output * 4, quads);
  } else if constexpr (kFormat == Format::kBfloat16) {
    for (int i = 0; i < kGroup; i += 2) {
      Store(group + i / 2 * kStepBytes + output * 4,
            RoundToBf16(weights[i]) >> 16 | RoundToBf16(weights[i + 1]));
    }
  } else if constexpr (kFormat == Format::kFloat16) {
    for (int i = 0; i < kGroup; ++i) {
      StoreHalves(group + (i * kPanel + output) * 2, Clamp(weights[i], -kLargestHalf, kLargestHalf));
    }
  } else {
    for (int i = 0; i < kGroup; ++i) Store(group + (i * kPanel + output) * 4, weights[i]);
  }
}

// A weight keeps its sign, and a span's scale is its mean magnitude.
void PackSigns(const PackJob& job, int panel) {
  constexpr Format kFormat = Format::kInt1;
  const int stored = job.first_panel + panel;
  for (int first = 0; first < job.weight.groups; first += Span(kFormat)) {
    Floats magnitudes[kPanelVectors] = {};
    for (int group = first; group < first + Span(kFormat); ++group) {
      const SourceGroup source(job, panel, group);
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats weights[kGroup];
        source.Read(v * kLanes, weights);
        Words signs{};
        for (int i = 0; i < kGroup; ++i) {
          magnitudes[v] += Abs(weights[i]);
          signs |= Words(weights[i] >= 0) & 1U << i;
        }
        Store(job.weight.Codes(stored, group) + v * sizeof(Words), signs);
      }
      ArrangeSigns(job.weight.Codes(stored, group));
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats mean = magnitudes[v] * (1.0f / (Span(kFormat) * kGroup));
      StoreHalves(job.weight.Fields(stored, first / Span(kFormat)) + v * kLanes * 2,
                  Clamp(mean, 0, kLargestHalf));
    }
  }
}

void Pack(const PackJob& job, Team& team) {
  if (IsInteger(job.source_format)) return PackBlocks(job, team);
  const Matrix& weight = job.weight;
  void (*write)(const Floats*, uint8_t*, uint8_t*, int) = nullptr;
  WithFormat(weight.format, [&](auto format) {
    if constexpr (decltype(format)::value < Format::kInt1) write = WriteOutputs<decltype(format)::value>;
  });
  team.ForEach(CeilDiv(job.rows, kPanel), [&](int panel) {
    if (weight.format == Format::kInt1) return PackSigns(job, panel);
    const int stored = job.first_panel + panel;
    for (int group = 0; group < weight.groups; ++group) {
      const SourceGroup source(job, panel, group);
      alignas(64) uint8_t plain[kPlainBytes];
      uint8_t *scales = weight.Fields(stored, group),
              *to = weight.is_compact ? plain : weight.Codes(stored, group);
      for (int output = 0; output < kPanel; output += kLanes) {
        Floats weights[kGroup];
        source.Read(output, weights);
        write(weights, scales, to, output);
      }
      if (weight.is_compact) Compact(plain, weight.CompactGroup(stored, group), weight.Spill(stored, group));
    }
  });
}
