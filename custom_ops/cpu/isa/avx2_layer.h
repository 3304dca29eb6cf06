// The thin layer that both builds for 256-bit vectors share. portable.cc says what each piece means.
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
// Measured on Zen 3. A sixth float row leaves too few of the 16 registers to unpack the weights.
constexpr int kFloatTileRows = 5, kIntegerTileRows = 6;
constexpr int kMostCompactTiles = 1;
constexpr int kPrefetchBytes = 1536;
constexpr bool kHasBf16Dot = false;

#include "cpu/kernels/vectors.h"

PREDICTOR_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Given the intrinsic, GCC moves a tile's sums from register to register, in a fifth of its instructions.
PREDICTOR_INLINE Floats AddProduct(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// Left free, GCC makes a group's products before it adds any, and keeps them on the stack.
template <typename V>
PREDICTOR_INLINE V InOrder(V sums) {
  asm volatile("" : "+x"(sums));
  return sums;
}

PREDICTOR_INLINE bool Any(Ints mask) { return _mm256_movemask_ps(Floats(mask)) != 0; }

PREDICTOR_INLINE Ints LoadBytes(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Load<int64_t>(from))));
}

PREDICTOR_INLINE Floats LoadHalves(const void* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

PREDICTOR_INLINE void StoreHalves(void* to, Floats values) {
  Store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PREDICTOR_INLINE TwoWords Interleave(Words even, Words odd) {
  return {Words(_mm256_unpacklo_epi8(__m256i(even), __m256i(odd))),
          Words(_mm256_unpackhi_epi8(__m256i(even), __m256i(odd)))};
}

PREDICTOR_INLINE Bytes Narrow(Ints values) {
  const __m128i pairs =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(pairs, pairs)));
}

PREDICTOR_INLINE Words LoadTable(const void* from) {
  return Words(_mm256_broadcastsi128_si256(Load<__m128i>(from)));
}

PREDICTOR_INLINE Words LookUp(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
