// The matrix product, with the norm before it and the activation or residual after it.
// Threads split the panels, never the summed axis.

// The widest tile that fits the registers; few rows take a whole panel at once.
constexpr int TileVectors(Format format, int rows) {
  int vectors = kPanelVectors;
  while (vectors > 2 && rows * vectors > (IsInteger(format) ? kWideIntegerSums : kAccumulators * 2 / 3))
    vectors /= 2;
  return vectors;
}

// Rows are shared evenly among the fewest tiles. But a float tile needs 8 sums to hide the latency of its
// additions, so where two even tiles would lack them, the second is two rows of a whole panel.
struct Tiles : EvenRuns {
  bool ends_in_two;

  Tiles(Format format, int rows, int most)
      : EvenRuns(rows, most),
        ends_in_two(!IsInteger(format) && count == 2 && rows - 2 <= most &&
                    rows / 2 * TileVectors(format, rows / 2) < 8) {}
  int Start(int tile) const { return ends_in_two && tile == 1 ? total - 2 : EvenRuns::Start(tile); }
  int Length(int tile) const { return Start(tile + 1) - Start(tile); }
};

template <Format kFormat, int kRows>
auto TileFor(Reading reading) {
  constexpr int kVectors = TileVectors(kFormat, kRows);
  if constexpr (kFormat == Format::kBfloat16) {
    if (reading == Reading::kCompact) return MultiplyTile<kFormat, Reading::kCompact, kRows, kVectors>;
    if constexpr (2 * kRows >= kFloatTileRows) {  // one of several tiles has no fewer
      if (reading == Reading::kCompactAndKeep)
        return MultiplyTile<kFormat, Reading::kCompactAndKeep, kRows, kVectors>;
    }
  }
  return MultiplyTile<kFormat, Reading::kPlain, kRows, kVectors>;
}

PREDICTOR_INLINE int OutputWidth(const LinearJob& job) {
  return job.finish == LinearJob::kSwiGlu ? kPanel / 2 : kPanel;
}

PREDICTOR_INLINE float* OutputsAt(const LinearJob& job, int row, int panel) {
  return job.out + static_cast<size_t>(row) * job.outputs + panel * OutputWidth(job);
}

// The job is a copy, which the compiler then knows that no store changes.
PREDICTOR_INLINE void FinishRow(const LinearJob job, int row, int panel, float* sums) {
  if (job.addend) {
    const float* addend = job.addend + (static_cast<size_t>(row) * job.weight.panels + panel) * kPanel;
    for (int i = 0; i < kPanel; i += kLanes)
      Store(sums + i, Load<Floats>(sums + i) + Load<Floats>(addend + i));
  }
  const int width = OutputWidth(job);
  const int count = std::min(width, job.outputs - panel * width);
  float* out = OutputsAt(job, row, panel);
  for (int i = 0; i < count; i += kLanes) {
    Floats values = Load<Floats>(sums + i);
    if (job.finish == LinearJob::kSwiGlu) values = Silu(values) * Load<Floats>(sums + width + i);
    if (job.finish == LinearJob::kAdd) values += LoadUpTo(out + i, count - i);
    if (job.bias) values += LoadUpTo(job.bias + panel * width + i, count - i);
    StoreUpTo(out + i, values, count - i);
  }
}

template <Format kFormat>
void LinearIn(const LinearJob& job, Team& team) {
  using Inputs = InputsFor<kFormat>;
  constexpr int kMostRows = IsInteger(kFormat) ? kIntegerTileRows : kFloatTileRows;
  const Matrix& weight = job.weight;
  const Tiles tiles(kFormat, job.rows, kMostRows);

  // [tile][group][row of the tile], so that a tile reads its activations in one sweep.
  static thread_local Scratch scratch;
  Inputs* prepared = scratch.Get<Inputs>(static_cast<size_t>(job.rows) * weight.groups);
  auto tile_inputs = [&](int first_row) { return prepared + static_cast<size_t>(first_row) * weight.groups; };
  team.ForEach(tiles.count, [&](int tile) {
    const int first = tiles.Start(tile), rows = tiles.Length(tile);
    for (int r = 0; r < rows; ++r) PrepareRow(job, first + r, tile_inputs(first) + r, rows);
  });

  const bool is_one_sweep = tiles.count == 1 && TileVectors(kFormat, job.rows) == kPanelVectors;
  const bool keeps = weight.is_compact && tiles.count > kMostCompactTiles;
  team.ForEach(weight.panels, [&](int panel) {
    const uint8_t* groups = weight.Panel(panel);
    const uint8_t* spill = weight.is_compact ? weight.Spill(panel, 0) : nullptr;
    const size_t lead = is_one_sweep ? kPrefetchBytes : weight.PanelBytes();
    Prefetcher ahead{reinterpret_cast<uintptr_t>(groups) + lead, 0};
    static thread_local Scratch expanded;
    uint8_t* kept = keeps ? expanded.Get<uint8_t>(static_cast<size_t>(weight.groups) * kPlainBytes) : nullptr;
    Reading reading = keeps               ? Reading::kCompactAndKeep
                      : weight.is_compact ? Reading::kCompact
                                          : Reading::kPlain;
    alignas(64) float sums[kMostRows][kPanel];
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = tiles.Start(tile), rows = tiles.Length(tile);
      for (int r = 0; r < rows; ++r) {  // another core may have had them last
        for (int i = 0; i < OutputWidth(job); i += 16)
          __builtin_prefetch(OutputsAt(job, first + r, panel) + i, 1);
      }
      WithCount<kMostRows>(rows, [&](auto row_count) {
        constexpr int kRows = decltype(row_count)::value;
        constexpr int kVectors = TileVectors(kFormat, kRows);
        // A tile asks for as much of the next panel as it has of the rows.
        ahead.stride = CeilDiv(CeilDiv(weight.GroupStride() * kRows, job.rows),
                               kPanelVectors / kVectors * GroupLines(kFormat, kVectors));
        for (int v = 0; v < kPanelVectors; v += kVectors) {
          TileFor<kFormat, kRows>(reading)(groups, spill, kept, weight.groups, OutputOf<kFormat>(0, v),
                                           tile_inputs(first), ahead, sums[0]);
        }
      });
      if (keeps) {
        groups = kept;
        reading = Reading::kPlain;
      }
      for (int r = 0; r < rows; ++r) FinishRow(job, first + r, panel, sums[r]);
    }
  });
}

void Linear(const LinearJob& job, Team& team) {
  WithFormat(job.weight.format, [&](auto format) { LinearIn<decltype(format)::value>(job, team); });
}
