// Arithmetic that every kernel shares. Each lane's result depends on that lane alone, except in the folds.
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargestHalf = 65504.0f;

PREDICTOR_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
PREDICTOR_INLINE Floats Abs(Floats a) { return Floats(Words(a) & 0x7fffffff); }
PREDICTOR_INLINE Floats AsFloats(Words bits) { return Floats(bits); }
PREDICTOR_INLINE Floats ToFloats(Ints a) { return __builtin_convertvector(a, Floats); }

// NaN stays NaN.
PREDICTOR_INLINE Floats Clamp(Floats a, float low, float high) {
  const Floats raised = Max(Splat<Floats>(low), a), limit = Splat<Floats>(high);
  return limit < raised ? limit : raised;
}

// Adding this to a float under 2^22 rounds it to nearest even, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

PREDICTOR_INLINE Floats Round(Floats a) { return (a + kRounder) - kRounder; }
PREDICTOR_INLINE Ints RoundToInts(Floats a) {
  return Ints(Words(a + kRounder) - Words(Splat<Floats>(kRounder)));
}

PREDICTOR_INLINE Ints LaneIndices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kIndices);
}

// Lane i takes lane kFrom[i] of a and then b.
template <size_t... kFrom, typename V>
PREDICTOR_INLINE V Shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, Ints{kFrom...});
#endif
}

template <int kDistance, typename V, size_t... kLane>
PREDICTOR_INLINE V SwapLanes(V a, std::index_sequence<kLane...>) {
  return Shuffle<(kLane ^ kDistance)...>(a, a);
}

// Lane i takes lane i ^ kDistance.
template <int kDistance, typename V>
PREDICTOR_INLINE V SwapLanes(V a) {
  return SwapLanes<kDistance>(a, std::make_index_sequence<kLanes>());
}

// Each round swaps the corners of blocks of half the last round's size.
template <int kHalf, size_t... kLane>
PREDICTOR_INLINE void Transpose(Words (&rows)[kLanes], std::index_sequence<kLane...> lanes) {
  PREDICTOR_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kHalf) continue;
    const Words upper = rows[i], lower = rows[i | kHalf];
    rows[i] = Shuffle<(kLane & kHalf ? kLanes + kLane - kHalf : kLane)...>(upper, lower);
    rows[i | kHalf] = Shuffle<(kLane & kHalf ? kLanes + kLane : kLane + kHalf)...>(upper, lower);
  }
  if constexpr (kHalf > 1) Transpose<kHalf / 2>(rows, lanes);
}

PREDICTOR_INLINE void Transpose(Words (&rows)[kLanes]) {
  Transpose<kLanes / 2>(rows, std::make_index_sequence<kLanes>());
}

template <int kDistance = kLanes / 2>
PREDICTOR_INLINE float FoldSum(Floats a) {
  a += SwapLanes<kDistance>(a);
  if constexpr (kDistance > 1) return FoldSum<kDistance / 2>(a);
  return a[0];
}

template <int kDistance = kLanes / 2>
PREDICTOR_INLINE float FoldMax(Floats a) {
  a = Max(a, SwapLanes<kDistance>(a));
  if constexpr (kDistance > 1) return FoldMax<kDistance / 2>(a);
  return a[0];
}

// The first `count` floats, then zeros. Reads nothing beyond them.
PREDICTOR_INLINE Floats LoadUpTo(const float* from, int count) {
  if (count >= kLanes) return Load<Floats>(from);
  Floats values{};
  if (count > 0) std::memcpy(&values, from, count * sizeof(float));
  return values;
}

PREDICTOR_INLINE void StoreUpTo(float* to, Floats values, int count) {
  if (count >= kLanes) return Store(to, values);
  const Floats spilled = values;
  if (count > 0) std::memcpy(to, &spilled, count * sizeof(float));
}

// Rounds to nearest even, into each lane's high 16 bits.
PREDICTOR_INLINE Words RoundToBf16(Floats a) {
  const Words bits = Words(a);
  return (a == a ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

// e^x for x up to 80, within 3 ulp. Under -60 it is 0, which keeps slow subnormals out of later products.
PREDICTOR_INLINE Floats Exp(Floats x) {
  const Floats shifted = MulAdd(x, Splat<Floats>(1.44269504f), Splat<Floats>(kRounder));
  const Floats power = shifted - kRounder;
  // ln 2 in two parts, the first short enough to multiply exactly.
  Floats rest = MulAdd(power, Splat<Floats>(-0.693359375f), x);
  rest = MulAdd(power, Splat<Floats>(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats series = Splat<Floats>(1.0f / 720);
  PREDICTOR_UNROLL
  for (float coefficient : kTaylor) series = MulAdd(series, rest, Splat<Floats>(coefficient));
  const Floats result = series * Floats((Words(shifted) << 23) + 0x3f800000);
  return x < -60.0f ? Floats{} : result;
}

// x * sigmoid(t)
PREDICTOR_INLINE Floats TimesSigmoid(Floats x, Floats t) {
  return x / (1.0f + Exp(Clamp(-t, -80.0f, 80.0f)));
}

PREDICTOR_INLINE Floats Tanh(Floats x) { return TimesSigmoid(Splat<Floats>(2.0f), x + x) - 1.0f; }

// SiLU, or GELU in its tanh form.
PREDICTOR_INLINE Floats Activate(Function gate, Floats x) {
  return TimesSigmoid(x, gate == Function::kGelu ? x * (kGeluLinear + kGeluCubic * x * x) : x);
}

// Calls visit(std::integral_constant<int, count>) for a count in [1, kMost].
template <int kMost, typename Visit>
PREDICTOR_INLINE void WithCount(int count, const Visit& visit) {
  if (count == kMost) return visit(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) WithCount<kMost - 1>(count, visit);
}

// `total` items cut into the fewest runs of at most `most`, with lengths as equal as can be.
struct EvenRuns {
  int total, count;

  EvenRuns(int items, int most) : total(items), count(CeilDiv(items, most)) {}
  int Start(int run) const { return static_cast<int>(static_cast<int64_t>(total) * run / count); }
  int Length(int run) const { return Start(run + 1) - Start(run); }
};
