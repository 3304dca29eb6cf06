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

PREDICTOR_INLINE int OutputWidth(const LinearJob& job) { return job.gate ? kPanel / 2 : kPanel; }

PREDICTOR_INLINE float* OutputsAt(const LinearJob& job, int row, int panel) {
  return job.out + static_cast<size_t>(row) * job.outputs + panel * OutputWidth(job);
}

PREDICTOR_INLINE void FinishRow(const LinearJob& job, int row, int panel, float* sums) {
  if (job.addend) {
    const float* addend = job.addend + (static_cast<size_t>(row) * job.weight.panels + panel) * kPanel;
    for (int i = 0; i < kPanel; i += kLanes)
      Store(sums + i, Load<Floats>(sums + i) + Load<Floats>(addend + i));
  }
  const int width = OutputWidth(job);
  const int count = std::min(width, job.outputs - panel * width);
  for (int i = 0; i < count; i += kLanes) {
    float* out = OutputsAt(job, row, panel);
    Floats values = Load<Floats>(sums + i);
    if (job.gate) values = Activate(*job.gate, values) * Load<Floats>(sums + width + i);
    if (job.adds) values += LoadUpTo(out + i, count - i);
    if (job.bias) values += LoadUpTo(job.bias + panel * width + i, count - i);
    StoreUpTo(out + i, values, count - i);
  }
}

// The job is a copy, which the compiler then knows that no store changes.
inline void FinishRows(const LinearJob job, int first, int rows, int panel, float (*sums)[kPanel]) {
  for (int r = 0; r < rows; ++r) FinishRow(job, first + r, panel, sums[r]);
}

// kFormat stands for all formats whose tiles are the same.
template <Format kFormat>
class Product {
 public:
  explicit Product(const LinearJob& job)
      : job_(job),
        weight_(job.weight),
        layout_(LayoutOf(job.weight.format)),
        parts_(weight_.groups * layout_.parts),
        panel_bytes_(weight_.PanelBytes()),
        field_bytes_(weight_.Codes(0, 0) - weight_.data),
        read_scales_(ScaleReader(weight_.format)) {
    static thread_local Scratch inputs, totals;
    prepared_ = inputs.Get<Inputs>(static_cast<size_t>(job.rows) * weight_.groups);
    totals_ = totals.Get<float>(static_cast<size_t>(job.rows) * parts_);
    for (int code = 0; code < 16; ++code) levels_[code] = LevelsOf(layout_.table).of_code[code] + 128;
  }

  void Run(Team& team) const {
    int most_tiles = 0;
    for (int run = 0; run < job_.run_count; ++run)
      most_tiles = std::max(most_tiles, CeilDiv(job_.Run(run).rows, kMostRows));
    team.ForEach(job_.run_count * most_tiles,
                 [&](int task) { Prepare(job_.Run(task % job_.run_count), task / job_.run_count); });
    const int panels = CeilDiv(job_.outputs, OutputWidth(job_));  // an expert may end in one of padding
    team.ForEach(job_.run_count * panels,
                 [&](int task) { Multiply(job_.Run(task / panels), task % panels); });
  }

 private:
  using Inputs = InputsFor<kFormat>;
  static constexpr int kMostRows = IsInteger(kFormat) ? kIntegerTileRows : kFloatTileRows;

  // [tile][group][row of the tile], so that a tile reads its activations in one sweep.
  Inputs* InputsOf(size_t first_row) const { return prepared_ + first_row * weight_.groups; }
  float* TotalsOf(size_t row) const { return totals_ + row * parts_; }

  void Prepare(const ExpertRun& run, int tile) const {
    const Tiles tiles(kFormat, run.rows, kMostRows);
    if (tile >= tiles.count) return;
    const int first = run.first_row + tiles.Start(tile), rows = tiles.Length(tile);
    for (int r = 0; r < rows; ++r)
      PrepareRow(job_, first + r, InputsOf(first) + r, rows, TotalsOf(first + r));
  }

  void Multiply(const ExpertRun& run, int panel) const {
    const Tiles tiles(kFormat, run.rows, kMostRows);
    const int stored = run.expert * weight_.panels + panel;
    const uint8_t* start = weight_.data + stored * panel_bytes_;
    const bool is_one_sweep = tiles.count == 1 && TileVectors(kFormat, run.rows) == kPanelVectors;
    const size_t lead = is_one_sweep ? kPrefetchBytes : panel_bytes_;
    Prefetcher ahead{reinterpret_cast<uintptr_t>(start) + lead, 64};
    PanelView view{start + field_bytes_, weight_.groups, nullptr, nullptr, nullptr, levels_};
    Reading reading = Reading::kPlain;
    static thread_local Scratch scratch;
    if constexpr (IsInteger(kFormat)) {
      float* scales = scratch.Get<float>(2 * static_cast<size_t>(parts_) * kPanel);
      read_scales_(start, weight_.groups, layout_.Centre(), scales, ahead);
      view.scales = scales;
    } else if (weight_.is_compact) {
      view.spill = weight_.Spill(stored, 0);
      reading = tiles.count > kMostCompactTiles ? Reading::kCompactAndKeep : Reading::kCompact;
      if (reading == Reading::kCompactAndKeep)
        view.kept = scratch.Get<uint8_t>(static_cast<size_t>(weight_.groups) * kPlainBytes);
    }
    const int group_bytes = weight_.is_compact ? kCompactBytes : CodeBytes(kFormat);
    alignas(64) float sums[kMostRows][kPanel];
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = run.first_row + tiles.Start(tile), rows = tiles.Length(tile);
      for (int r = 0; r < rows; ++r) {  // another core may have had them last
        for (int i = 0; i < OutputWidth(job_); i += 16)
          __builtin_prefetch(OutputsAt(job_, first + r, panel) + i, 1);
      }
      WithCount<kMostRows>(rows, [&](auto row_count) {
        constexpr int kRows = decltype(row_count)::value;
        constexpr int kVectors = TileVectors(kFormat, kRows);
        // A tile asks for as much of the next panel as it has of the rows.
        ahead.stride = CeilDiv(CeilDiv(group_bytes * kRows, run.rows),
                               kPanelVectors / kVectors * GroupLines(kFormat, kVectors));
        for (int v = 0; v < kPanelVectors; v += kVectors)
          TileFor<kFormat, kRows>(reading)(view, OutputOf<kFormat>(0, v), InputsOf(first), ahead, sums[0]);
        if constexpr (IsInteger(kFormat)) {
          if (layout_.HasOffsets())
            AddOffsets<kRows, kVectors>(view.scales + parts_ * kPanel, TotalsOf(first), parts_, sums);
        }
      });
      if (view.kept) view.weights = view.kept, reading = Reading::kPlain;
      FinishRows(job_, first, rows, panel, sums);
    }
  }

  const LinearJob& job_;
  const Matrix& weight_;
  const Layout layout_;
  const int parts_;  // of a row
  const size_t panel_bytes_, field_bytes_;
  const ReadScales read_scales_;
  Inputs* prepared_;
  float* totals_;
  uint8_t levels_[16];
};

template <bool kIsInteger>
void Linear(const LinearJob& job, Team& team) {
  WithFormat(job.weight.format, [&](auto format) {
    constexpr Format kFormat = FirstAlike(decltype(format)::value, HaveSameCodes);
    if constexpr (IsInteger(kFormat) == kIsInteger && kFormat != Format::kInt1)
      Product<kFormat>(job).Run(team);
  });
}
