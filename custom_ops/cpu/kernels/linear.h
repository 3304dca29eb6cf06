// The matrix product, with the norm before it and the activation or residual after it.
// Threads split the panels, never the summed axis.
constexpr int kPrefetchBytes = 4096;

// An integer tile holds a group's integer sums beside the running float ones.
template <Format kFormat>
constexpr int kTileSums = IsInteger(kFormat) ? kAccumulators / 2 : kAccumulators;

// The widest tile that fits the registers; few rows take a whole panel at once.
template <Format kFormat>
constexpr int TileVectors(int rows) {
  int vectors = kPanelVectors;
  while (vectors > 2 && rows * vectors > kTileSums<kFormat> * 2 / 3) vectors /= 2;
  return vectors;
}

PREDICTOR_INLINE void FinishRow(const LinearJob& job, int row, int panel, const float* sums) {
  const int width = job.finish == LinearJob::kGated ? kPanel / 2 : kPanel;
  const int count = std::min(width, job.outputs - panel * width);
  float* out = job.out + static_cast<size_t>(row) * job.outputs + panel * width;
  for (int i = 0; i < count; i += kLanes) {
    Floats values = Load<Floats>(sums + i);
    if (job.finish == LinearJob::kGated) values = Silu(values) * Load<Floats>(sums + width + i);
    if (job.finish == LinearJob::kAdd) values += LoadUpTo(out + i, count - i);
    StoreUpTo(out + i, values, count - i);
  }
}

template <Format kFormat>
void LinearIn(const LinearJob& job, Team& team) {
  using Group = GroupFor<kFormat>;
  constexpr int kMostRows = kTileSums<kFormat> / 2;
  const Matrix& weight = job.weight;
  const EvenRuns tiles(job.rows, kMostRows);

  // [tile][block][row of the tile], so that a tile reads its activations in one sweep.
  static thread_local Scratch scratch;
  Group* groups = scratch.Get<Group>(static_cast<size_t>(job.rows) * weight.blocks);
  auto tile_groups = [&](int first_row) { return groups + static_cast<size_t>(first_row) * weight.blocks; };
  team.ForEach(tiles.count, [&](int tile) {
    const int first = tiles.Start(tile), rows = tiles.Length(tile);
    for (int r = 0; r < rows; ++r) PrepareRow(job, first + r, tile_groups(first) + r, rows);
  });

  int sweeps = 0;
  for (int tile = 0; tile < tiles.count; ++tile)
    sweeps += kPanelVectors / TileVectors<kFormat>(tiles.Length(tile));
  team.ForEach(weight.panels, [&](int panel) {
    const uint8_t* weights = weight.Panel(panel);
    const size_t lead = sweeps == 1 ? kPrefetchBytes : weight.PanelBytes();
    Prefetcher ahead{reinterpret_cast<uintptr_t>(weights) + lead, CeilDiv(64, sweeps)};
    alignas(64) float sums[kMostRows][kPanel];
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = tiles.Start(tile), rows = tiles.Length(tile);
      WithCount<kMostRows>(rows, [&](auto row_count) {
        constexpr int kRows = decltype(row_count)::value, kVectors = TileVectors<kFormat>(kRows);
        for (int output = 0; output < kPanel; output += kVectors * kLanes) {
          MultiplyTile<kFormat, kRows, kVectors>(weights, weight.blocks, output, tile_groups(first), ahead,
                                                 sums[0]);
        }
      });
      for (int r = 0; r < rows; ++r) FinishRow(job, first + r, panel, sums[r]);
    }
  });
}

void Linear(const LinearJob& job, Team& team) {
  WithFormat(job.weight.format, [&](auto format) { LinearIn<decltype(format)::value>(job, team); });
}
