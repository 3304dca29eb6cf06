// The packing of int1. An output's group is a word whose bit i is set where input i has the weight +1. The
// group lies as [half of the outputs][byte of the word][16 outputs], so that 16 neighbouring bytes look up
// the same table. Among those, output 4v + l is byte 4l + v: see ShuffledDots.
constexpr int kHalfPanel = kPanel / 2, kSignHalfBytes = 4 * kHalfPanel;

// From [32 outputs][4 bytes].
inline void ArrangeSigns(uint8_t* group) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  for (uint8_t* half = group; half != group + 2 * kSignHalfBytes; half += kSignHalfBytes) {
    Four words[4];
    std::memcpy(words, half, sizeof(words));
    PREDICTOR_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      Four gathered{};
      PREDICTOR_UNROLL
      for (int v = 0; v < 4; ++v) gathered |= (words[v] >> 8 * byte & 0xff) << 8 * v;
      Store(half + byte * kHalfPanel, gathered);
    }
  }
}

inline bool SignOf(const uint8_t* group, int output, int input) {
  const int at =
      output / kHalfPanel * kSignHalfBytes + input / 8 * kHalfPanel + output % 4 * 4 + output / 4 % 4;
  return group[at] >> input % 8 & 1;
}
