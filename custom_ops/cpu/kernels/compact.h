// bfloat16 blocks, plain and compact (common/weight_layout.h).
//
// A unit is two steps. Compact, it is 3 lines: each output's four low bytes for outputs 0-15, the same for
// 16-31, then their table indices, in the low and the high nibbles. A lane's even bytes are the first step's.
constexpr int kPlainBytes = BlockBytes(Format::kBfloat16);
constexpr int kUnits = kPlainBytes / (2 * kStepBytes), kUnitBytes = 192;
constexpr uint32_t kEvenBytes = 0x00ff00ff;

// Each kind of block gives Pairs(unit, step, at): the two weights of each output from byte `at` of a step on.
struct PlainBlock {
  const uint8_t* bytes;

  PREDICTOR_INLINE Words Pairs(int unit, int step, int at) const {
    return Load<Words>(bytes + (2 * unit + step) * kStepBytes + at);
  }
};

PREDICTOR_INLINE Words JoinBytes(Words low, Words high, int step) {
  return step ? Select(kEvenBytes, low >> 8, high) : Select(kEvenBytes, low, high << 8);
}

struct CompactBlock {
  const uint8_t* units;
  Words table;

  PREDICTOR_INLINE explicit CompactBlock(const uint8_t* block)
      : units(block + kTableBytes), table(LoadTable(block)) {}

  PREDICTOR_INLINE Words Pairs(int unit, int step, int at) const {
    const uint8_t* lines = units + unit * kUnitBytes;
    const Words indices = Load<Words>(lines + kStepBytes + at % 64) >> (at / 64 * 4) & 0x0f0f0f0f;
    return JoinBytes(Load<Words>(lines + at), LookUp(table, indices), step);
  }
};

// The third line holds the high bytes of outputs 0-15 themselves, and the spill area those of 16-31.
struct SpilledBlock {
  const uint8_t *block, *spill;

  PREDICTOR_INLINE Words Pairs(int unit, int step, int at) const {
    const uint8_t* lines = block + kTableBytes + unit * kUnitBytes;
    const uint8_t* high = at < 64 ? lines + kStepBytes + at : spill + unit * 64 + at % 64;
    return JoinBytes(Load<Words>(lines + at), Load<Words>(high), step);
  }
};

PREDICTOR_INLINE bool IsSpilled(const uint8_t* block) { return Load<uint16_t>(block) == 0xffff; }

template <typename Block>
PREDICTOR_INLINE void WritePlain(const Block& block, uint8_t* plain) {
  for (int unit = 0; unit < kUnits; ++unit, plain += 2 * kStepBytes) {
    PREDICTOR_UNROLL
    for (int at = 0; at < kStepBytes; at += sizeof(Words)) {
      const Words first = block.Pairs(unit, 0, at), second = block.Pairs(unit, 1, at);
      Store(plain + at, first);
      Store(plain + kStepBytes + at, second);
    }
  }
}

PREDICTOR_INLINE void Expand(const uint8_t* block, const uint8_t* spill, uint8_t* plain) {
  if (IsSpilled(block)) return WritePlain(SpilledBlock{block, spill}, plain);
  WritePlain(CompactBlock(block), plain);
}

// The plain block is overwritten.
void Compact(uint8_t* plain, uint8_t* block, uint8_t* spill) {
  uint8_t index_of[256] = {};
  for (int i = 1; i < kPlainBytes; i += 2) index_of[plain[i]] = 1;
  int count = 0;
  std::memset(block, 0, kTableBytes);
  for (int high = 0; high < 256; ++high) {
    if (!index_of[high]) continue;
    if (count < kTableBytes) block[count] = static_cast<uint8_t>(high);
    index_of[high] = static_cast<uint8_t>(count++);
  }
  const bool spills = count > kTableBytes;
  if (spills) {
    Store<uint16_t>(block, 0xffff);
  } else {
    for (int i = 1; i < kPlainBytes; i += 2) plain[i] = index_of[plain[i]];
  }
  for (int unit = 0; unit < kUnits; ++unit) {
    uint8_t* lines = block + kTableBytes + unit * kUnitBytes;
    for (int at = 0; at < 64; at += sizeof(Words)) {
      Words high[2];
      for (int half = 0; half < 2; ++half) {
        const Words first = PlainBlock{plain}.Pairs(unit, 0, at + 64 * half);
        const Words second = PlainBlock{plain}.Pairs(unit, 1, at + 64 * half);
        Store(lines + at + 64 * half, JoinBytes(first, second, 0));
        high[half] = JoinBytes(first, second, 1);
      }
      if (spills) Store(spill + unit * 64 + at, high[1]);
      Store(lines + kStepBytes + at, spills ? high[0] : high[0] | high[1] << 4);
    }
  }
}
