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

// The plain group is overwritten.
void Compact(uint8_t* plain, uint8_t* group, uint8_t* spill) {
  uint8_t index_of[256] = {};
  for (int i = 1; i < kPlainBytes; i += 2) index_of[plain[i]] = 1;
  int count = 0;
  std::memset(group, 0, kTableBytes);
  for (int high = 0; high < 256; ++high) {
    if (!index_of[high]) continue;
    if (count < kTableBytes) group[count] = static_cast<uint8_t>(high);
    index_of[high] = static_cast<uint8_t>(count++);
  }
  const bool spills = count > kTableBytes;
  if (spills) {
    Store<uint16_t>(group, 0xffff);
  } else {
    for (int i = 1; i < kPlainBytes; i += 2) plain[i] = index_of[plain[i]];
  }
  typedef uint16_t EightWeights __attribute__((vector_size(16)));
  typedef uint8_t EightBytes __attribute__((vector_size(8)));
  for (int unit = 0; unit < kUnits; ++unit, plain += 2 * kStepBytes) {
    uint8_t* lines = group + kTableBytes + unit * kUnitBytes;
    PREDICTOR_UNROLL
    for (int at = 0; at < kLine; at += 8) {
      const uint8_t* from = plain + at / 16 * 16 + at / 8 % 2 * kLine;
      const auto first = Load<EightWeights>(from), second = Load<EightWeights>(from + kStepBytes);
      const EightWeights third = spills ? first >> 8 : first >> 8 | second >> 8 << 4;
      Store(lines + at, __builtin_convertvector(first, EightBytes));
      Store(lines + kLine + at, __builtin_convertvector(second, EightBytes));
      Store(lines + 2 * kLine + at, __builtin_convertvector(third, EightBytes));
      if (spills) Store(spill + unit * kLine + at, __builtin_convertvector(second >> 8, EightBytes));
    }
  }
}
