// The matrix product, with the norm before it and the activation or residual after it.
// Threads split the panels, never the summed axis.

// The widest tile that fits the registers; few rows take a whole panel at once.
constexpr int TileVectors(int rows) {
  int vectors = kPanelVectors;
  while (vectors > 2 && rows * vectors > kAccumulators * 2 / 3) vectors /= 2;
  return vectors;
}

PREDICTOR_INLINE void FinishRow(const LinearJob& job, int row, int panel, float* sums) {
  if (job.addend) {
    const float* addend = job.addend + (static_cast<size_t>(row) * job.weight.panels + panel) * kPanel;
    for (int i = 0; i < kPanel; i += kLanes)
      Store(sums + i, Load<Floats>(sums + i) + Load<Floats>(addend + i));
  }
  const int width = job.finish == LinearJob::kSwiGlu ? kPanel / 2 : kPanel;
  const int count = std::min(width, job.outputs - panel * width);
  float* out = job.out + static_cast<size_t>(row) * job.outputs + panel * width;
  for (int i = 0; i < count; i += kLanes) {
    Floats values = Load<Floats>(sums + i);
    if (job.finish == LinearJob::kSwiGlu) values = Silu(values) * Load<Floats>(sums + width + i);
    if (job.finish == LinearJob::kAdd) values += LoadUpTo(out + i, count - i);
    if (job.bias) values += LoadUpTo(job.bias + panel * width + i, count - i);
    StoreUpTo(out + i, values, count - i);
  }
}

const uint8_t* ExpandPanel(const Matrix& weight, int panel) {
  static thread_local Scratch scratch;
  uint8_t* plain = scratch.Get<uint8_t>(static_cast<size_t>(weight.groups) * kPlainBytes);
  for (size_t group = 0; group < static_cast<size_t>(weight.groups); ++group) {
    Expand(weight.Panel(panel) + group * kCompactBytes, weight.Spill(panel, 0) + group * kSpillBytes,
           plain + group * kPlainBytes);
  }
  return plain;
}

template <Format kFormat>
void LinearIn(const LinearJob& job, Team& team) {
  using Inputs = InputsFor<kFormat>;
  constexpr int kMostRows = IsInteger(kFormat) ? kIntegerTileRows : kFloatTileRows;
  const Matrix& weight = job.weight;
  const EvenRuns tiles(job.rows, kMostRows);

  // [tile][group][row of the tile], so that a tile reads its activations in one sweep.
  static thread_local Scratch scratch;
  Inputs* prepared = scratch.Get<Inputs>(static_cast<size_t>(job.rows) * weight.groups);
  auto tile_inputs = [&](int first_row) { return prepared + static_cast<size_t>(first_row) * weight.groups; };
  team.ForEach(tiles.count, [&](int tile) {
    const int first = tiles.Start(tile), rows = tiles.Length(tile);
    for (int r = 0; r < rows; ++r) PrepareRow(job, first + r, tile_inputs(first) + r, rows);
  });

  int sweeps = 0;
  for (int tile = 0; tile < tiles.count; ++tile) sweeps += kPanelVectors / TileVectors(tiles.Length(tile));
  // A tile asks for one line for each 64 bytes of a plain group.
  const int prefetch_stride = CeilDiv(CeilDiv(64 * weight.GroupStride(), GroupBytes(kFormat)), sweeps);
  team.ForEach(weight.panels, [&](int panel) {
    const uint8_t* groups = weight.Panel(panel);
    const size_t lead = sweeps == 1 ? kPrefetchBytes : weight.PanelBytes();
    Prefetcher ahead{reinterpret_cast<uintptr_t>(groups) + lead, prefetch_stride};
    const bool expands = weight.is_compact && tiles.count > kMostCompactTiles;
    if (expands) groups = ExpandPanel(weight, panel);
    alignas(64) float sums[kMostRows][kPanel];
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = tiles.Start(tile), rows = tiles.Length(tile);
      WithCount<kMostRows>(rows, [&](auto row_count) {
        constexpr int kRows = decltype(row_count)::value, kVectors = TileVectors(kRows);
        constexpr bool kMayBeCompact = kFormat == Format::kBfloat16;
        const bool is_compact = weight.is_compact && !expands;
        const auto multiply = is_compact ? MultiplyTile<kFormat, kMayBeCompact, kRows, kVectors>
                                         : MultiplyTile<kFormat, false, kRows, kVectors>;
        for (int v = 0; v < kPanelVectors; v += kVectors) {
          multiply(groups, is_compact ? weight.Spill(panel, 0) : nullptr, weight.groups,
                   OutputOf<kFormat>(0, v), tile_inputs(first), ahead, sums[0]);
        }
      });
      for (int r = 0; r < rows; ++r) FinishRow(job, first + r, panel, sums[r]);
    }
  });
}

void Linear(const LinearJob& job, Team& team) {
  WithFormat(job.weight.format, [&](auto format) { LinearIn<decltype(format)::value>(job, team); });
}
