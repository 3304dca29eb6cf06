// GGUF blocks to packed groups: the same scales and codes, in another order.
template <Format kFormat>
void PackGgufPanel(const PackJob& job, int panel) {
  const size_t row_bytes = GgufRowBytes(kFormat, job.inputs);
  const uint8_t* source = static_cast<const uint8_t*>(job.source) + row_bytes * kPanel * panel;
  const int rows = std::min(kPanel, job.rows - panel * kPanel);
  uint8_t* to = job.weight.Panel(job.first_panel + panel);
  alignas(64) uint32_t codes[kQuads][kPanel] = {};
  uint16_t scales[kPanel] = {};
  for (int group = 0; group < job.weight.groups; ++group) {
    for (int output = 0; output < rows; ++output) {
      const GgufGroup<kFormat> stored(source + output * row_bytes, group);
      scales[output] = stored.Scale();
      PREDICTOR_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) codes[quad][output] = stored.Quad(quad);
    }
    std::memcpy(to + ScalesAt(kFormat, group), scales, kScaleBytes);
    for (int output = 0; output < kPanel; output += kLanes) {
      Words quads[kQuads];
      for (int quad = 0; quad < kQuads; ++quad) quads[quad] = Load<Words>(codes[quad] + output);
      StoreQuads<Bits(kFormat)>(to + WeightsAt(kFormat, group) + output * 4, quads);
    }
  }
}

void PackGguf(const PackJob& job, Team& team) {
  WithFormat(job.weight.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    if constexpr (HasGgufBlocks(kFormat)) {
      team.ForEach(CeilDiv(job.rows, kPanel), [&](int panel) { PackGgufPanel<kFormat>(job, panel); });
    }
  });
}
