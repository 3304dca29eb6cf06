// bfloat16 groups, plain and compact (common/weight_layout.h).
//
// A unit is two steps. Compact, it is 3 lines: the low bytes of the first step, those of the second, then
// their table indices, in the low and the high nibbles. Each 16 bytes of a line are 4 outputs from the first
// half of the panel and their 4 counterparts from the second, which is the order that Interleave takes apart.
constexpr int kPlainBytes = GroupBytes(Format::kBfloat16);
constexpr int kLine = kStepBytes / 2;
constexpr int kUnits = kPlainBytes / (2 * kStepBytes), kUnitBytes = 3 * kLine;

// Each kind of group gives Pairs(unit, step, at): each output's two weights, from byte `at` of each of the
// two lines of a plain step.
struct PlainGroup {
  const uint8_t* bytes;

  PREDICTOR_INLINE TwoWords Pairs(int unit, int step, int at) const {
    const uint8_t* from = bytes + (2 * unit + step) * kStepBytes + at;
    return {Load<Words>(from), Load<Words>(from + kLine)};
  }
};

struct CompactGroup {
  const uint8_t* units;
  Words table;

  PREDICTOR_INLINE explicit CompactGroup(const uint8_t* group)
      : units(group + kTableBytes), table(LoadTable(group)) {}

  PREDICTOR_INLINE TwoWords Pairs(int unit, int step, int at) const {
    const uint8_t* from = units + unit * kUnitBytes + at;
    const Words indices = Load<Words>(from + 2 * kLine) >> (4 * step) & 0x0f0f0f0f;
    return Interleave(Load<Words>(from + step * kLine), LookUp(table, indices));
  }
};

// The third line holds the first step's high bytes themselves, and the spill area the second's.
struct SpilledGroup {
  const uint8_t *group, *spill;

  PREDICTOR_INLINE TwoWords Pairs(int unit, int step, int at) const {
    const uint8_t* from = group + kTableBytes + unit * kUnitBytes + at;
    const uint8_t* high = step ? spill + unit * kLine + at : from + 2 * kLine;
    return Interleave(Load<Words>(from + step * kLine), Load<Words>(high));
  }
};

PREDICTOR_INLINE bool IsSpilled(const uint8_t* group) { return Load<uint16_t>(group) == 0xffff; }

PREDICTOR_INLINE void StorePairs(uint8_t* plain, int unit, int step, int at, TwoWords pairs) {
  Store(plain + (2 * unit + step) * kStepBytes + at, pairs.first);
  Store(plain + (2 * unit + step) * kStepBytes + at + kLine, pairs.second);
}

template <typename Group>
void WritePlain(const Group& group, uint8_t* plain) {
  for (int step = 0; step < 2 * kUnits; ++step) {
    for (int at = 0; at < kLine; at += sizeof(Words))
      StorePairs(plain, step / 2, step % 2, at, group.Pairs(step / 2, step % 2, at));
  }
}

PREDICTOR_INLINE void Expand(const uint8_t* group, const uint8_t* spill, uint8_t* plain) {
  if (IsSpilled(group)) return WritePlain(SpilledGroup{group, spill}, plain);
  WritePlain(CompactGroup(group), plain);
}

typedef uint8_t Octets __attribute__((vector_size(4 * kLanes)));

PREDICTOR_INLINE Octets Least(Octets a, Octets b) { return a < b ? a : b; }

template <int kDistance = kLanes / 2>
PREDICTOR_INLINE int FoldLeast(Octets a) {
  a = Least(a, Octets(SwapLanes<kDistance>(Words(a))));
  if constexpr (kDistance > 1) return FoldLeast<kDistance / 2>(a);
  return std::min(std::min<int>(a[0], a[1]), std::min<int>(a[2], a[3]));
}

// Lists the different bytes in rising order, and counts for each byte those below it. False if there are too
// many.
template <int kCount>
PREDICTOR_INLINE bool Tabulate(const Octets (&bytes)[kCount], uint8_t* table, Octets (&indices)[kCount]) {
  for (int count = 0, from = 0; from < 256; ++count) {
    Octets nearest = ~Octets{};  // a byte under `from` wraps around, to beyond all the others
    PREDICTOR_UNROLL
    for (int i = 0; i < kCount; ++i) nearest = Least(nearest, bytes[i] - static_cast<uint8_t>(from));
    const int next = from + FoldLeast(nearest);
    if (next > 255) break;
    if (count == kTableBytes) return false;
    table[count] = static_cast<uint8_t>(next);
    PREDICTOR_UNROLL
    for (int i = 0; i < kCount; ++i) indices[i] -= Octets(bytes[i] > static_cast<uint8_t>(next));
    from = next + 1;
  }
  return true;
}

// The reverse of Interleave.
template <size_t... kByte>
PREDICTOR_INLINE Octets EveryOther(Octets first, Octets second, std::index_sequence<kByte...>) {
#if defined(__clang__)
  return __builtin_shufflevector(first, second,
                                 (kByte / 16 * 16 + kByte % 8 * 2 + kByte / 8 % 2 * sizeof(Octets))...);
#else
  return __builtin_shuffle(first, second,
                           Octets{(kByte / 16 * 16 + kByte % 8 * 2 + kByte / 8 % 2 * sizeof(Octets))...});
#endif
}

inline void Compact(const uint8_t* plain, uint8_t* group, uint8_t* spill) {
  constexpr int kLineVectors = kLine / sizeof(Octets);
  constexpr auto kBytes = std::make_index_sequence<sizeof(Octets)>();
  auto line = [&](int unit, int which) { return group + kTableBytes + unit * kUnitBytes + which * kLine; };
  Octets highs[2 * kUnits * kLineVectors], indices[2 * kUnits * kLineVectors] = {};
  for (int step = 0; step < 2 * kUnits; ++step, plain += kStepBytes) {
    PREDICTOR_UNROLL
    for (int v = 0; v < kLineVectors; ++v) {
      const int at = v * sizeof(Octets);
      const Halves first = Load<Halves>(plain + at), second = Load<Halves>(plain + kLine + at);
      Store(line(step / 2, step % 2) + at, EveryOther(Octets(first), Octets(second), kBytes));
      highs[step * kLineVectors + v] = EveryOther(Octets(first >> 8), Octets(second >> 8), kBytes);
    }
  }
  std::memset(group, 0, kTableBytes);
  const bool spills = !Tabulate(highs, group, indices);
  if (spills) Store<uint16_t>(group, 0xffff);
  for (int unit = 0; unit < kUnits; ++unit) {
    for (int v = 0; v < kLineVectors; ++v) {
      const int first = 2 * unit * kLineVectors + v, second = first + kLineVectors, at = v * sizeof(Octets);
      Store(line(unit, 2) + at,
            spills ? Words(highs[first]) : Words(indices[first]) | Words(indices[second]) << 4);
      if (spills) Store(spill + unit * kLine + at, highs[second]);
    }
  }
}
