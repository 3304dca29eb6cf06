// The product with int1 weights, which multiplies nothing. For each quad of a row's inputs, a table holds
// what all 16 choices of their signs add up to, and four weights pick an entry.
//
// An entry is the sum of the magnitudes whose sign the weight shares. A span is rounded so that no quad's
// magnitudes pass a byte, which errs about as 8 bits for each group of 32 do. All the sums are exact, so
// every instruction set gives the same ones.
constexpr int kSignGroups = Span(Format::kInt1), kSignSpan = kSignGroups * kGroup;
constexpr float kLargestQuad = 253;  // rounding its four may add 2

// Of one span of one row.
struct alignas(64) SignTables {
  uint8_t entries[kSignGroups][2][kSignHalfBytes];  // [group][low or high nibble][byte of the word][16]
  float scale;
  int32_t least;  // minus all the magnitudes. The dot product is this and twice the picked entries
};

template <int kOdd, size_t... kLane>
PREDICTOR_INLINE Words EveryOtherQuad(Words a, Words b, std::index_sequence<kLane...>) {
  return Shuffle<((kLane / 4 * 2 + kOdd) * 4 + kLane % 4)...>(a, b);
}

// Each word is an input's magnitude, in byte 0 if it is positive and otherwise in byte 1.
PREDICTOR_INLINE Words TablesOf(Words quads) {
  Words tables{};
  PREDICTOR_UNROLL
  for (int input = 0; input < 4; ++input) {
    uint8_t picks[16];
    PREDICTOR_UNROLL
    for (int signs = 0; signs < 16; ++signs) picks[signs] = 4 * input + !(signs >> input & 1);
    tables += LookUp(quads, LoadTable(picks));
  }
  return tables;
}

// `norm` is null, or the norm's weights, which come with its `factor`.
inline void FillTables(const float* x, const float* norm, float factor, SignTables& out) {
  constexpr int kVectors = kSignSpan / kLanes;
  Floats values[kVectors], largest{}, poison{};
  for (int v = 0; v < kVectors; ++v) {
    values[v] = Load<Floats>(x + v * kLanes);
    if (norm) values[v] = values[v] * factor * Load<Floats>(norm + v * kLanes);
    const Floats pairs = Abs(values[v]) + SwapLanes<1>(Abs(values[v])), quads = pairs + SwapLanes<2>(pairs);
    largest = Max(largest, quads);
    poison += quads * 0.0f;
  }
  // Rounding would hide a NaN or an infinity, so the scale carries it on.
  const float most = FoldMax(largest), inverse = most > 1e-30f ? kLargestQuad / most : 0;
  const bool is_finite = !Any(poison != poison);
  Floats total{};
  for (int v = 0; v < kVectors; v += 2) {
    Words placed[2];
    for (int i = 0; i < 2; ++i) {
      const Floats magnitudes = is_finite ? Round(Abs(values[v + i]) * inverse) : Floats{};
      const Words bytes = Words(RoundToInts(magnitudes));
      placed[i] = values[v + i] > 0 ? bytes : bytes << 8;
      total += magnitudes;
    }
    auto& nibbles = out.entries[v / kGroupVectors];
    const int at = v % kGroupVectors / 2 * sizeof(Words);
    Store(nibbles[0] + at,
          TablesOf(EveryOtherQuad<0>(placed[0], placed[1], std::make_index_sequence<kLanes>())));
    Store(nibbles[1] + at,
          TablesOf(EveryOtherQuad<1>(placed[0], placed[1], std::make_index_sequence<kLanes>())));
  }
  out.scale = is_finite ? most / kLargestQuad : std::numeric_limits<float>::quiet_NaN();
  out.least = -static_cast<int32_t>(FoldSum(total));
}

constexpr int kHalfVectors = kHalfPanel / kLanes;

// With a byte shuffle within each 16 bytes.
struct ShuffledDots {
  static constexpr int kMostRows = kAccumulators / 3;

  // `codes` is a panel's, from the span's first group on.
  template <int kRows>
  static PREDICTOR_INLINE void Run(const uint8_t* codes, const SignTables* tables,
                                   Ints (&dots)[kRows][kPanelVectors]) {
    RunHalf(0, codes, tables, dots);
    RunHalf(1, codes + kSignHalfBytes, tables, dots);
  }

  template <int kRows>
  static PREDICTOR_INLINE void RunHalf(int half, const uint8_t* codes, const SignTables* tables,
                                       Ints (&dots)[kRows][kPanelVectors]) {
    // Bytes are added two by two, and the odd ones also apart, which gives both in 16 bits.
    Halves both[kRows] = {}, odd[kRows] = {};
#pragma GCC unroll 1
    for (int group = 0; group < kSignGroups; ++group, codes += kStepBytes) {
      PREDICTOR_UNROLL
      for (size_t at = 0; at < kSignHalfBytes; at += sizeof(Words)) {
        PREDICTOR_UNROLL
        for (int nibble = 0; nibble < 2; ++nibble) {
          const Words picks = Load<Words>(codes + at) >> 4 * nibble & 0x0f0f0f0f;
          PREDICTOR_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Halves picked = Halves(LookUp(Load<Words>(tables[r].entries[group][nibble] + at), picks));
            both[r] = InOrder(both[r] + picked), odd[r] = InOrder(odd[r] + (picked >> 8));
          }
        }
      }
    }
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words evens = Words(both[r] - (odd[r] << 8)), odds = Words(odd[r]);
      PREDICTOR_UNROLL
      for (int v = 0; v < kHalfVectors; ++v) {
        // Each 16 bytes have a part of every output's sum. Four lanes keep their own byte of each word.
        const Ints byte = (LaneIndices() + v * kLanes) >> 2;
        Words sums = byte & 1 ? odds : evens;
        if constexpr (kLanes > 4) sums += SwapLanes<4>(byte & 1 ? evens : odds);
        if constexpr (kLanes > 8) sums += SwapLanes<8>(sums);
        dots[r][half * kHalfVectors + v] = 2 * Ints(sums >> Words(byte & 2) * 8 & 0xffff) + tables[r].least;
      }
    }
  }
};

template <typename Dots>
class SignProduct {
 public:
  explicit SignProduct(const LinearJob& job) : job_(job), spans_(job.weight.groups / kSignGroups) {
    static thread_local Scratch scratch;
    tables_ = scratch.Get<SignTables>(static_cast<size_t>(job.rows) * spans_);
  }

  void Run(Team& team) const {
    int most_rows = 0;
    for (int run = 0; run < job_.run_count; ++run) most_rows = std::max(most_rows, job_.Run(run).rows);
    team.ForEach(job_.run_count * most_rows,
                 [&](int task) { Prepare(job_.Run(task % job_.run_count), task / job_.run_count); });
    // The more rows, the further off their tables are, and the more panels should share each reading.
    const int panels = CeilDiv(job_.outputs, OutputWidth(job_));
    const int wanted = most_rows <= 2 ? 1 : most_rows <= 4 ? 2 : most_rows <= 16 ? 4 : kMostPanels;
    const EvenRuns bands(panels, std::clamp(panels * job_.run_count / (4 * team.size()), 1, wanted));
    team.ForEach(job_.run_count * bands.count, [&](int task) {
      Multiply(job_.Run(task / bands.count), bands.Start(task % bands.count),
               bands.Length(task % bands.count));
    });
  }

 private:
  static constexpr int kMostRows = Dots::kMostRows, kMostPanels = 8;
  using Sums = float[kMostRows][kPanel];

  static constexpr int kScaleBytes = FieldBytes(Format::kInt1),
                       kCodeBytes = kSignGroups * kStepBytes;  // of a span
  static size_t PanelBytes(size_t spans) { return spans * (kScaleBytes + kCodeBytes); }

  // [tile][span][row of the tile]
  SignTables* TablesOf(size_t first_row) const { return tables_ + first_row * spans_; }

  void Prepare(const ExpertRun& run, int index) const {
    if (index >= run.rows) return;
    const EvenRuns tiles(run.rows, kMostRows);
    int tile = index / kMostRows;
    while (tiles.Start(tile + 1) <= index) ++tile;
    const int row = run.first_row + index;
    const float* x = job_.x + static_cast<size_t>(job_.sources ? job_.sources[row] : row) * job_.inputs;
    const float* norm = job_.norm.weight;
    const float factor = norm ? NormFactor(x, job_.inputs, job_.norm.epsilon) : 1;
    SignTables* out = TablesOf(run.first_row + tiles.Start(tile)) + index - tiles.Start(tile);
    for (int at = 0; at < job_.inputs; at += kSignSpan, out += tiles.Length(tile))
      FillTables(x + at, norm ? norm + at : nullptr, factor, *out);
  }

  void Multiply(const ExpertRun& run, int first_panel, int panels) const {
    const EvenRuns tiles(run.rows, kMostRows);
    const Matrix& weight = job_.weight;
    const uint8_t* band = weight.data + (run.expert * weight.panels + first_panel) * PanelBytes(spans_);
    // The next band arrives during all of this one's tiles.
    Prefetcher ahead{reinterpret_cast<uintptr_t>(band) +
                         (panels > 1 || tiles.count > 1 ? panels * PanelBytes(spans_) : kPrefetchBytes),
                     CeilDiv(64, tiles.count)};
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int first = run.first_row + tiles.Start(tile), rows = tiles.Length(tile);
      alignas(64) Sums sums[kMostPanels];
      for (int r = 0; r < rows; ++r) {  // another core may have had them last
        for (int i = 0; i < panels * OutputWidth(job_); i += 16)
          __builtin_prefetch(OutputsAt(job_, first + r, first_panel) + i, 1);
      }
      WithCount<kMostRows>(rows, [&](auto count) {
        MultiplyBand<decltype(count)::value>(band, panels, spans_, TablesOf(first), ahead, sums);
      });
      for (int panel = 0; panel < panels; ++panel)
        FinishRows(job_, first, rows, first_panel + panel, sums[panel]);
    }
  }

  template <int kRows>
  static __attribute__((noinline)) void MultiplyBand(const uint8_t* band, int panels, size_t spans,
                                                     const SignTables* tables, Prefetcher& prefetcher,
                                                     Sums* sums) {
    for (int panel = 0; panel < panels; ++panel) {
      PREDICTOR_UNROLL
      for (int i = 0; i < kRows * kPanelVectors; ++i)
        Store(sums[panel][i / kPanelVectors] + i % kPanelVectors * kLanes, Floats{});
    }
    Prefetcher ahead = prefetcher;
    for (size_t span = 0; span < spans; ++span, tables += kRows) {
      for (int panel = 0; panel < panels; ++panel) {
        const uint8_t* fields = band + panel * PanelBytes(spans);
        const uint8_t* codes = fields + spans * kScaleBytes + span * kCodeBytes;
        ahead.Lines((kScaleBytes + kCodeBytes) / 64);
        Ints dots[kRows][kPanelVectors];
        Dots::Run(codes, tables, dots);
        PREDICTOR_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Floats scales = LoadHalves(fields + span * kScaleBytes + 2 * v * kLanes);
          PREDICTOR_UNROLL
          for (int r = 0; r < kRows; ++r) {
            float* sum = sums[panel][r] + v * kLanes;
            Store(sum, MulAdd(ToFloats(dots[r][v]), scales * tables[r].scale, Load<Floats>(sum)));
          }
        }
      }
    }
    prefetcher = ahead;
  }

  const LinearJob& job_;
  const int spans_;
  SignTables* tables_;
};

template <typename Dots>
void SignLinear(const LinearJob& job, Team& team) {
  SignProduct<Dots>(job).Run(team);
}
