// A panel's scales and offsets, worked out from its fields once for all its tiles. So a tile knows only how
// its codes are packed, and many formats share it.

// `out` gets [scales, and any offsets][parts of a row][kPanel]. AffineOf says what `centre` is.
template <Format kFormat>
void ReadScalesOf(const uint8_t* fields, int groups, float centre, float* out, Prefetcher& prefetcher) {
  constexpr Layout kLayout = LayoutOf(kFormat);
  constexpr int kParts = kLayout.span * kLayout.parts, kBytes = FieldBytes(kFormat);
  constexpr int kHalves = kLayout.HalfFields();
  const size_t offsets = static_cast<size_t>(groups) * kLayout.parts * kPanel;
  uintptr_t ahead = prefetcher.address;
  for (const float* end = out + offsets; out != end; fields += kBytes, ahead += kBytes) {
    Floats halves[2][kPanelVectors] = {};
    PREDICTOR_UNROLL
    for (int i = 0; i < kHalves * kPanelVectors; ++i)
      halves[i / kPanelVectors][i % kPanelVectors] = LoadHalves(fields + 2 * kLanes * i);
#pragma GCC unroll 1
    for (int part = 0; part < kParts; ++part, out += kPanel) {
      Prefetcher{ahead + part * (kBytes / kParts), 64}.Lines(CeilDiv(kBytes / kParts, 64));
      PREDICTOR_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const auto byte = [&](int index) PREDICTOR_LAMBDA {
          return LoadBytes(reinterpret_cast<const int8_t*>(fields) + ByteFieldAt(kFormat, index) +
                           v * kLanes);
        };
        const Affine own = AffineOf<kFormat>(halves[0][v], halves[1][v], byte, part, centre);
        Store(out + v * kLanes, own.scale);
        if constexpr (kLayout.HasOffsets()) Store(out + offsets + v * kLanes, own.offset);
      }
    }
  }
  prefetcher.address = ahead;
}

using ReadScales = void (*)(const uint8_t*, int, float, float*, Prefetcher&);

inline ReadScales ScaleReader(Format format) {
  ReadScales reader = nullptr;
  WithFormat(format, [&](auto own) {
    if constexpr (IsInteger(decltype(own)::value)) reader = ReadScalesOf<decltype(own)::value>;
  });
  return reader;
}

// An offset meets the sum of its part's activations. `offsets` is [parts][kPanel], and `totals`
// [kRows][parts].
template <int kRows, int kVectors>
__attribute__((noinline)) void AddOffsets(const float* offsets, const float* totals, int parts,
                                          float (*out)[kPanel]) {
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    Floats sums[kRows][kVectors];
    PREDICTOR_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = Load<Floats>(out[i / kVectors] + first + i % kVectors * kLanes);
    for (size_t part = 0; part < static_cast<size_t>(parts); ++part) {
      PREDICTOR_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats total = Splat<Floats>(totals[static_cast<size_t>(r) * parts + part]);
        PREDICTOR_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] =
              AddProduct(sums[r][v], Load<Floats>(offsets + part * kPanel + first + v * kLanes), total);
      }
    }
    PREDICTOR_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      Store(out[i / kVectors] + first + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
}
