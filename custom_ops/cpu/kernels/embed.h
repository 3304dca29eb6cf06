// A packed matrix's rows, back as floats.
inline void ReadFloatRow(const Matrix& weight, int panel, int output, int inputs, float* out) {
  const int lane = output % kLanes;
  for (int group = 0; group < weight.groups; ++group, out += kGroup) {
    alignas(64) uint8_t plain[kPlainBytes];
    if (weight.is_compact) Expand(weight.CompactGroup(panel, group), weight.Spill(panel, group), plain);
    const uint8_t* from = weight.is_compact ? plain : weight.Codes(panel, group);
    for (int i = 0; i < std::min(kGroup, inputs - group * kGroup); ++i) {
      if (weight.format == Format::kBfloat16) {
        Store(out + i, uint32_t{Load<uint16_t>(from + i / 2 * kStepBytes + output * 4 + i % 2 * 2)} << 16);
      } else if (weight.format == Format::kFloat16) {
        out[i] = LoadHalves(from + (i * kPanel + output - lane) * 2)[lane];
      } else {
        out[i] = Load<float>(from + (i * kPanel + output) * 4);
      }
    }
  }
}

template <int kBits>
void ReadCodes(const uint8_t* steps, int output, uint8_t* codes) {
  if constexpr (kBits == 1) {  // the codes 0 and 2 are the levels -1 and 1
    for (int i = 0; i < kGroup; ++i) codes[i] = 2 * SignOf(steps, output, i);
  } else {
    const int lane = output % kLanes;
    PREDICTOR_UNROLL
    for (int quad = 0; quad < kQuads; ++quad)
      Store(codes + 4 * quad, LoadQuad<kBits>(steps + (output - lane) * 4, quad)[lane]);
  }
}

inline void ReadIntegerRow(const Matrix& weight, int panel, int output, int inputs, float* out) {
  const Layout layout = LayoutOf(weight.format);
  const Levels levels = LevelsOf(layout.table);
  const size_t count = static_cast<size_t>(weight.groups) * layout.parts * kPanel;
  static thread_local Scratch scratch;
  float* scales = scratch.Get<float>(2 * count);
  Prefetcher ahead{reinterpret_cast<uintptr_t>(weight.Panel(panel)) + kPrefetchBytes, 64};
  ScaleReader(weight.format)(weight.Panel(panel), weight.groups, 0, scales, ahead);
  const int zero = layout.HasOffsets() ? 0 : 1 << (layout.bits - 1);
  for (int group = 0; group < weight.groups; ++group, out += kGroup) {
    uint8_t codes[kGroup];
    WithCount<8>(layout.bits, [&](auto bits) {
      ReadCodes<decltype(bits)::value>(weight.Codes(panel, group), output, codes);
    });
    for (int i = 0; i < std::min(kGroup, inputs - group * kGroup); ++i) {
      const float* scale = scales + (group * layout.parts + i * layout.parts / kGroup) * kPanel + output;
      out[i] = *scale * (layout.HasTable() ? levels.of_code[codes[i]] : codes[i] - zero);
      if (layout.HasOffsets()) out[i] += scale[count];
    }
  }
}

void Embed(const EmbedJob& job, Team& team) {
  const auto read = IsInteger(job.weight.format) ? ReadIntegerRow : ReadFloatRow;
  team.ForEach(job.rows, [&](int row) {
    const int token = job.tokens[row];
    read(job.weight, token / kPanel, token % kPanel, job.inputs,
         job.out + static_cast<size_t>(row) * job.inputs);
  });
}
